//! `/api/v1/delayed`: the messages that wait for their time.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use keelmq_storage::admin::DelayedReport;
use keelmq_storage::ids::{DelayedId, ShardId};
use keelmq_storage::request::Request;
use keelmq_storage::time::Timestamp;
use utoipa_axum::routes;

use super::error::{ApiError, await_store};
use super::openapi::Routes;
use super::params::{Page, PayloadLimit};
use super::scope::Scope;
use super::{delayed_of_tenant, message, shards};
use crate::api::{Cancelled, DelayedMessage, DelayedPage};
use crate::node::Node;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_delayed)).routes(routes!(cancel_delayed))
}

/// The delayed messages, the next first
#[utoipa::path(get, path = "/delayed", tag = "queues", params(Page, PayloadLimit),
    responses((status = OK, description = "A page", body = DelayedPage)))]
async fn list_delayed(
    State(node): State<Arc<Node>>,
    scope: Scope,
    Query(page): Query<Page>,
    Query(payloads): Query<PayloadLimit>,
) -> Result<Json<DelayedPage>, ApiError> {
    let (from, limit) = (page.cursor()?.unwrap_or_default(), page.limit_with(payloads)?);
    let bounds = (limit, payloads.max_payload());
    let (found, next, pending) = match scope.namespace() {
        Some(tenant) => delayed_of_tenant::page(&node, tenant, from, bounds).await?,
        None => page_of_all(&node, from, bounds).await?,
    };
    let now = node.store.clock().now();
    let messages = found.iter().map(|it| DelayedMessage {
        id: format!("{}-{}-{}", it.id.due.0, it.id.shard.0, it.id.number),
        due_in_seconds: it.id.due.since(now).as_secs_f64(),
        message: message::stored(&it.excerpt, &scope, now),
    });
    Ok(Json(DelayedPage {
        pending,
        messages: messages.collect(),
        next: next.as_ref().map(Page::next),
    }))
}

/// Returns the messages from `from` on, the id of the next, and how many there are in all.
async fn page_of_all(
    node: &Node,
    from: DelayedId,
    (limit, max_payload): (usize, usize),
) -> Result<(Vec<DelayedReport>, Option<DelayedId>, u64), ApiError> {
    let (mut found, mut next) = (Vec::new(), None::<DelayedId>);
    for shard in ShardId::all(node.store.shards()) {
        let (more, rest) = shards::delayed(node, shard, from, (limit, max_payload)).await?;
        found.extend(more);
        found.sort_by_key(|it| it.id);
        // Past the end of any one shard's part, some may be missing.
        next = [next, rest, found.get(limit).map(|it| it.id)].into_iter().flatten().min();
        found.retain(|it| next.is_none_or(|next| it.id < next));
    }
    Ok((found, next, shards::all_backlogs(node).await?.delayed))
}

/// Cancel a delayed message
///
/// After a 200 it is never published. A 409 means that its time came meanwhile.
#[utoipa::path(delete, path = "/delayed/{id}", tag = "queues", params(("id" = String, Path)),
    responses((status = OK, description = "It is gone, on disk", body = Cancelled)))]
async fn cancel_delayed(
    State(node): State<Arc<Node>>,
    scope: Scope,
    Path(text): Path<String>,
) -> Result<Json<Cancelled>, ApiError> {
    let id = parse_id(&text).filter(|id| id.shard.0 < node.store.shards());
    let id = id.ok_or_else(|| ApiError::invalid("id must be that of a listed message"))?;
    let found = match scope.namespace() {
        Some(tenant) => delayed_of_tenant::find(&node, tenant, id).await?,
        None => shards::delayed(&node, id.shard, id, (0, 0)).await?.1.filter(|first| *first == id),
    };
    let id = found.ok_or_else(|| ApiError::not_found("no delayed message has this id"))?;
    await_store(node.store.call(|reply| Request::CancelDelayed(id, reply))).await?;
    if id.due <= node.store.clock().now() {
        return Err(ApiError::conflict("its time has come, so it may have been published"));
    }
    tracing::info!(id = text, "cancelled a delayed message for an operator");
    Ok(Json(Cancelled {}))
}

fn parse_id(text: &str) -> Option<DelayedId> {
    let [due, shard, number] = Vec::from_iter(text.split('-'))[..] else { return None };
    let (due, shard) = (Timestamp(due.parse().ok()?), ShardId(shard.parse().ok()?));
    Some(DelayedId { due, shard, number: number.parse().ok()? })
}
