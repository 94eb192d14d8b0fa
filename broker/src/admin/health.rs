//! `/healthz` and `/readyz`, which need no token.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;

use super::state::AdminState;
use crate::node::Node;

const STATUS_TIMEOUT: Duration = Duration::from_secs(1);

const LIVE_PATH: &str = "/healthz";
const READY_PATH: &str = "/readyz";

pub fn routes() -> Router<AdminState> {
    Router::new().route(LIVE_PATH, get(async || "ok\n")).route(READY_PATH, get(ready))
}

pub fn is_check(path: &str) -> bool {
    matches!(path, LIVE_PATH | READY_PATH)
}

async fn ready(State(node): State<Arc<Node>>) -> (StatusCode, String) {
    match problem(&node).await {
        Some(problem) => (StatusCode::SERVICE_UNAVAILABLE, problem + "\n"),
        None => (StatusCode::OK, "ready\n".into()),
    }
}

/// A broker that is low on space is still ready: its consumers have to reach it.
pub async fn problem(node: &Node) -> Option<String> {
    if !node.store.is_committing() {
        return Some("the disk takes no writes".into());
    }
    if node.store.is_hung() {
        return Some("a write to the disk hangs".into());
    }
    let Ok(status) = tokio::time::timeout(STATUS_TIMEOUT, node.cluster.as_ref()?.status()).await
    else {
        return Some("its part in the cluster does not answer".into());
    };
    let problem = status.map_or_else(|| Some("the node has stopped".into()), |it| it.problem);
    problem.or_else(|| (!node.is_leased()).then(|| "it has no lease".into()))
}
