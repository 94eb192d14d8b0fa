//! The three ways in which a proposer acts: it proposes commands, asks queries and emits outputs.
//! A request waits for any number of each.

use std::collections::{BTreeMap, VecDeque};

use super::batcher::{Batcher, Urgency};
use super::waiter::{LeaderTask, WaitId, Waiter};
use super::waits::Waits;
use crate::ids::{ProposerId, SessionHandle, ShardId, ShardSet};
use crate::log::{Command, SessionCommand};
use crate::message::Message;
use crate::query::{Answer, Query, QueryId};
use crate::route::Relay;
use crate::store::{Completion, FlushScope};

pub(crate) struct Pipeline {
    pub(crate) batcher: Batcher,
    pub(crate) waits: Waits,
    pub(super) outputs: VecDeque<Output>,
    /// The shards that have no leader, as far as this node knows.
    pub(super) leaderless: ShardSet,
    /// Those of them that have had none for longer than any election takes.
    pub(super) down: ShardSet,
    queries: BTreeMap<QueryId, PendingQuery>,
    last_query: QueryId,
}

/// What the proposer asks of its owner, other than to carry batches.
pub(crate) enum Output {
    /// Put [`super::Proposer::query`] to the shard's leader.
    Ask(ShardId, QueryId),
    /// Keep the batches that have gone to this shard from lingering.
    Hurry(ShardId),
    /// Tell this shard's replica that what it proposed is done.
    Done(ShardId, LeaderTask),
    /// Bring a message to the connections of a node.
    Relay(Message, Relay, WaitId),
    /// See that all nodes hold the routes that this one has made.
    Announce(WaitId),
    /// Call [`super::Proposer::flush_retained`] on all other proposers, of all nodes.
    FlushOthers(FlushScope, WaitId),
    /// Drop this, after all that has come before it is on its way.
    Complete(Completion),
}

struct PendingQuery {
    shard: ShardId,
    query: Query,
    wait: WaitId,
}

impl Pipeline {
    pub(crate) fn new(id: ProposerId, shards: u8) -> Self {
        let batcher = Batcher::new(id, shards);
        Self {
            leaderless: batcher.shard_ids().filter(|_| !batcher.is_alone()).collect(),
            down: ShardSet::default(),
            batcher,
            waits: Waits::new(shards),
            outputs: VecDeque::new(),
            queries: BTreeMap::new(),
            last_query: QueryId::default(),
        }
    }

    /// Proposes a command, and answers `waiter` once it is applied.
    #[inline]
    pub(crate) fn propose_then(&mut self, shard: ShardId, command: Command, waiter: Waiter) {
        self.batcher.propose(shard, command, Urgency::Now);
        self.after_proposed(shard, waiter);
    }

    /// Answers `waiter` once the command that has just been proposed to `shard` is applied.
    #[inline]
    pub(crate) fn after_proposed(&mut self, shard: ShardId, waiter: Waiter) {
        self.waits.begin_for_batch(waiter, shard, self.batcher.latest_batch(shard));
    }

    /// Proposes a command of a session, and answers `waiter` once it is applied.
    #[inline]
    pub(super) fn propose_for(
        &mut self,
        handle: SessionHandle,
        command: SessionCommand,
        waiter: Waiter,
    ) {
        self.propose_then(handle.session.shard, Command::Session(handle, command), waiter);
    }

    /// Makes `wait` last until all that has been proposed to `shard` is applied.
    #[inline]
    pub(crate) fn await_latest(&mut self, shard: ShardId, wait: WaitId) {
        self.waits.await_applied(shard, self.batcher.latest_batch(shard), wait);
    }

    /// Keeps `batch` from lingering.
    pub(super) fn hurry(&mut self, shard: ShardId, batch: u64) {
        if self.waits.applied(shard) < batch && self.batcher.hurry(shard, batch) {
            self.outputs.push_back(Output::Hurry(shard));
        }
    }

    /// Makes `wait` last until what `shard` had posted by `batch` is in `targets`, and keeps that
    /// batch from lingering.
    pub(super) fn flush_batch(
        &mut self,
        shard: ShardId,
        batch: u64,
        targets: ShardSet,
        wait: WaitId,
    ) {
        self.hurry(shard, batch);
        self.await_outbox(shard, batch, targets, wait);
    }

    /// Makes `wait` last until what `shard` had posted by `batch` is in `targets`. On a lone node
    /// no shard can be down, and it is cheaper to wait for all.
    #[inline]
    pub(super) fn await_outbox(
        &mut self,
        shard: ShardId,
        batch: u64,
        targets: ShardSet,
        wait: WaitId,
    ) {
        if self.batcher.is_alone() {
            self.waits.await_settled(shard, batch, wait);
        } else {
            self.waits.await_arrived(shard, batch, targets, wait);
        }
    }

    pub(super) fn ask(&mut self, shard: ShardId, query: Query, wait: WaitId) {
        self.last_query.0 += 1;
        let wait = self.waits.extend(wait);
        self.queries.insert(self.last_query, PendingQuery { shard, query, wait });
        self.outputs.push_back(Output::Ask(shard, self.last_query));
    }

    /// The query of an [`Output::Ask`], unless it has been answered.
    pub(crate) fn query(&self, id: QueryId) -> Option<&Query> {
        self.queries.get(&id).map(|pending| &pending.query)
    }

    /// What a new leader of `shard` has to be asked again.
    pub(super) fn unanswered(&self, shard: ShardId) -> impl Iterator<Item = (QueryId, &Query)> {
        let of_shard = self.queries.iter().filter(move |(_, pending)| pending.shard == shard);
        of_shard.map(|(id, pending)| (*id, &pending.query))
    }

    /// Passes an answer to its waiter, and returns the wait, which the caller finishes.
    pub(super) fn on_answer(&mut self, id: QueryId, answer: Answer) -> Option<WaitId> {
        let PendingQuery { shard, wait, .. } = self.queries.remove(&id)?;
        match self.waits.waiter(wait) {
            Waiter::Read(read) => read.take(shard, answer, self.batcher.shards()),
            Waiter::Verdict(verdict) => verdict.take(shard, answer),
            _ => {}
        }
        Some(wait)
    }
}
