//! Which incarnations hold a lease, and whether the shards have been told.
//!
//! A *fence* is a command in a shard's log that lists the live incarnations. The shard ignores
//! whatever an ended incarnation sends after that command.

use keelmq_storage::ids::{LiveIncarnations, ShardId};
use keelmq_storage::proposer::Proposer;

#[derive(Default)]
pub(super) struct Fence {
    /// The latest list, from the metadata, from a shard's log, or from a peer that had it first.
    live: LiveIncarnations,
    /// For each shard, the number of the batch that carries `live` to it.
    batches: Vec<u64>,
}

impl Fence {
    pub(super) fn live(&self) -> &LiveIncarnations {
        &self.live
    }

    /// Proposes a newer list to each of the `shards`.
    pub(super) fn propose(
        &mut self,
        live: &LiveIncarnations,
        shards: impl Iterator<Item = ShardId>,
        proposer: &mut Proposer,
    ) {
        self.live = live.clone();
        proposer.fence(live);
        self.batches = shards.map(|shard| proposer.latest_batch(shard)).collect();
    }

    pub(super) fn is_applied(&self, proposer: &Proposer) -> bool {
        self.batches().all(|(shard, batch)| proposer.applied_batch(shard) >= batch)
    }

    /// Whether every shard has also forwarded all that its outbox held at the fence.
    pub(super) fn is_settled(&self, proposer: &Proposer) -> bool {
        self.batches().all(|(shard, batch)| proposer.settled_batch(shard) >= batch)
    }

    fn batches(&self) -> impl Iterator<Item = (ShardId, u64)> {
        (0..).zip(&self.batches).map(|(shard, batch)| (ShardId(shard), *batch))
    }
}
