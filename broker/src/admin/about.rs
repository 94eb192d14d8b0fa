//! `/api/v1/about`: who answers, and what the token may do. It needs no shard and no other node.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use utoipa_axum::routes;

use super::caller::{Bearer, Caller};
use super::openapi::Routes;
use crate::api::About;
use crate::node::Node;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_about))
}

/// The node that answers, and what the token may do
#[utoipa::path(get, path = "/about", tag = "status",
    responses((status = OK, description = "The node", body = About)))]
async fn get_about(State(node): State<Arc<Node>>, caller: Caller) -> Json<About> {
    Json(About {
        node: node.name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        read_only: caller.bearer == Bearer::ReadOnly,
        clustered: node.cluster.is_some(),
        tenant: caller.tenant().map(|tenant| tenant.to_string()),
        stored_users: node.config().has_stored_users(),
    })
}
