//! `/api/v1/sessions`: what the store knows of a session, joined with what its connection knows.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use keelmq_storage::{Request, SessionReport, StoreError};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::stats::Dropped;
use super::{ApiError, Routes};
use crate::node::Node;
use crate::worker::{Address, Client, Worker};

#[derive(Serialize, ToSchema)]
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

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_session))
}

/// One session
#[utoipa::path(get, path = "/sessions/{*client_id}", params(("client_id" = String, Path)),
    responses((status = OK, description = "The session", body = Session)))]
async fn get_session(
    State(node): State<Arc<Node>>,
    Path(client_id): Path<String>,
) -> Result<Json<Session>, ApiError> {
    let session = ApiError::timely(report(&node, client_id)).await?;
    session.map(Json).ok_or_else(|| ApiError::not_found("no session has this client id"))
}

async fn report(node: &Node, client_id: String) -> Result<Option<Session>, StoreError> {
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
