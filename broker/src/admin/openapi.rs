//! `/api/v1/openapi.json`: what the handlers' attributes say, and what is true of them all.

use std::sync::Arc;

use axum::routing::get;
use axum::{Json, Router};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, PathItem, Ref, ResponseBuilder};

use super::{ApiError, Routes};
use crate::node::Node;

#[derive(OpenApi)]
#[openapi(
    info(title = "KeelMQ", description = "The admin API. The read-only token may only GET."),
    servers((url = "/api/v1")),
    security(("token" = [])),
    components(schemas(ApiError))
)]
struct Preamble;

/// Adds the route that describes the others.
pub fn describe(routes: Routes) -> Router<Arc<Node>> {
    let (router, mut document) =
        Routes::with_openapi(Preamble::openapi()).merge(routes).split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    for (path, mut item) in std::mem::take(&mut document.paths.paths) {
        add_failures(&mut item);
        // A parameter that may hold slashes has a star for the router.
        document.paths.paths.insert(path.replace("{*", "{"), item);
    }
    let document = Arc::new(document);
    router.route("/openapi.json", get(async move || Json(document)))
}

fn add_failures(item: &mut PathItem) {
    let body = Content::new(Some(Ref::from_schema_name("Error")));
    let failure = ResponseBuilder::new().description("A failure").content("application/json", body);
    let failure = failure.build();
    let operations = [&mut item.get, &mut item.post, &mut item.put, &mut item.delete];
    for operation in operations.into_iter().flatten() {
        operation.responses.responses.insert("default".into(), failure.clone().into());
    }
}
