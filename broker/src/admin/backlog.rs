//! `/api/v1/backlog`: the messages in a session's queue, and how old the oldest of all queues is.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{Query, State};
use keelmq_storage::admin::{Intervention, Listing, Order, Peek, Rank, StoredSession};
use keelmq_storage::drops::DropCause;
use keelmq_storage::time::Timestamp;
use utoipa_axum::routes;

use super::error::ApiError;
use super::metrics::Metrics;
use super::openapi::Routes;
use super::params::{ClientId, Page, PayloadLimit};
use super::scope::Scope;
use super::state::{AdminState, OldestMessageSearch};
use super::{message, sessions, shards};
use crate::api::{BacklogPage, Purged, QueuedMessage};
use crate::node::Node;

/// A scrape waits this long for a new search for the oldest message. After that it reports the
/// result of the previous search.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(1);

/// A search walks all sessions, so it is followed by a pause of this many times its duration.
const PAUSE_FACTOR: u32 = 10;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(peek, purge))
}

/// Peek at a persistent session's queue, oldest first
#[utoipa::path(get, path = "/backlog/{*client_id}", tag = "sessions",
    params(ClientId, Page, PayloadLimit),
    responses((status = OK, description = "A page", body = BacklogPage)))]
async fn peek(
    State(admin): State<AdminState>,
    scope: Scope,
    ClientId(client_id): ClientId,
    Query(page): Query<Page>,
    Query(payloads): Query<PayloadLimit>,
) -> Result<Json<BacklogPage>, ApiError> {
    let (from, limit) = (page.cursor()?.unwrap_or_default(), page.limit_with(payloads)?);
    stored(&admin, &client_id).await?;
    let peek = Peek { client_id, from, limit, max_payload: payloads.max_payload() };
    let (queued, has_more) = shards::peek(&admin.node, peek).await?;
    let messages = queued.iter().map(|it| {
        let mut message = message::stored(&it.excerpt, &scope, admin.node.store.clock().now());
        message.qos = it.qos as u8;
        QueuedMessage { inflight: it.is_handed_out, age_seconds: it.age.as_secs_f64(), message }
    });
    let next = queued.last().filter(|_| has_more).map(|last| Page::next(&last.position.next()));
    Ok(Json(BacklogPage { messages: messages.collect(), next }))
}

/// Purge a persistent session's queue
///
/// What is queued now counts as `purged` drops, except for the messages that may have been sent.
#[utoipa::path(delete, path = "/backlog/{*client_id}", tag = "sessions", params(ClientId),
    responses((status = OK, description = "They are gone, on disk", body = Purged)))]
async fn purge(
    State(admin): State<AdminState>,
    ClientId(id): ClientId,
) -> Result<Json<Purged>, ApiError> {
    let count = |it: &StoredSession| it.report.drops.of(DropCause::Purged);
    let (first, mut purged) = (stored(&admin, &id).await?, 0);
    loop {
        shards::intervene(&admin.node, first.key, Intervention::Purge(first.queue_end)).await?;
        let now = shards::session(&admin.node, &id).await?.filter(|it| it.key == first.key);
        let now = now.ok_or_else(|| ApiError::not_found("the session has ended meanwhile"))?;
        let before = std::mem::replace(&mut purged, count(&now) - count(&first));
        if purged - before < Intervention::PURGE_STEP {
            tracing::info!(client = &*id, purged, "purged a queue for an operator");
            return Ok(Json(Purged { purged, queued: now.report.queued }));
        }
    }
}

async fn stored(admin: &AdminState, id: &Arc<str>) -> Result<StoredSession, ApiError> {
    if let Some(stored) = shards::session(&admin.node, id).await? {
        return Ok(stored);
    }
    sessions::find(admin, id).await?;
    Err(ApiError::conflict("the session is clean, so it has no stored queue"))
}

pub async fn metrics(admin: &AdminState, metrics: &mut Metrics) {
    let OldestMessageSearch { next_search, found } = &admin.oldest;
    if let Ok(mut next) = next_search.clone().try_lock_owned()
        && next.is_none_or(|at| at <= Instant::now())
    {
        let (admin, started) = (admin.clone(), Instant::now());
        let search = tokio::spawn(async move {
            let oldest = find_oldest(&admin.node).await.ok();
            admin.oldest.found.send_replace(oldest);
            *next = oldest.map(|_| Instant::now() + PAUSE_FACTOR * started.elapsed());
        });
        _ = tokio::time::timeout(SCRAPE_TIMEOUT, search).await;
    }
    if let Some(oldest) = *found.borrow() {
        let age = oldest.map_or(0.0, |at| admin.node.store.clock().now().since(at).as_secs_f64());
        let help = "The age of the oldest message in any session's queue.";
        metrics.gauge("store_oldest_message_age_seconds", help, age);
    }
}

async fn find_oldest(node: &Node) -> Result<Option<Timestamp>, ApiError> {
    let mut listing = Listing { only_behind: true, ..Listing::new(Order::OldestMessage, 1) };
    let mut page = Vec::new();
    shards::rank(node, &mut listing, &mut page).await?;
    Ok(page.first().map(Rank::queued_at))
}
