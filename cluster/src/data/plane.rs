//! Drives the parts of the data plane. In one step, all Raft groups share one synced write, and one
//! frame for each peer.

use std::sync::Arc;
use std::time::Duration;

use keelmq_storage::StoreError;
use keelmq_storage::cluster::{LeaseStatus, NodeHost};
use keelmq_storage::disk::Disk;
use keelmq_storage::policy::Declaration;
use keelmq_storage::request::Request;
use keelmq_storage::store::Committer;
use keelmq_storage::time::{ClockReading, Timestamp};

use super::frames::FrameBuffers;
use super::lease::{LeaseState, NodeState};
use super::message::{FrameItem, PeerMessage, RouteMessage};
use super::routes::RouteTable;
use super::shard::Shard;
use super::shards::Shards;
use crate::frame::{self, Envelope, Network};
use crate::ids::{NodeId, Uptime};
use crate::metadata::Standing;
use crate::settings::Settings;
use crate::view::{Health, Intent, View};

/// A digest goes to a random peer once in this many ticks.
const DIGEST_TICKS: u64 = 10;

/// The data plane of one node.
pub struct Data<H, N> {
    id: NodeId,
    settings: Settings,
    committer: Committer,
    host: H,
    frames: FrameBuffers<N>,
    random: fastrand::Rng,
    declaration: Arc<Declaration>,
    shards: Shards,
    routes: RouteTable,
    view: Option<View>,
    /// `None` while the node has no lease.
    lease_state: Option<LeaseState>,
    /// What the host was last told.
    lease_status: LeaseStatus,
    /// `Some` while the node stops: the deadline for transferring its leaderships.
    stop_by: Option<Uptime>,
    ticks: u64,
    next_tick: Uptime,
}

impl<H: NodeHost, N: Network> Data<H, N> {
    /// `wall` is the date in milliseconds. The returned reading is where the broker's clock
    /// resumes.
    pub fn open(
        id: NodeId,
        settings: Settings,
        disk: Arc<dyn Disk>,
        (host, network): (H, N),
        wall: Timestamp,
        seed: u64,
    ) -> Result<(Self, ClockReading), StoreError> {
        let keelmq_storage::store::Settings { shards, durability, declaration } =
            settings.store.clone();
        let (committer, time) = Committer::open(disk.clone(), durability, wall)?;
        let mut random = fastrand::Rng::with_seed(seed);
        let data = Self {
            id,
            shards: Shards::open(id, shards, disk, durability, &mut random)?,
            settings,
            committer,
            host,
            frames: FrameBuffers::new(network, id),
            random,
            declaration,
            routes: RouteTable::default(),
            view: None,
            lease_state: None,
            lease_status: LeaseStatus::default(),
            stop_by: None,
            ticks: 0,
            next_tick: Uptime::ZERO,
        };
        Ok((data, time))
    }

    /// Whether the store holds any session or message.
    pub fn has_data(&self) -> bool {
        !self.shards.iter().all(|shard| shard.replica.is_empty())
    }

    pub fn host(&mut self) -> &mut H {
        &mut self.host
    }

    /// Takes the control plane's latest view, and begins or ends a lease to match it.
    pub fn set_view(&mut self, view: Option<View>) -> Result<(), StoreError> {
        if let Some(view) = &view {
            if self.view.is_none() {
                self.host.set_cluster_id(&view.cluster.to_string());
            }
            self.shards.adopt(self.id, view.metadata.founder == self.id)?;
        }
        let incarnation =
            view.as_ref().and_then(|view| view.lease).map(|(incarnation, _)| incarnation);
        let node = &mut NodeState {
            shards: &mut self.shards,
            routes: &mut self.routes,
            host: &mut self.host,
        };
        if let Some(ended) =
            self.lease_state.take_if(|it| Some(it.channels.incarnation) != incarnation)
        {
            if self.stop_by.is_none() && view.is_some() {
                tracing::warn!("this node has lost its lease, and closes its connections");
            }
            node.host.set_lease(LeaseStatus { until: Uptime::ZERO, ..self.lease_status });
            ended.end(node);
        }
        if let Some((incarnation, view)) = incarnation.zip(view.as_ref()) {
            let new = || LeaseState::new(incarnation, self.settings.store.shards);
            let lease_state = self.lease_state.get_or_insert_with(new);
            lease_state.declare(self.id, &view.metadata, &self.declaration);
            lease_state.on_metadata(&view.metadata, node);
        }
        self.view = view;
        Ok(())
    }

    /// Call [`Self::step`] after a run of these, and of requests.
    pub fn receive(&mut self, frame: &[u8]) {
        let Some((Envelope { cluster, from: sender, to }, items)) = Envelope::open(frame) else {
            return;
        };
        if to != Some(self.id)
            || self.view.as_ref().is_none_or(|view| cluster != Some(view.cluster))
        {
            return;
        }
        for item in frame::items(items) {
            match (item, &mut self.lease_state) {
                (FrameItem::Raft(shard, message), _) => {
                    self.shards[shard.index()].raft.receive(sender, message)
                }
                (FrameItem::Channel { from, to, packet }, Some(LeaseState { channels, .. }))
                    if to == channels.incarnation =>
                {
                    channels.receive(from, packet);
                }
                (FrameItem::Channel { .. }, _) => {}
            }
        }
    }

    #[inline]
    pub fn submit(&mut self, request: Request, now: Timestamp) {
        // Kept, so that it is declared again at the start of each lease.
        if let Request::Declare(declaration, _) = &request {
            self.declaration = declaration.clone();
        }
        match &mut self.lease_state {
            Some(it) if it.can_take(&request) || matches!(request, Request::Declare(..)) => {
                it.proposer.set_time(now);
                it.proposer.submit(request, &mut self.host);
            }
            _ => request.abandon(&mut self.host),
        }
    }

    /// Does what is due, and returns how long it can wait if nothing comes.
    pub fn step(&mut self, time: ClockReading, now: Uptime) -> Result<Duration, StoreError> {
        let is_tick = self.next_tick <= now;
        if is_tick {
            self.next_tick = now + self.settings.tick();
        }
        if self.view.is_some() {
            if is_tick {
                self.tick()?;
            }
            let replicas = self.shards.iter_mut().map(|shard| &mut shard.replica);
            let is_housekeeping = self.committer.run_housekeeping(time, replicas)?;
            self.process(time.now, now, is_housekeeping)?;
            // The host learns of a renewed lease without waiting for the sync.
            if self.lease_status.until > Uptime::ZERO {
                self.update_lease_status();
            }
            self.commit(time, now)?;
        }
        self.update_lease_status();
        self.host.flush();

        let is_busy =
            self.shards.iter().any(|it| it.raft.has_work() || it.sender.has_chunk_to_send());
        let due = self.lease_state.as_ref().and_then(|it| it.proposer.due());
        let due =
            due.into_iter().chain(self.view.as_ref().map(|_| self.committer.next_housekeeping()));
        let wait = due.map(|at| at.since(time.now)).fold(self.next_tick - now, Duration::min);
        Ok(if is_busy && self.view.is_some() { Duration::ZERO } else { wait })
    }

    fn tick(&mut self) -> Result<(), StoreError> {
        self.ticks += 1;
        let (eligible, Some(view)) = (self.eligible_leaders(), &self.view) else { return Ok(()) };
        for shard in self.shards.iter_mut() {
            shard.raft.tick();
            shard.sender.tick(&mut shard.replica);
            shard.reconfigure(self.id, view, &eligible)?;
        }
        self.lease_state.iter_mut().for_each(LeaseState::tick);
        let mut channels = self.lease_state.as_mut().map(|it| &mut it.channels);
        self.routes.publish_own(self.host.take_route_updates(), channels.as_deref_mut());
        let Some(channels) = channels else { return Ok(()) };
        if self.ticks.is_multiple_of(DIGEST_TICKS)
            && let Some(peer) = self.random.choice(Vec::from_iter(channels.peers()))
        {
            let digest = RouteMessage::Digest(self.routes.digest(channels.incarnation));
            channels.send(peer, PeerMessage::Routes(digest));
        }
        Ok(())
    }

    /// The nodes that may lead.
    fn eligible_leaders(&self) -> Vec<NodeId> {
        let Some(View { metadata, .. }) = &self.view else { return Vec::new() };
        let is_eligible = self.lease_state.is_some() && self.stop_by.is_none();
        let eligible = metadata
            .members
            .keys()
            .filter(|id| metadata.may_lead(**id) && (**id != self.id || is_eligible));
        eligible.copied().collect()
    }

    /// Handles the messages that have arrived, and proposes all that is due.
    fn process(
        &mut self,
        time: Timestamp,
        now: Uptime,
        is_housekeeping: bool,
    ) -> Result<(), StoreError> {
        let (Some(lease_state), Some(view)) = (&mut self.lease_state, &self.view) else {
            return Ok(());
        };
        let node = &mut NodeState {
            shards: &mut self.shards,
            routes: &mut self.routes,
            host: &mut self.host,
        };
        lease_state.proposer.set_time(time);
        lease_state.learn_from_shards(node);
        lease_state.run_until_idle(node)?;
        let may_route = lease_state.is_serving && view.lease.is_some_and(|(_, end)| now < end);
        for shard in node.shards.iter_mut() {
            shard.start_leading(&mut lease_state.channels, node.routes, node.host);
            shard.replica.propose_due(&mut lease_state.proposer, time, is_housekeeping)?;
            if let Some(leader) = &mut shard.leader {
                let mut sink = leader.sink(&mut lease_state.channels);
                shard.replica.watch_queues(is_housekeeping, &mut sink);
            }
            // If the shard knows newer incarnations than this node, its outbox may hold entries for
            // them.
            if may_route && shard.replica.live_incarnations().version <= view.metadata.version {
                shard.replica.forward(&mut lease_state.proposer, node.host);
            }
        }
        if lease_state.proposer.due().is_some_and(|due| due <= time) {
            lease_state.send_batches();
        }
        lease_state.run_until_idle(node)?;
        for Shard { leader, raft, replica, .. } in node.shards.iter_mut() {
            leader.iter_mut().for_each(|leader| leader.propose(raft, replica, time, node.host));
        }
        Ok(())
    }

    /// Takes a turn in every group, with one write for all of them.
    fn commit(&mut self, time: ClockReading, now: Uptime) -> Result<(), StoreError> {
        let (Some(view), mut writes) = (&self.view, Vec::new()) else { return Ok(()) };
        for shard in self.shards.iter_mut() {
            let id = shard.id();
            let send = |to, message| self.frames.add(to, &FrameItem::Raft(id, message), view);
            let output = shard.raft.prepare(&mut writes, send)?;
            let channels = self.lease_state.as_mut().map(|it| &mut it.channels);
            shard.apply(output, time.now, channels, &mut self.host)?;
        }
        // Answers, and the leaders' entries, do not wait for this node's disk.
        self.process(time.now, now, false)?;
        self.transmit();
        self.host.flush();

        let replicas = self.shards.iter().map(|shard| &shard.replica);
        for id in self.committer.due_checkpoints(time.now, replicas).iter() {
            self.shards[id.index()].checkpoint(&mut writes);
        }
        if !writes.is_empty() || self.committer.is_due() {
            self.committer.commit(writes, time)?;
        }
        let Some(view) = &self.view else { return Ok(()) };
        for shard in self.shards.iter_mut() {
            let id = shard.id();
            let send = |to, message| self.frames.add(to, &FrameItem::Raft(id, message), view);
            shard.raft.persisted(send);
        }
        if let Some(lease_state) = &mut self.lease_state {
            self.shards.send_snapshots(&mut lease_state.channels)?;
        }
        self.transmit();
        Ok(())
    }

    fn transmit(&mut self) {
        let Some(view) = &self.view else { return };
        // A relay counts as received once a worker has it.
        self.host.flush();
        if let Some(lease_state) = &mut self.lease_state {
            lease_state.channels.transmit(|to, item| self.frames.add(to, &item, view));
        }
        self.frames.send(view);
    }

    fn update_lease_status(&mut self) {
        let mut lease_status = LeaseStatus { until: Uptime::ZERO, ..self.lease_status };
        if let Some((lease_state, view)) = self.lease_state.as_mut().zip(self.view.as_ref()) {
            // The connections of the last lease must be gone first, or their next requests could
            // overtake those that were abandoned.
            if !lease_state.is_serving
                && view.metadata.is_formed
                && lease_state.has_all_routes(&self.routes)
                && self.host.connections() == 0
            {
                tracing::info!("this node holds the cluster's routes, and serves clients");
                lease_state.is_serving = true;
            }
            lease_status.until =
                view.lease.filter(|_| lease_state.is_serving).map_or(Uptime::ZERO, |it| it.1);
            lease_status.is_draining = view.metadata.standing(self.id) == Some(Standing::Draining);
        }
        if std::mem::replace(&mut self.lease_status, lease_status) != lease_status {
            self.host.set_lease(lease_status);
        }
    }

    /// What the control plane needs to know.
    pub fn health(&self) -> Health {
        let (connections, lease_state) = (self.host.connections(), self.lease_state.as_ref());
        Health {
            intent: if self.stop_by.is_some() { Intent::Stop } else { Intent::Serve },
            is_serving: lease_state.is_some_and(|it| it.is_serving),
            is_drained: self.lease_status.is_draining
                && connections == 0
                && self.is_proposer_idle()
                && self.shards.iter().all(|shard| shard.raft.is_blank()),
            connections: connections as u64,
            leads: self.shards.iter().filter_map(Shard::leader_report).collect(),
        }
    }

    /// Transfers this node's leaderships, and returns whether that is done and all is checkpointed.
    pub fn stop(&mut self, time: ClockReading, now: Uptime) -> Result<bool, StoreError> {
        let deadline = *self.stop_by.get_or_insert(now + 2 * self.settings.failure_timeout);
        if let Some(view @ View { metadata, .. }) = self.view.as_ref().filter(|_| now < deadline) {
            let eligible = self.eligible_leaders();
            let has_successor = |it: &Shard| {
                it.raft.leader_term().is_some()
                    && !it.preferred_leaders(self.id, view, &eligible).is_empty()
            };
            // Until the metadata shows that this node is stopping, the others would transfer
            // leadership back to it.
            if metadata.may_lead(self.id)
                || !self.is_proposer_idle()
                || self.shards.iter().any(has_successor)
            {
                return Ok(false);
            }
        }
        self.committer.checkpoint_all();
        self.commit(time, now).map(|()| true)
    }

    fn is_proposer_idle(&self) -> bool {
        self.lease_state.as_ref().is_none_or(|it| it.proposer.is_idle())
    }
}
