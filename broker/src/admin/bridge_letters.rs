//! `/api/v1/bridges/{name}/dead-letters`: what a bridge has set aside, and sending it again.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use keelmq_protocol::Position;
use keelmq_storage::{Intervention, SetAsidePage};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::dead_letters::Which;
use super::message::StoredMessage;
use super::params::{Cut, Page};
use super::queues::Emptied;
use super::{ApiError, Routes, bridges, publish, shards};
use crate::bridge::{Resending, Selection, read_dead_letters};
use crate::node::Node;

#[derive(Serialize, ToSchema)]
struct BridgeLetterPage {
    messages: Vec<BridgeLetter>,
    next: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct BridgeLetter {
    id: u64,
    /// `out` or `in`.
    direction: &'static str,
    reason: &'static str,
    /// The same in words, with what the upstream has said.
    detail: String,
    /// Since it was set aside.
    age_seconds: f64,
    /// With the topic of the side that it comes from.
    #[serde(flatten)]
    message: StoredMessage,
}

#[derive(Serialize, ToSchema)]
struct Resent {
    retried: u64,
    /// Those that were dropped instead, since their Message Expiry Interval had passed.
    expired: u64,
    /// Those that stay listed, because nothing would take them now.
    left: u64,
}

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_bridge_letters, discard_bridge_letters))
        .routes(routes!(retry_bridge_letters))
}

/// A bridge's dead letters, oldest first
#[utoipa::path(get, path = "/bridges/{name}/dead-letters", tag = "bridges",
    params(("name" = String, Path), Page, Cut),
    responses((status = OK, description = "A page", body = BridgeLetterPage)))]
async fn list_bridge_letters(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    Query(page): Query<Page>,
    Query(cut): Query<Cut>,
) -> Result<Json<BridgeLetterPage>, ApiError> {
    let (from, limit) = (page.cursor()?.unwrap_or_default(), page.limit_with(cut)?);
    bridges::find_session(&node, &name).await?;
    let found = ApiError::timely(read_dead_letters(&node, &name, from, (limit, cut.max_payload())));
    let (letters, has_more) = found.await?.map(|it| (it.letters, it.has_more)).unwrap_or_default();
    let next = letters.last().filter(|_| has_more).map(|it| Page::next(&it.queued.position.next()));
    let messages = letters.into_iter().map(|it| BridgeLetter {
        id: it.queued.position.0,
        direction: if it.is_incoming { "in" } else { "out" },
        reason: it.rejection.reason.name(),
        detail: it.rejection.detail,
        age_seconds: it.queued.age.as_secs_f64(),
        message: StoredMessage::new(&it.queued.excerpt, node.store.clock().now()),
    });
    Ok(Json(BridgeLetterPage { messages: messages.collect(), next }))
}

/// Try a bridge's dead letters again
///
/// An outgoing one goes to the end of its queue, and an incoming one is published here.
#[utoipa::path(post, path = "/bridges/{name}/dead-letters/retry", tag = "bridges",
    params(("name" = String, Path), Which),
    responses((status = OK, description = "They are on their way, on disk", body = Resent)))]
async fn retry_bridge_letters(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    Query(Which { id }): Query<Which>,
) -> Result<Json<Resent>, ApiError> {
    bridges::find_session(&node, &name).await?;
    let plan = node.bridges.plan(&name).await.ok_or_else(|| {
        ApiError::conflict(
            "this node's config lacks the bridge; put it back, or ask a node that has it",
        )
    })?;
    let config = node.call(0, |it| it.config.clone()).await.ok_or_else(publish::stopping)?;
    let selection = id.map_or(Selection::All, |id| Selection::One(Position(id)));
    let mut resending = Resending::new(&node, &plan, &config.limits, selection);
    while ApiError::timely(resending.step()).await? {}
    match (resending.resent, resending.expired, resending.left) {
        (0, 0, 0) if id.is_some() => Err(no_letter()),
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
    params(("name" = String, Path), Which),
    responses((status = OK, description = "They are gone, on disk", body = Emptied)))]
async fn discard_bridge_letters(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    Query(Which { id }): Query<Which>,
) -> Result<Json<Emptied>, ApiError> {
    bridges::find_session(&node, &name).await?;
    let purged = match id.map(Position) {
        None => discard_all(&node, &name).await?,
        Some(at) => {
            let page = first_from(&node, &name, at).await?;
            let is_listed =
                |page: &SetAsidePage| page.letters.iter().any(|it| it.queued.position == at);
            let list = page.filter(is_listed).ok_or_else(no_letter)?.list;
            shards::intervene(&node, list, Intervention::Discard(at)).await?;
            1
        }
    };
    tracing::info!(bridge = name, purged, "discarded dead letters for an operator");
    Ok(Json(Emptied { purged }))
}

/// Leaves those that are set aside meanwhile.
async fn discard_all(node: &Node, name: &str) -> Result<u64, ApiError> {
    let Some(SetAsidePage { list, len, end, .. }) = first_from(node, name, Position(0)).await?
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
) -> Result<Option<SetAsidePage>, ApiError> {
    ApiError::timely(read_dead_letters(node, name, at, (1, 0))).await
}

fn no_letter() -> ApiError {
    ApiError::not_found("the bridge has no dead letter with this id")
}
