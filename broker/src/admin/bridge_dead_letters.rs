//! `/api/v1/bridges/{name}/dead-letters`: lists, retries and discards a bridge's dead letters.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use keelmq_protocol::Position;
use keelmq_storage::admin::{BridgeDeadLetters, Intervention};
use utoipa_axum::routes;

use super::dead_letters::DeadLetterId;
use super::error::{ApiError, await_store};
use super::openapi::Routes;
use super::params::{Page, PayloadLimit};
use super::scope::Scope;
use super::state::AdminState;
use super::{bridges, message, shards};
use crate::api::{BridgeDeadLetter, BridgeDeadLetterPage, Emptied, Resent};
use crate::bridge::{Resending, Selection, read_dead_letters};
use crate::node::Node;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_dead_letters, discard_dead_letters))
        .routes(routes!(retry_dead_letters))
}

/// A bridge's dead letters, oldest first
#[utoipa::path(get, path = "/bridges/{name}/dead-letters", tag = "bridges",
    operation_id = "list_bridge_letters",
    params(("name" = String, Path), Page, PayloadLimit),
    responses((status = OK, description = "A page", body = BridgeDeadLetterPage)))]
async fn list_dead_letters(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    Query(page): Query<Page>,
    Query(payloads): Query<PayloadLimit>,
) -> Result<Json<BridgeDeadLetterPage>, ApiError> {
    let (from, limit) = (page.cursor()?.unwrap_or_default(), page.limit_with(payloads)?);
    bridges::find_session(&node, &name).await?;
    let found = await_store(read_dead_letters(&node, &name, from, (limit, payloads.max_payload())));
    let (dead_letters, has_more) =
        found.await?.map(|it| (it.letters, it.has_more)).unwrap_or_default();
    let next =
        dead_letters.last().filter(|_| has_more).map(|it| Page::next(&it.queued.position.next()));
    let messages = dead_letters.into_iter().map(|it| BridgeDeadLetter {
        id: it.queued.position.0,
        direction: if it.is_incoming { "in" } else { "out" }.into(),
        reason: it.rejection.reason.name().into(),
        detail: it.rejection.detail,
        age_seconds: it.queued.age.as_secs_f64(),
        message: message::stored(&it.queued.excerpt, &Scope::ALL, node.store.clock().now()),
    });
    Ok(Json(BridgeDeadLetterPage { messages: messages.collect(), next }))
}

/// Try a bridge's dead letters again
///
/// An outgoing one goes to the end of its queue, and an incoming one is published here.
#[utoipa::path(post, path = "/bridges/{name}/dead-letters/retry", tag = "bridges",
    operation_id = "retry_bridge_letters",
    params(("name" = String, Path), DeadLetterId),
    responses((status = OK, description = "They are on their way, on disk", body = Resent)))]
async fn retry_dead_letters(
    State(AdminState { node, bridges, .. }): State<AdminState>,
    Path(name): Path<String>,
    Query(DeadLetterId { id }): Query<DeadLetterId>,
) -> Result<Json<Resent>, ApiError> {
    bridges::find_session(&node, &name).await?;
    let plan = bridges.plan(&name).await.ok_or_else(|| {
        ApiError::conflict(
            "this node's config lacks the bridge; put it back, or ask a node that has it",
        )
    })?;
    let selection = id.map_or(Selection::All, |id| Selection::One(Position(id)));
    let mut resending = Resending::new(&bridges.statuses, &plan, selection);
    while await_store(resending.step()).await? {}
    match (resending.resent, resending.expired, resending.left) {
        (0, 0, 0) if id.is_some() => Err(no_dead_letter()),
        (0, 0, 1..) => Err(ApiError::conflict(
            "none can be sent: the bridge's topics do not cover them, its queue is full, or this \
             broker still does not take them",
        )),
        (retried, expired, left) => {
            tracing::info!(
                bridge = name,
                retried,
                expired,
                "sent dead letters again for an operator"
            );
            Ok(Json(Resent { retried, expired, left }))
        }
    }
}

/// Take a bridge's dead letters off the list
#[utoipa::path(delete, path = "/bridges/{name}/dead-letters", tag = "bridges",
    operation_id = "discard_bridge_letters",
    params(("name" = String, Path), DeadLetterId),
    responses((status = OK, description = "They are gone, on disk", body = Emptied)))]
async fn discard_dead_letters(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    Query(DeadLetterId { id }): Query<DeadLetterId>,
) -> Result<Json<Emptied>, ApiError> {
    bridges::find_session(&node, &name).await?;
    let purged = match id.map(Position) {
        None => discard_all(&node, &name).await?,
        Some(at) => {
            let page = first_from(&node, &name, at).await?;
            let is_listed =
                |page: &BridgeDeadLetters| page.letters.iter().any(|it| it.queued.position == at);
            let list = page.filter(is_listed).ok_or_else(no_dead_letter)?.list;
            shards::intervene(&node, list, Intervention::Discard(at)).await?;
            1
        }
    };
    tracing::info!(bridge = name, purged, "discarded dead letters for an operator");
    Ok(Json(Emptied { purged }))
}

/// Keeps the dead letters that are added while this runs.
async fn discard_all(node: &Node, name: &str) -> Result<u64, ApiError> {
    let Some(BridgeDeadLetters { list, len, end, .. }) =
        first_from(node, name, Position(0)).await?
    else {
        return Ok(0);
    };
    for _ in 0..len.div_ceil(Intervention::PURGE_STEP) {
        shards::intervene(node, list, Intervention::Purge(end)).await?;
    }
    Ok(len)
}

async fn first_from(
    node: &Node,
    name: &str,
    at: Position,
) -> Result<Option<BridgeDeadLetters>, ApiError> {
    await_store(read_dead_letters(node, name, at, (1, 0))).await
}

fn no_dead_letter() -> ApiError {
    ApiError::not_found("the bridge has no dead letter with this id")
}
