//! The replication of a lane in a cluster: a Raft group for each of its shards.
//!
//! | Lives as long as | Modules |
//! |---|---|
//! | The process | this one, `shards`, `shard`, `copy`, `retention` |
//! | One lease of this node | `shard_client` |
//! | The leases of two nodes | `snapshot` |
//! | One term as a shard's leader | `leader` |

mod context;
mod copy;
mod leader;
mod retention;
mod shard;
mod shard_client;
mod shards;
mod snapshot;

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use keelmq_storage::StoreError;
use keelmq_storage::ids::{ProposerId, ShardId, ShardSet};
use keelmq_storage::lane::{LaneContext, Outgoing, Replication};
use keelmq_storage::notice::NoticeSink;
use keelmq_storage::replica::Replica;
use keelmq_storage::store::{ShardRequest, Workload};

use self::context::{ShardContext, Unsent};
use self::shards::Shards;
use super::exchange::{Exchange, LaneProgress, LaneView, LeasedInput, PeerInput};
use super::message::ShardTraffic;
use crate::consensus::RaftMessage;
use crate::ids::{NodeId, Uptime};
use crate::settings::Settings;

/// How long a batch that nobody is known to wait for may be put off, so that later ones can share its
/// commit. A queue may be waiting for an acknowledgement in it.
const LINGER: Duration = Duration::from_millis(2);

/// While the disk is behind, entries of this weight wait in memory. Raft sends again what is dropped.
const MAX_DEFERRED_BYTES: usize = 16 << 20;

pub struct Replicated {
    node: NodeId,
    index: usize,
    settings: Settings,
    exchange: Arc<Exchange>,
    view: Arc<LaneView>,
    shards: Shards,
    /// The shards that have something to do in this turn.
    active: ShardSet,
    /// Those that have something to do in the next, whatever comes: they wait for a writer.
    waiting: ShardSet,
    /// Those with batches that linger, and when the first of those must go out.
    lingering: (ShardSet, Option<Uptime>),
    /// Those that may have notices or routes to send off.
    touched: ShardSet,
    /// The entries that the leaders have sent while the disk was behind, and their weight.
    deferred: (VecDeque<(NodeId, ShardId, RaftMessage)>, usize),
    unsent: Unsent,
    /// The version of the metadata, while this node's routes are fit to route an outbox.
    routes_as_of: Option<u64>,
    /// What the hub was last told.
    progress: LaneProgress,
    next_tick: Uptime,
    /// What the writers had been given when the lane last saw them keep up, and when that was.
    watched: (Workload, Uptime),
    /// Kept only for its capacity.
    inputs: Vec<PeerInput>,
}

impl Replicated {
    pub(super) fn open(
        node: NodeId,
        settings: &Settings,
        exchange: Arc<Exchange>,
        lane: &LaneContext,
        random: &mut fastrand::Rng,
    ) -> Result<Self, StoreError> {
        Ok(Self {
            node,
            index: lane.index,
            settings: settings.clone(),
            view: exchange.view(),
            exchange,
            shards: Shards::open(node, lane, random)?,
            active: ShardSet::default(),
            waiting: ShardSet::default(),
            lingering: Default::default(),
            touched: ShardSet::default(),
            deferred: Default::default(),
            unsent: Unsent::default(),
            routes_as_of: None,
            progress: LaneProgress::default(),
            next_tick: Uptime::ZERO,
            watched: Default::default(),
            inputs: Vec::new(),
        })
    }

    /// Whether its shards hold any session or message.
    pub(super) fn has_data(&self) -> bool {
        !self.shards.iter().all(|shard| shard.copy.replica.is_empty())
    }

    fn split<'a>(&'a mut self, lane: &'a mut LaneContext) -> (&'a mut Shards, ShardContext<'a>) {
        let cx = ShardContext { node: self.node, lane, view: &self.view, unsent: &mut self.unsent };
        (&mut self.shards, cx)
    }

    fn read_view(&mut self, lane: &mut LaneContext) -> Result<(), StoreError> {
        let old = std::mem::replace(&mut self.view, self.exchange.view());
        if !Arc::ptr_eq(&old, &self.view) {
            if old.incarnation != self.view.incarnation {
                self.progress = LaneProgress::default();
            }
            if (old.incarnation, &old.live) != (self.view.incarnation, &self.view.live) {
                self.active = lane.shards;
            }
            let (shards, mut cx) = self.split(lane);
            shards.on_view(&old, &mut cx)?;
        }
        let control = self.view.control.as_ref().filter(|_| self.view.is_serving);
        let leased = control.filter(|it| it.lease.is_some_and(|(_, end)| lane.uptime < end));
        let routes_as_of = leased.map(|view| view.metadata.version);
        if std::mem::replace(&mut self.routes_as_of, routes_as_of) != routes_as_of {
            lane.changed.extend(lane.shards);
        }
        Ok(())
    }

    fn on_input(&mut self, input: PeerInput, lane: &mut LaneContext) -> Result<(), StoreError> {
        match input {
            PeerInput::Raft(_, shard, _) | PeerInput::Channel { shard, .. }
                if !lane.shards.contains(shard) => {}
            PeerInput::Raft(from, shard, message) => {
                let (deferred, bytes) = &mut self.deferred;
                let weight = message.weight();
                if weight == 0 || (deferred.is_empty() && !lane.store.storage().is_congested()) {
                    self.receive(from, shard, message);
                } else if *bytes < MAX_DEFERRED_BYTES {
                    *bytes += weight;
                    deferred.push_back((from, shard, message));
                }
            }
            PeerInput::Channel { from, to, shard, traffic } => {
                if self.view.incarnation == Some(to) && self.view.peers.contains_key(&from) {
                    self.active.insert(shard);
                    let (shards, mut cx) = self.split(lane);
                    shards.may_offer |= matches!(traffic, ShardTraffic::Snapshot(..));
                    shards[shard].on_traffic(from, traffic, &mut cx)?;
                }
            }
        }
        Ok(())
    }

    fn receive(&mut self, from: NodeId, shard: ShardId, message: RaftMessage) {
        self.shards[shard].copy.raft.receive(from, message);
        self.active.insert(shard);
    }

    fn report(&mut self, lane: &mut LaneContext, is_tick: bool) {
        let version = Some(self.view.live.version);
        let progress = LaneProgress {
            applied: version
                .filter(|_| self.progress.applied == version || lane.is_fence_applied()),
            settled: version
                .filter(|_| self.progress.settled == version || lane.is_fence_settled()),
            has_down_shard: (is_tick || self.progress.has_down_shard)
                && self.shards.iter().any(|it| it.client.is_down()),
        };
        if std::mem::replace(&mut self.progress, progress) != progress {
            let input = LeasedInput::Progress(self.index, progress);
            self.split(lane).1.tell_hub(input);
        }
        if is_tick || self.view.is_stopping {
            let (shards, cx) = self.split(lane);
            let health = shards.health(&cx);
            self.exchange.health()[self.index] = health;
        }
    }
}

impl Replication for Replicated {
    fn set_waker(&mut self, waker: &Waker) {
        self.exchange.lanes[self.index].set_waker(waker);
    }

    /// A lane whose disk has stalled falls silent, as if its node were dead. Otherwise its heartbeats
    /// would keep the others from taking over.
    fn is_suspended(&mut self, lane: &LaneContext) -> bool {
        let (storage, (workload, since)) = (lane.store.storage(), self.watched);
        if lane.uptime < since + self.settings.tick() {
            return false;
        }
        if storage.has_coped_with(workload) {
            self.watched = (storage.workload(), lane.uptime);
        }
        let is_suspended = lane.uptime > self.watched.1 + self.settings.failure_timeout / 2;
        if is_suspended {
            // Raft sends again what is dropped.
            self.exchange.lanes[self.index].retain(|input| !matches!(input, PeerInput::Raft(..)));
        }
        is_suspended
    }

    fn begin_turn(&mut self, lane: &mut LaneContext) -> Result<(), StoreError> {
        let mut inputs = take(&mut self.inputs);
        self.exchange.lanes[self.index].take(&mut inputs);
        self.read_view(lane)?;
        if !lane.store.storage().is_congested() {
            let (deferred, _) = take(&mut self.deferred);
            deferred
                .into_iter()
                .for_each(|(from, shard, message)| self.receive(from, shard, message));
        }
        inputs.drain(..).try_for_each(|input| self.on_input(input, lane))?;
        self.inputs = inputs;
        self.active.extend(take(&mut self.waiting));
        if self.lingering.1.is_some_and(|due| due <= lane.uptime) {
            self.active.extend(take(&mut self.lingering).0);
        }
        if self.next_tick <= lane.uptime {
            self.active = lane.shards;
            let (shards, mut cx) = self.split(lane);
            shards.tick(&mut cx)?;
        }
        Ok(())
    }

    #[inline]
    fn submit(
        &mut self,
        from: ProposerId,
        shard: ShardId,
        request: ShardRequest,
        lane: &mut LaneContext,
    ) {
        if self.shards[shard].client.submit(from.index() as u16, request) {
            // What lingers shares this commit's frames and sync.
            self.active.extend(take(&mut self.lingering).0);
            self.active.insert(shard);
        } else {
            self.lingering.0.insert(shard);
            self.lingering.1.get_or_insert(lane.uptime + LINGER);
        }
    }

    fn advance(&mut self, lane: &mut LaneContext) -> Result<(), StoreError> {
        if self.view.control.is_none() {
            return Ok(());
        }
        for id in take(&mut self.active).iter() {
            let (shards, mut cx) = self.split(lane);
            shards[id].advance(&mut cx)?;
            let copy = &shards[id].copy;
            if copy.raft.is_writing() || copy.has_unanswered_chunks() || shards[id].is_held_up() {
                self.waiting.insert(id);
            }
            self.touched.insert(id);
        }
        let (shards, mut cx) = self.split(lane);
        shards.send_snapshots(&mut cx)
    }

    fn end_turn(&mut self, lane: &mut LaneContext) -> Duration {
        let (touched, (shards, mut cx)) = (take(&mut self.touched), self.split(lane));
        for id in touched.iter() {
            shards[id].leader.iter_mut().for_each(|leader| leader.send_off(&mut cx));
        }
        let is_tick = self.next_tick <= lane.uptime;
        if is_tick {
            self.next_tick = self.settings.tick_after(lane.uptime);
        }
        self.report(lane, is_tick);
        // The hub gets a shard's new routes before a worker can ask it to announce them.
        if is_tick || self.unsent.is_urgent() {
            self.exchange.hub.post(&mut self.unsent.for_hub);
        }
        lane.post_to_workers();

        let storage = lane.store.storage();
        if take(&mut self.unsent.has_records) {
            let waker = lane.waker.clone();
            storage.journal.commit(true, lane.time, || waker.wake());
        }
        let is_held_up = !self.deferred.0.is_empty()
            || self.waiting.iter().any(|id| {
                self.shards[id].is_held_up() && self.shards[id].copy.raft.takes_proposals()
            });
        let is_busy = !self.active.is_empty() || self.shards.has_chunks_to_send();
        if self.view.control.is_some()
            && (is_busy || (is_held_up && !storage.wake_when_relieved(&lane.waker, lane.time)))
        {
            return Duration::ZERO;
        }
        self.lingering.1.into_iter().fold(self.next_tick, Uptime::min).saturating_sub(lane.uptime)
    }

    #[inline]
    fn replica(&mut self, shard: ShardId) -> &mut Replica {
        &mut self.shards[shard].copy.replica
    }

    #[inline]
    fn with_sink<'a>(
        &'a mut self,
        shard: ShardId,
        outgoing: &'a mut Outgoing,
    ) -> (&'a mut Replica, impl NoticeSink) {
        self.touched.insert(shard);
        self.shards[shard].with_sink(outgoing)
    }

    /// If the shard knows newer incarnations than this node, its outbox may hold entries for them.
    fn may_forward(&self, shard: ShardId) -> bool {
        Some(self.shards[shard].copy.replica.live_incarnations().version) <= self.routes_as_of
    }

    fn checkpoint(&mut self, shard: ShardId) {
        self.shards[shard].copy.checkpoint();
        self.unsent.has_records = true;
    }

    fn on_checkpointed(&mut self, shard: ShardId, index: u64, _: &LaneContext) {
        self.shards[shard].copy.on_checkpointed(index);
    }

    fn is_settled(&self) -> bool {
        true
    }
}
