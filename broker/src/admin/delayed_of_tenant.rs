//! Finds one tenant's delayed messages, which the shards keep among all others by their time.
//!
//! The number in a [`DelayedId`] counts the delayed messages of everyone. So a tenant knows each of
//! its messages by an *alias*, whose number is made from the message itself.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use keelmq_protocol::Namespace;
use keelmq_storage::admin::DelayedReport;
use keelmq_storage::ids::{DelayedId, ShardId};

use super::error::ApiError;
use super::shards;
use crate::node::Node;

/// These last bits of an alias tell apart equal messages that are due at the same time. Cancelling
/// ignores them, since it does not matter which of those goes.
const TWIN_BITS: u32 = 16;

const SEARCH_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the messages from the alias `from` on, the alias of the next, and how many there are in all.
pub async fn page(
    node: &Node,
    tenant: &Namespace,
    from: DelayedId,
    (limit, max_payload): (usize, usize),
) -> Result<(Vec<DelayedReport>, Option<DelayedId>, u64), ApiError> {
    let (mut firsts, mut pending, started) = (BTreeMap::new(), 0, Instant::now());
    for shard in ShardId::all(node.store.shards()) {
        let tallies = shards::tenants(node, shard).await?;
        if !tallies.iter().any(|(name, it)| **name == *tenant.tenant() && it.stored_bytes > 0) {
            continue;
        }
        let (mut twins, mut due) = (HashMap::<u64, u16>::default(), None);
        walk(node, tenant, shard, started, |id, hash| {
            if due.replace(id.due) != Some(id.due) {
                twins.clear();
            }
            let twin = twins.entry(hash).and_modify(|it| *it = it.wrapping_add(1)).or_default();
            let alias = DelayedId { number: hash << TWIN_BITS | u64::from(*twin), ..id };
            firsts.extend((alias >= from).then_some((alias, id)));
            if firsts.len() > limit + 1 {
                firsts.pop_last();
            }
            pending += 1;
        })
        .await?;
    }
    let mut found = Vec::new();
    for (&alias, &id) in firsts.iter().take(limit) {
        let (read, _) = shards::delayed(node, id.shard, id, (1, max_payload)).await?;
        // If it has gone meanwhile, the shard answers with the next, which may be anyone's.
        let same = read.into_iter().filter(|it| it.id == id);
        found.extend(same.map(|it| DelayedReport { id: alias, ..it }));
    }
    Ok((found, firsts.into_keys().nth(limit), pending))
}

/// The id of the message that the tenant knows as `alias`.
pub async fn find(
    node: &Node,
    tenant: &Namespace,
    alias: DelayedId,
) -> Result<Option<DelayedId>, ApiError> {
    let (mut next, wanted) = (Some(DelayedId { number: 0, ..alias }), alias.number >> TWIN_BITS);
    while let Some(from) = next.filter(|it| it.due == alias.due) {
        let (own, rest) = shards::delayed_under(node, tenant.prefix(), from).await?;
        let is_wanted = |(id, hash): &(DelayedId, u64)| {
            id.due == alias.due && hash << TWIN_BITS >> TWIN_BITS == wanted
        };
        if let Some((id, _)) = own.into_iter().find(is_wanted) {
            return Ok(Some(id));
        }
        next = rest;
    }
    Ok(None)
}

/// Shows `visit` the id and the hash of each of the tenant's messages in a shard.
async fn walk(
    node: &Node,
    tenant: &Namespace,
    shard: ShardId,
    started: Instant,
    mut visit: impl FnMut(DelayedId, u64),
) -> Result<(), ApiError> {
    let mut next = Some(DelayedId { shard, ..DelayedId::default() });
    while let Some(from) = next {
        if started.elapsed() > SEARCH_TIMEOUT {
            return Err(ApiError::unavailable("the store has not answered in time"));
        }
        let (own, rest) = shards::delayed_under(node, tenant.prefix(), from).await?;
        own.into_iter().for_each(|(id, hash)| visit(id, hash));
        next = rest;
    }
    Ok(())
}
