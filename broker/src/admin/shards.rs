//! The API's questions and orders to the shards, wherever in the cluster those are.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelmq_protocol::Terms;
use keelmq_storage::{
    Backlogs, Branches, Browse, DeadLetter, DelayedId, DelayedReport, Finding, Inspection,
    Intervention, Listing, Peek, Queued, Rank, Request, SessionKey, ShardId, StoredSession,
};

use super::ApiError;
use crate::node::Node;

/// Asks a shard, and takes the finding that belongs to the question.
macro_rules! inspect {
    ($node:expr, $shard:expr, $kind:ident $question:tt => $($part:ident),+) => {{
        let request = |reply| Request::Inspect($shard, Box::new(Inspection::$kind $question), reply);
        match ApiError::timely($node.store.call(request)).await? {
            Finding::$kind($($part),+) => ($($part,)+),
            _ => return Err(ApiError::unavailable("a shard has answered another question")),
        }
    }};
}

/// Adds the persistent sessions to `page`. The shards are asked one after another, so that the
/// commit thread has little to do at a time, and each can leave out what the page has no room for.
pub async fn rank(
    node: &Node,
    listing: &mut Listing,
    page: &mut Vec<Rank>,
) -> Result<(), ApiError> {
    for shard in ShardId::all(node.shards) {
        let mut from = None;
        loop {
            let (stretch,) = inspect!(node, shard, List(listing.clone(), from) => stretch);
            listing.merge(page, stretch.ranks);
            from = stretch.rest;
            if from.is_none() {
                break;
            }
        }
    }
    Ok(())
}

pub async fn sessions(node: &Node, ids: &[Arc<str>]) -> Result<Vec<StoredSession>, ApiError> {
    let (mut by_shard, mut all) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    ids.iter().for_each(|id| by_shard.entry(node.shard_of(id)).or_default().push(id.clone()));
    for (shard, ids) in by_shard {
        all.extend(inspect!(node, shard, Sessions(ids) => found).0);
    }
    Ok(all)
}

pub async fn session(node: &Node, id: &Arc<str>) -> Result<Option<StoredSession>, ApiError> {
    Ok(sessions(node, std::slice::from_ref(id)).await?.pop())
}

pub async fn subscriptions(node: &Node, id: &Arc<str>) -> Result<Vec<(Box<str>, Terms)>, ApiError> {
    Ok(inspect!(node, node.shard_of(id), Subscriptions(id.clone()) => found).0)
}

/// With whether there are more.
pub async fn peek(node: &Node, peek: Peek) -> Result<(Vec<Queued>, bool), ApiError> {
    Ok(inspect!(node, node.shard_of(&peek.client_id), Peek(peek) => queued, has_more))
}

pub async fn browse(node: &Node, shard: ShardId, browse: Browse) -> Result<Branches, ApiError> {
    Ok(inspect!(node, shard, Retained(browse) => branches).0)
}

pub async fn backlogs(node: &Node, shard: ShardId) -> Result<Backlogs, ApiError> {
    Ok(inspect!(node, shard, Backlogs {} => found).0)
}

pub async fn all_backlogs(node: &Node) -> Result<Backlogs, ApiError> {
    let mut all = Backlogs::default();
    for shard in ShardId::all(node.shards) {
        all.add(backlogs(node, shard).await?);
    }
    Ok(all)
}

/// With whether there are more.
pub async fn dead_letters(node: &Node, peek: Peek) -> Result<(Vec<DeadLetter>, bool), ApiError> {
    Ok(inspect!(node, node.shard_of(&peek.client_id), DeadLetters(peek) => letters, has_more))
}

/// With the first that is left out.
pub async fn delayed(
    node: &Node,
    shard: ShardId,
    from: DelayedId,
    (limit, max_payload): (usize, usize),
) -> Result<(Vec<DelayedReport>, Option<DelayedId>), ApiError> {
    Ok(inspect!(node, shard, Delayed(from, limit, max_payload) => found, next))
}

/// Returns once that is committed.
pub async fn intervene(node: &Node, key: SessionKey, how: Intervention) -> Result<(), ApiError> {
    ApiError::timely(node.store.call(|reply| Request::Intervene(key, how, reply))).await
}
