//! `/api/v1/status`: the totals of the whole cluster.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use keelmq_storage::request::Request;
use utoipa_axum::routes;

use super::caller::{Bearer, Caller};
use super::error::{ApiError, await_store};
use super::metrics::Metrics;
use super::openapi::Routes;
use super::state::AdminState;
use super::{drops, large_queues, stats};
use crate::api::{Stats, Status};
use crate::node::Node;

/// How long a scrape waits for the store. If it waited until Prometheus gave up, the node's own
/// metrics would be lost too.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(2);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_status))
}

/// The totals of the whole cluster
#[utoipa::path(get, path = "/status", tag = "status",
    responses((status = OK, description = "The totals", body = Status)))]
async fn get_status(
    State(AdminState { node, comparison, .. }): State<AdminState>,
    caller: Caller,
) -> Result<Json<Status>, ApiError> {
    let (Stats { total: live, nodes, unanswered }, differences) =
        tokio::join!(stats::gather(&node), comparison.find());
    let stored = await_store(node.store.call(Request::ReadTotals)).await?;
    let mut dropped = drops::by_cause(&stored.drops);
    dropped.add(&live.dropped);
    Ok(Json(Status {
        node: node.name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        uptime_seconds: node.started.elapsed().as_secs(),
        read_only: caller.bearer == Bearer::ReadOnly,
        connections: live.connections,
        sessions: stored.sessions + live.clean_sessions,
        subscriptions: stored.subscriptions + live.clean_subscriptions,
        queued: stored.queued,
        queued_bytes: stored.queued_bytes,
        retained: stored.retained,
        dropped,
        low_on_space: nodes.iter().any(|node| node.low_on_space),
        large_queues: large_queues::list(&stored),
        differences,
        unanswered,
    }))
}

/// These cover the whole cluster, and so are the same on every node.
pub async fn metrics(node: &Node, metrics: &mut Metrics) {
    let totals = tokio::time::timeout(SCRAPE_TIMEOUT, node.store.call(Request::ReadTotals)).await;
    let totals = totals.ok().and_then(Result::ok);
    metrics.gauge("store_up", "Whether every shard has answered this scrape.", totals.is_some());
    let Some(totals) = totals else { return };
    for (name, help, count) in [
        ("store_sessions", "Persistent sessions.", totals.sessions),
        ("store_offline_sessions", "Persistent sessions that are offline.", totals.sessions_away),
        ("store_subscriptions", "Subscriptions of persistent sessions.", totals.subscriptions),
        ("store_queued_messages", "Messages in stored queues.", totals.queued),
        ("store_queued_bytes", "The size of the messages in stored queues.", totals.queued_bytes),
        ("store_retained_messages", "Retained messages.", totals.retained),
    ] {
        metrics.gauge(name, help, count);
    }
    large_queues::metrics(&totals, metrics);
    let help = "Messages dropped from stored queues, or refused by them.";
    drops::add_counters(&drops::by_cause(&totals.drops), "store_messages_dropped", help, metrics);
}
