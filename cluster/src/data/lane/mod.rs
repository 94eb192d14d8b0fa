//! The replication of a lane in a cluster: a Raft group for each of its shards.
//!
//! | Lives as long as | Modules |
//! |---|---|
//! | The process | this one, `shards`, `shard`, `copy`, `retention`, `disk_watch` |
//! | One lease of this node | `shard_client` |
//! | The leases of two nodes | `snapshot`, `comparison` |
//! | One term as a shard's leader | `leader` |

mod comparison;
mod context;
mod copy;
mod disk_watch;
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
use keelmq_storage::store::{ShardRequest, SpaceLevel};

use self::context::{ShardContext, Unsent};
use self::disk_watch::DiskWatch;
use self::shards::Shards;
use super::exchange::{Exchange, LaneHealth, LaneProgress, LaneView, LeasedInput, PeerInput};
use super::message::ShardTraffic;
use crate::consensus::RaftMessage;
use crate::ids::{NodeId, Uptime};
use crate::settings::Settings;
use crate::witness::{News, Witness};

/// How long a batch that nobody is known to wait for may be put off, so that later ones can share its
/// commit. A queue may be waiting for an acknowledgement in it.
const LINGER: Duration = Duration::from_millis(2);

/// While the disk is behind, entries of this weight wait in memory. Raft sends again what is dropped.
const MAX_DEFERRED_BYTES: usize = 16 << 20;

/// On a volume that is nearly full, entries of this weight are dropped unless the group needs them
/// stored here. A replica that falls behind that way is deleted, and made anew when there is room.
const HEAVY_BYTES: usize = 64 << 10;

pub struct Replicated {
    witness: Arc<Witness>,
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
    disk: DiskWatch,
    /// Whether the next write is to take along what this node has seen of its peers.
    is_memory_due: bool,
    /// Kept only for its capacity.
    inputs: Vec<PeerInput>,
}

impl Replicated {
    pub(super) fn open(
        witness: Arc<Witness>,
        settings: &Settings,
        exchange: Arc<Exchange>,
        lane: &LaneContext,
        random: &mut fastrand::Rng,
    ) -> Result<Self, StoreError> {
        Ok(Self {
            index: lane.index,
            settings: settings.clone(),
            view: exchange.view(),
            exchange,
            shards: Shards::open(witness.id, lane, random)?,
            witness,
            active: ShardSet::default(),
            waiting: ShardSet::default(),
            lingering: Default::default(),
            touched: ShardSet::default(),
            deferred: Default::default(),
            unsent: Unsent::default(),
            routes_as_of: None,
            progress: LaneProgress::default(),
            next_tick: Uptime::ZERO,
            disk: DiskWatch::default(),
            is_memory_due: false,
            inputs: Vec::new(),
        })
    }

    /// Whether its shards hold any session or message.
    pub(super) fn has_data(&self) -> bool {
        !self.shards.iter().all(|shard| shard.copy.replica.is_empty())
    }

    fn split<'a>(&'a mut self, lane: &'a mut LaneContext) -> (&'a mut Shards, ShardContext<'a>) {
        let Self { witness, view, exchange, unsent, shards, .. } = self;
        (shards, ShardContext { node: witness.id, lane, view, exchange, unsent })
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
                let (weight, storage) = (message.weight(), lane.store.storage());
                if weight >= HEAVY_BYTES
                    && message.is_committed()
                    && storage.journal.space().level == SpaceLevel::Critical
                {
                    return Ok(());
                }
                if weight == 0 || (deferred.is_empty() && !storage.is_congested()) {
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
                    if let ShardTraffic::Compare(..) = traffic {
                        shards.comparing.insert(shard);
                    }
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
        // A shard that was excused as down may have come back.
        let is_final = self.progress.applied == version && !self.progress.has_down_shard;
        let progress = LaneProgress {
            applied: version.filter(|_| is_final || lane.is_fence_applied()),
            settled: version
                .filter(|_| self.progress.settled == version || lane.is_fence_settled()),
            settled_where_up: version
                .filter(|_| !lane.down().is_empty() && lane.is_fence_settled_where_up()),
            has_down_shard: lane.down().overlaps(lane.shards),
        };
        let has_progressed = std::mem::replace(&mut self.progress, progress) != progress;
        // The node may begin to serve on this progress, and must not seem ready by an older health.
        if is_tick || has_progressed || self.view.is_stopping {
            let (at, is_slow) = (self.disk.coped_at, self.disk.is_slow());
            let (shards, cx) = self.split(lane);
            let health = LaneHealth { at, is_slow, ..shards.health(&cx) };
            self.exchange.health()[self.index] = health;
        }
        if has_progressed {
            let input = LeasedInput::Progress(self.index, progress);
            self.split(lane).1.tell_hub(input);
        }
    }

    fn tick(&mut self, lane: &mut LaneContext) -> Result<(), StoreError> {
        (self.active, self.is_memory_due) = (lane.shards, true);
        if self.disk.tick(lane.store.storage(), lane.uptime) {
            self.unsent.has_records |= self.shards.write_something();
        }
        let (has_stalled, ticks_a_second) =
            (self.disk.has_stalled(), self.settings.tick().as_secs_f64().recip());
        let (shards, mut cx) = self.split(lane);
        shards.set_comparison_budget(ticks_a_second, &cx);
        shards.tick(has_stalled, &mut cx)
    }
}

impl Replication for Replicated {
    fn set_waker(&mut self, waker: &Waker) {
        self.exchange.lanes[self.index].set_waker(waker);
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
            self.tick(lane)?;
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
        shards.compare(&mut cx)?;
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
            if take(&mut self.is_memory_due) {
                self.witness.store(News::Writes);
            }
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
