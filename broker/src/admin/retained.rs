//! `/api/v1/retained`: the retained messages as a sorted list or as a tree, and clearing them.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use keelmq_protocol::QoS;
use keelmq_storage::admin::{Branch, Browse, Subset};
use keelmq_storage::ids::ShardId;
use keelmq_storage::message::{Message, Parts};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::error::ApiError;
use super::openapi::Routes;
use super::params::{MAX_PAGE_BYTES, Page, PayloadLimit, check_filter};
use super::scope::Scope;
use super::{message, publish, shards};
use crate::api::{Cleared, Level, RetainedPage, StoredMessage, TreePage};
use crate::node::Node;

/// How many retained messages are cleared in one commit.
const CLEAR_STEP: usize = 256;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct AnyTopics {
    /// As in MQTT, a leading wildcard does not match `$`.
    #[param(default = "#")]
    filter: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Topics {
    /// One topic, or a filter.
    filter: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Parent {
    /// The `topic` of a level. Without it, the first levels are listed. Empty, it is the parent
    /// of the topics that begin with a slash.
    parent: Option<String>,
}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_retained, delete_retained)).routes(routes!(browse_retained))
}

/// The retained messages that match a filter, in the order of their topics' levels
#[utoipa::path(get, path = "/retained", tag = "retained", params(AnyTopics, Page, PayloadLimit),
    responses((status = OK, description = "A page", body = RetainedPage)))]
async fn list_retained(
    State(node): State<Arc<Node>>,
    scope: Scope,
    Query(AnyTopics { filter }): Query<AnyTopics>,
    Query(page): Query<Page>,
    Query(payloads): Query<PayloadLimit>,
) -> Result<Json<RetainedPage>, ApiError> {
    let filter = filter.unwrap_or_else(|| "#".into());
    check_filter(&filter)?;
    let subset = Subset::Matching(scope.qualify(&filter));
    let (branches, next) = read_page(&node, &scope, subset, &page, payloads).await?;
    let messages = branches.iter().filter_map(|branch| message_of(branch, &scope, &node));
    Ok(Json(RetainedPage { messages: messages.collect(), next }))
}

/// One level of the tree of retained topics
#[utoipa::path(get, path = "/retained/tree", tag = "retained", params(Parent, Page, PayloadLimit),
    responses((status = OK, description = "A page", body = TreePage)))]
async fn browse_retained(
    State(node): State<Arc<Node>>,
    scope: Scope,
    Query(Parent { parent }): Query<Parent>,
    Query(page): Query<Page>,
    Query(payloads): Query<PayloadLimit>,
) -> Result<Json<TreePage>, ApiError> {
    if parent.as_ref().is_some_and(|it| it.contains(['+', '#', '\0'])) {
        return Err(ApiError::invalid("parent must be a topic, with no wildcard"));
    }
    let subset = Subset::Children(parent.map(|it| scope.qualify(&it)).or(scope.root()));
    let (branches, next) = read_page(&node, &scope, subset, &page, payloads).await?;
    let levels = branches.into_iter().map(|branch| Level {
        name: branch.topic.rsplit('/').next().unwrap_or_default().into(),
        message: message_of(&branch, &scope, &node),
        has_children: branch.has_children,
        topic: scope.localize_own(&branch.topic),
    });
    Ok(Json(TreePage { levels: levels.collect(), next }))
}

/// Clear the retained messages that match a filter
///
/// Each gets an empty retained message at QoS 0, which those who subscribe to it see.
#[utoipa::path(delete, path = "/retained", tag = "retained", params(Topics),
    responses((status = OK, description = "They are cleared, on disk", body = Cleared)))]
async fn delete_retained(
    State(node): State<Arc<Node>>,
    scope: Scope,
    Query(Topics { filter }): Query<Topics>,
) -> Result<Json<Cleared>, ApiError> {
    check_filter(&filter)?;
    let (filter, mut deleted) = (scope.qualify(&filter), 0);
    for shard in shards_of(&node, &Subset::Matching(filter.clone())) {
        deleted += clear(&node, shard, filter.clone()).await?;
    }
    tracing::info!(filter, deleted, "cleared retained messages for an operator");
    Ok(Json(Cleared { deleted }))
}

/// Clears the messages in one shard that match `pattern`, and returns how many those were.
pub async fn clear(node: &Node, shard: ShardId, pattern: String) -> Result<usize, ApiError> {
    let (subset, from, mut deleted) = (Subset::Matching(pattern), Box::default(), 0);
    let mut browse = Browse { subset, after: None, from, limit: CLEAR_STEP, max_payload: 0 };
    loop {
        let found = shards::browse(node, shard, browse.clone()).await?;
        let clear = found.list.iter().map(|branch| empty_message(&branch.topic));
        publish::send(node, clear.collect()).await?;
        deleted += found.list.len();
        match found.list.last().filter(|_| found.list.len() == CLEAR_STEP) {
            Some(last) => browse.after = Some(last.topic.clone()),
            None => match found.rest {
                Some(rest) => browse.from = rest,
                None => return Ok(deleted),
            },
        }
    }
}

/// Merges the shards' branches. One more than the limit is read, to tell whether a page follows.
async fn read_page(
    node: &Node,
    scope: &Scope,
    subset: Subset,
    page: &Page,
    payloads: PayloadLimit,
) -> Result<(Vec<Branch>, Option<String>), ApiError> {
    let (mut limit, max_payload) = (page.limit()? + 1, payloads.max_payload());
    let after = page.cursor::<String>()?.map(|topic| scope.qualify(&topic));
    let (key, mut merged) = (|it: &Branch| it.topic.replace('/', "\0"), BTreeMap::new());
    let first = Browse { subset, after, from: Box::default(), limit, max_payload };
    for shard in shards_of(node, &first.subset) {
        let mut rest = Some(Box::default());
        while let Some(from) = rest {
            let found = shards::browse(node, shard, Browse { from, ..first.clone() }).await?;
            let last = found.list.last().map(key);
            for mut branch in found.list {
                if let Some(Branch { retained, has_children, .. }) = merged.remove(&key(&branch)) {
                    branch.retained = branch.retained.or(retained);
                    branch.has_children |= has_children;
                }
                merged.insert(key(&branch), branch);
            }
            limit = limit.min(page_capacity(merged.values()));
            while merged.len() > limit {
                merged.pop_last();
            }
            let end = merged.keys().next_back().filter(|_| merged.len() == limit);
            rest = found.rest.filter(|_| end.is_none() || last.as_ref() < end);
        }
    }
    let has_more = merged.len() == limit;
    let branches = Vec::from_iter(merged.into_values().take(limit - 1));
    let next = branches
        .last()
        .filter(|_| has_more)
        .map(|last| Page::next(&scope.localize_own(&last.topic)));
    Ok((branches, next))
}

/// One more than the number of branches that fit in `MAX_PAGE_BYTES`. Only payloads are truncated,
/// so topics and properties can fill a page before its limit is reached.
fn page_capacity<'a>(branches: impl Iterator<Item = &'a Branch>) -> usize {
    let size = |it: &Branch| it.retained.as_ref().map_or(0, |it| it.message.parts().size());
    let (mut sizes, mut bytes) = (branches.map(|it| it.topic.len() + size(it)), 0);
    let first_over = sizes.position(|size| {
        bytes += size;
        bytes > MAX_PAGE_BYTES
    });
    first_over.map_or(usize::MAX, |fitting| fitting.max(1) + 1)
}

fn shards_of(node: &Node, subset: &Subset) -> Vec<ShardId> {
    match subset {
        Subset::Matching(topic) if !topic.contains(['+', '#']) => vec![node.shard_of(topic)],
        _ => ShardId::all(node.store.shards()).collect(),
    }
}

fn message_of(branch: &Branch, scope: &Scope, node: &Node) -> Option<StoredMessage> {
    branch.retained.as_ref().map(|it| message::stored(it, scope, node.store.clock().now()))
}

pub fn empty_message(topic: &str) -> Message {
    let (qos, topic, [publisher, properties, payload]) =
        (QoS::AtMostOnce, topic.as_bytes(), [b""; 3]);
    Message::new(Parts {
        qos,
        retain: true,
        expires_at: None,
        topic,
        publisher,
        properties,
        payload,
    })
}
