//! `/api/v1/about`: who answers, and what the token may do. It needs no shard and no other node.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use utoipa_axum::routes;

use super::openapi::Routes;
use super::token::Role;
use crate::api::About;
use crate::node::Node;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_about))
}

/// The node that answers, and what the token may do
#[utoipa::path(get, path = "/about", tag = "status",
    responses((status = OK, description = "The node", body = About)))]
async fn get_about(State(node): State<Arc<Node>>, Extension(role): Extension<Role>) -> Json<About> {
    Json(About {
        node: node.name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        read_only: role == Role::ReadOnly,
        clustered: node.cluster.is_some(),
    })
}
