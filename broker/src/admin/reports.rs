//! What the API says. Each report joins what the store knows with what only the workers know.

use std::collections::BTreeMap;

use keelmq_storage::{Drops, Request, SessionReport, StoreError};
use serde::Serialize;

use crate::node::Node;
use crate::stats::Snapshot;
use crate::worker::{Address, Client, Worker};

#[derive(Serialize)]
pub struct Status {
    node: String,
    version: &'static str,
    uptime_seconds: u64,
    connections: usize,
    sessions: u64,
    subscriptions: u64,
    queued: u64,
    queued_bytes: u64,
    retained: u64,
    #[serde(flatten)]
    dropped: Dropped,
    low_on_space: bool,
}

#[derive(Serialize)]
pub struct Session {
    client_id: String,
    connected: bool,
    persistent: bool,
    subscriptions: usize,
    queued: u64,
    queued_bytes: u64,
    inflight: u64,
    #[serde(flatten)]
    dropped: Dropped,
    /// `null` unless a message is stored for it.
    oldest_age_seconds: Option<f64>,
}

#[derive(Serialize)]
struct Dropped {
    dropped: u64,
    dropped_by_cause: BTreeMap<&'static str, u64>,
}

pub async fn status(node: &Node) -> Result<Status, StoreError> {
    let Snapshot { totals, .. } = Snapshot::take(node).await?;
    Ok(Status {
        node: node.name.clone(),
        version: env!("CARGO_PKG_VERSION"),
        uptime_seconds: node.started.elapsed().as_secs(),
        connections: node.registry.len(),
        sessions: totals.sessions,
        subscriptions: totals.subscriptions,
        queued: totals.queued,
        queued_bytes: totals.queued_bytes,
        retained: totals.retained,
        dropped: Dropped::from(&totals.drops),
        low_on_space: node.store.is_low_on_space(),
    })
}

pub async fn session(node: &Node, client_id: String) -> Result<Option<Session>, StoreError> {
    let mut live = None;
    if let Some(id) = node.registry.holder(&client_id) {
        let report = move |worker: &mut Worker| {
            worker.submit_requests();
            worker.clients.get(id).map(|client| live_report(client))
        };
        live = node.call(id.worker(), report).await.flatten();
    }
    let stored = node.store.call(|reply| Request::ReadSession(client_id.clone(), reply)).await?;
    let persistent = stored.is_some();
    let report = match (stored, live) {
        (Some(mut stored), Some(live)) => {
            stored.drops.add_all(&live.drops);
            Some(SessionReport { inflight: live.inflight, ..stored })
        }
        (stored, live) => stored.or(live),
    };
    Ok(report.map(|report| Session {
        client_id,
        connected: report.connected,
        persistent,
        subscriptions: report.subscriptions,
        queued: report.queued,
        queued_bytes: report.queued_bytes,
        inflight: report.inflight,
        dropped: Dropped::from(&report.drops),
        oldest_age_seconds: report.oldest_age.map(|age| age.as_secs_f64()),
    }))
}

fn live_report(client: &Client) -> SessionReport {
    let outbound = &client.outbound;
    SessionReport {
        connected: true,
        subscriptions: client.subscriptions,
        queued: outbound.window.len() as u64,
        queued_bytes: outbound.backlog_bytes() as u64,
        inflight: outbound.window.in_flight() as u64,
        drops: outbound.drops.clone(),
        ..SessionReport::default()
    }
}

impl From<&Drops> for Dropped {
    fn from(drops: &Drops) -> Self {
        let dropped_by_cause = drops.iter().map(|(cause, count)| (cause.name(), count)).collect();
        Self { dropped: drops.total(), dropped_by_cause }
    }
}
