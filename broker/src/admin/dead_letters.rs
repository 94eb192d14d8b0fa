//! `/api/v1/queues/{group}/dead-letters`: lists, retries and discards a group's dead letters.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use keelmq_protocol::Position;
use keelmq_storage::admin::{Extent, Intervention, Peek};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::error::ApiError;
use super::openapi::Routes;
use super::params::{Group, Page, PayloadLimit};
use super::scope::Scope;
use super::{message, queues, shards};
use crate::api::{DeadLetter, DeadLetterPage, Emptied, Retried};
use crate::node::Node;

/// How many dead letters are sent back in one commit.
const RETRY_STEP: usize = 512;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct DeadLetterId {
    /// One dead letter. Without it, all that are listed now.
    pub id: Option<u64>,
}

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_dead_letters, discard_dead_letters))
        .routes(routes!(retry_dead_letters))
}

/// A group's dead letters, oldest first
#[utoipa::path(get, path = "/queues/{group}/dead-letters", tag = "queues",
    params(("group" = String, Path), Page, PayloadLimit),
    responses((status = OK, description = "A page", body = DeadLetterPage)))]
async fn list_dead_letters(
    State(node): State<Arc<Node>>,
    Group(group): Group,
    scope: Scope,
    Query(page): Query<Page>,
    Query(payloads): Query<PayloadLimit>,
) -> Result<Json<DeadLetterPage>, ApiError> {
    let (from, limit) = (page.cursor()?.unwrap_or_default(), page.limit_with(payloads)?);
    find_list(&node, &group).await?;
    let peek = Peek { client_id: group.into(), from, limit, max_payload: payloads.max_payload() };
    let (dead_letters, has_more) = shards::dead_letters(&node, peek).await?;
    let messages = dead_letters.iter().map(|it| DeadLetter {
        id: it.queued.position.0,
        reason: it.cause.name().into(),
        count: it.deliveries,
        age_seconds: it.queued.age.as_secs_f64(),
        message: message::stored(&it.queued.excerpt, &scope, node.store.clock().now()),
    });
    let next =
        dead_letters.last().filter(|_| has_more).map(|it| Page::next(&it.queued.position.next()));
    Ok(Json(DeadLetterPage { messages: messages.collect(), next }))
}

/// Send dead letters back to the end of their group's backlog, and to nobody else
#[utoipa::path(post, path = "/queues/{group}/dead-letters/retry", tag = "queues",
    params(("group" = String, Path), DeadLetterId),
    responses((status = OK, description = "They are back, on disk", body = Retried)))]
async fn retry_dead_letters(
    State(node): State<Arc<Node>>,
    Group(group): Group,
    Query(DeadLetterId { id }): Query<DeadLetterId>,
) -> Result<Json<Retried>, ApiError> {
    let (mut retried, mut left) = (0, 0);
    if let Some(list) = find_list(&node, &group).await? {
        let (mut from, until) = id.map_or((Position(0), list.end), only);
        while let listed @ [.., last] = &listed(&node, &group, (from, until)).await?[..] {
            let range = (std::mem::replace(&mut from, last.next()), last.next());
            shards::intervene(&node, list.key, Intervention::Retry(range.0, range.1)).await?;
            let stayed = self::listed(&node, &group, range).await?.len() as u64;
            (retried, left) =
                (retried + (listed.len() as u64).saturating_sub(stayed), left + stayed);
        }
    }
    match (retried, left) {
        (0, 0) if id.is_some() => return Err(no_dead_letter()),
        (0, 1..) => {
            return Err(ApiError::conflict("no member of the group subscribes to their filter"));
        }
        _ => tracing::info!(group, retried, "sent dead letters back for an operator"),
    }
    Ok(Json(Retried { retried, left }))
}

/// Take dead letters off the list
#[utoipa::path(delete, path = "/queues/{group}/dead-letters", tag = "queues",
    params(("group" = String, Path), DeadLetterId),
    responses((status = OK, description = "They are gone, on disk", body = Emptied)))]
async fn discard_dead_letters(
    State(node): State<Arc<Node>>,
    Group(group): Group,
    Query(DeadLetterId { id }): Query<DeadLetterId>,
) -> Result<Json<Emptied>, ApiError> {
    let purged = match (find_list(&node, &group).await?, id) {
        (None, None) => 0,
        (Some(list), None) => shards::purge(&node, node.shard_of(&group), &list).await?,
        (Some(list), Some(id)) if !listed(&node, &group, only(id)).await?.is_empty() => {
            shards::intervene(&node, list.key, Intervention::Discard(Position(id))).await?;
            1
        }
        (_, Some(_)) => return Err(no_dead_letter()),
    };
    tracing::info!(group, purged, "discarded dead letters for an operator");
    Ok(Json(Emptied { purged }))
}

/// `None` if the group has had no dead letter.
async fn find_list(node: &Node, group: &str) -> Result<Option<Extent>, ApiError> {
    let backlogs = shards::backlogs(node, node.shard_of(group)).await?;
    let list = backlogs.dead_letters.into_iter().find(|(name, _)| name == group).map(|it| it.1);
    if list.is_none() && backlogs.groups.iter().all(|it| it.group != group) {
        return Err(queues::no_group());
    }
    Ok(list)
}

/// The positions of the first `RETRY_STEP` dead letters in a range.
async fn listed(
    node: &Node,
    group: &str,
    (from, until): (Position, Position),
) -> Result<Vec<Position>, ApiError> {
    let peek = Peek { client_id: group.into(), from, limit: RETRY_STEP, max_payload: 0 };
    let (dead_letters, _) = shards::dead_letters(node, peek).await?;
    Ok(dead_letters.iter().map(|it| it.queued.position).filter(|it| *it < until).collect())
}

/// The range that holds just one position.
fn only(id: u64) -> (Position, Position) {
    (Position(id), Position(id.saturating_add(1)))
}

fn no_dead_letter() -> ApiError {
    ApiError::not_found("the group has no dead letter with this id")
}
