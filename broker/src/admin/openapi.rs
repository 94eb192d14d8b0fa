//! `/api/v1/openapi.json`: the OpenAPI document, generated from the handlers' attributes.

use std::sync::Arc;

use axum::routing::get;
use axum::{Json, Router};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, PathItem, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;

use super::state::AdminState;
use crate::api::ErrorBody;

/// Routes below `/api/v1`, together with their part of the document.
pub type Routes = OpenApiRouter<AdminState>;

#[derive(OpenApi)]
#[openapi(
    info(title = "KeelMQ", description = "The admin API. The read-only token may only GET."),
    servers((url = "/api/v1")),
    security(("token" = [])),
    components(schemas(ErrorBody))
)]
struct BaseDocument;

/// Adds `/openapi.json`, which describes `routes`.
pub fn describe(routes: Routes) -> Router<AdminState> {
    let (router, mut document) =
        Routes::with_openapi(BaseDocument::openapi()).merge(routes).split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    for (path, mut item) in std::mem::take(&mut document.paths.paths) {
        add_failures(&mut item);
        // The router marks a parameter that may hold slashes with a star, which OpenAPI lacks.
        document.paths.paths.insert(path.replace("{*", "{"), item);
    }
    let document = Arc::new(document);
    router.route("/openapi.json", get(async move || Json(document)))
}

fn add_failures(item: &mut PathItem) {
    let body = Content::new(Some(Ref::from_schema_name("Error")));
    let failure = ResponseBuilder::new().description("A failure").content("application/json", body);
    let failure = failure.build();
    let operations =
        [&mut item.get, &mut item.post, &mut item.put, &mut item.patch, &mut item.delete];
    for operation in operations.into_iter().flatten() {
        operation.responses.responses.insert("default".into(), failure.clone().into());
    }
}
