//! The parts of a lane that its replication uses.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::outgoing::Outgoing;
use crate::ids::{Incarnation, LiveIncarnations, ShardId, ShardSet};
use crate::policy::{Declaration, Declarer};
use crate::proposer::Proposer;
use crate::store::{Completion, Store, StoreClient};
use crate::time::ClockReading;

pub struct LaneContext {
    pub store: Store,
    pub index: usize,
    pub shards: ShardSet,
    /// When the turn began.
    pub time: ClockReading,
    pub uptime: Duration,
    /// The shards that may have something new to propose, to forward or to checkpoint.
    pub changed: ShardSet,
    pub outgoing: Outgoing,
    /// Gives the lane a turn.
    pub waker: Waker,
    /// It proposes what the lane's shards send each other and the other shards.
    pub(super) client: StoreClient,
    pub(super) declaration: Arc<Declaration>,
    declarer: Declarer,
    /// For each shard, the batch that carries the last fence to it.
    fences: Vec<(ShardId, u64)>,
}

impl LaneContext {
    pub fn new(store: &Store, index: usize, time: ClockReading, seed: u64) -> Self {
        let shards = ShardId::all(store.settings().shards).filter(|it| store.lane_of(*it) == index);
        let shards = shards.collect();
        Self {
            store: store.clone(),
            index,
            shards,
            time,
            uptime: Duration::ZERO,
            changed: shards,
            outgoing: Outgoing::new(store),
            waker: Waker::noop().clone(),
            client: StoreClient::new(store, store.workers() + index, seed),
            declaration: store.settings().declaration.clone(),
            declarer: Declarer::default(),
            fences: Vec::new(),
        }
    }

    /// `None` while the node has no lease.
    pub fn incarnation(&self) -> Option<Incarnation> {
        self.client.incarnation()
    }

    /// Ends all that belongs to the last lease, and begins a new one, if there is one, in a
    /// cluster with that many shards.
    pub fn set_incarnation(&mut self, lease: Option<(Incarnation, u8)>) {
        self.client.end();
        if let Some((incarnation, shards)) = lease {
            self.client.begin(incarnation, shards);
            self.shards = self.shards.iter().filter(|it| it.0 < shards).collect();
        }
        self.outgoing = Outgoing::new(&self.store);
        (self.declarer, self.fences) = Default::default();
    }

    /// Who this node was in its last declaration.
    pub fn declarer(&self) -> &Declarer {
        &self.declarer
    }

    /// Gives the lane's shards their part of this node's config.
    pub fn declare_as(&mut self, declarer: Declarer) {
        self.declarer = declarer;
        self.declare(self.shards, None);
    }

    pub(super) fn declare(&mut self, shards: ShardSet, done: Option<&Completion>) {
        let Some(proposer) = self.client.proposer() else { return };
        for shard in shards.iter() {
            proposer.declare(shard, &self.declarer, &self.declaration, done.cloned());
        }
    }

    /// Tells the lane's shards which incarnations are left. This reaches them ahead of all that the
    /// lane has yet to take from its inbox.
    pub fn fence(&mut self, live: &LiveIncarnations) {
        let Some(proposer) = self.client.proposer() else { return };
        self.shards.iter().for_each(|shard| proposer.fence(shard, live));
        self.fences = self.shards.iter().map(|it| (it, proposer.latest_batch(it))).collect();
    }

    /// The shards, of any lane, that have been without a leader for longer than any election takes.
    pub fn down(&self) -> ShardSet {
        self.client.down()
    }

    /// Whether every shard has applied the fence, apart from those that are down.
    pub fn is_fence_applied(&self) -> bool {
        self.all_fences(|it, shard, batch| {
            it.applied_batch(shard) >= batch || it.down().contains(shard)
        })
    }

    /// Whether every shard has also forwarded all that its outbox held at the fence.
    pub fn is_fence_settled(&self) -> bool {
        self.all_fences(|it, shard, batch| it.settled_batch(shard) >= batch)
    }

    /// The same, apart from what comes from a shard that is down, or goes to one.
    pub fn is_fence_settled_where_up(&self) -> bool {
        self.all_fences(|it, shard, batch| {
            it.down().contains(shard) || it.has_arrived_where_up(shard, batch)
        })
    }

    fn all_fences(&self, test: impl Fn(&Proposer, ShardId, u64) -> bool) -> bool {
        let proposer = self.client.proposer_ref();
        proposer.is_some_and(|it| self.fences.iter().all(|(shard, batch)| test(it, *shard, *batch)))
    }

    /// Whether all that the lane itself has proposed is applied.
    pub fn is_proposer_idle(&self) -> bool {
        self.client.proposer_ref().is_none_or(|proposer| proposer.is_idle())
    }

    /// Sends the workers their notices at once.
    pub fn post_to_workers(&mut self) {
        if let Some(incarnation) = self.incarnation() {
            self.outgoing.take_for_workers().post(&self.store, incarnation);
        }
    }
}
