//! `/api/v1/status`: the totals of the whole cluster.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::{Extension, Json};
use keelmq_storage::Request;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::large_queues::{self, LargeQueue};
use super::stats::{Dropped, Stats};
use super::token::Role;
use super::{ApiError, Metrics, Routes};
use crate::cluster::differences::{self, Difference};
use crate::node::Node;

/// A scrape that waited longer for the store would be given up, with the node's own metrics.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize, ToSchema)]
struct Status {
    /// The node that answers, with its version and its uptime.
    node: String,
    version: &'static str,
    uptime_seconds: u64,
    /// Whether the request had the read-only token.
    read_only: bool,
    connections: u64,
    /// Those that are offline included.
    sessions: u64,
    subscriptions: u64,
    queued: u64,
    queued_bytes: u64,
    retained: u64,
    #[serde(flatten)]
    dropped: Dropped,
    /// Whether any node refuses publishes that need storing.
    low_on_space: bool,
    /// Up to ten queues that take much of their volume, the largest first.
    large_queues: Vec<LargeQueue>,
    /// Where the nodes' configs and files differ.
    differences: Vec<Difference>,
    /// The nodes that have not answered. Their connections and clean sessions are left out.
    unanswered: Vec<String>,
}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_status))
}

/// The totals of the whole cluster
#[utoipa::path(get, path = "/status", tag = "status",
    responses((status = OK, description = "The totals", body = Status)))]
async fn get_status(
    State(node): State<Arc<Node>>,
    Extension(role): Extension<Role>,
) -> Result<Json<Status>, ApiError> {
    let (Stats { total: live, nodes, unanswered }, differences) =
        tokio::join!(Stats::gather(&node), differences::find(&node));
    let stored = ApiError::timely(node.store.call(Request::ReadTotals)).await?;
    let mut dropped = Dropped::from(&stored.drops);
    dropped.add(&live.dropped);
    Ok(Json(Status {
        node: node.name.clone(),
        version: env!("CARGO_PKG_VERSION"),
        uptime_seconds: node.started.elapsed().as_secs(),
        read_only: role == Role::ReadOnly,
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
pub async fn metrics(node: &Arc<Node>, metrics: &mut Metrics) {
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
    Dropped::from(&totals.drops).add_to("store_messages_dropped", help, metrics);
}
