//! The data plane: this node's desk and its copies of the shards, joined to those of the others.
//!
//! It runs on the commit thread in place of a lone node's engine. All groups share one synced write
//! and one frame for each peer in a step. It has no thread and no socket, and is told the time.

mod channel;
mod copy;
mod frames;
mod lane;
mod letter;
mod office;
mod post;
mod rounds;
mod routes;
mod shard;
mod tenancy;

use std::sync::Arc;
use std::time::Duration;

use keelmq_storage::StoreError;
use keelmq_storage::cluster::{LeaseStatus, NodeHost};
use keelmq_storage::disk::{Disk, Durability};
use keelmq_storage::ids::ShardId;
use keelmq_storage::policy::Declaration;
use keelmq_storage::request::Request;
use keelmq_storage::store::Committer;
use keelmq_storage::time::{ClockReading, Timestamp};

use self::frames::Frames;
use self::letter::{Item, Letter};
use self::routes::{RouteNews, RouteTable};
use self::shard::Shard;
use self::tenancy::{Lasting, Tenancy};
use crate::control::{Health, Intent, View};
use crate::frame::{self, Envelope};
use crate::roster::Standing;
use crate::{Network, NodeId, Settings, Uptime, record};

/// How many shards a node sends at once.
const MAX_COPIES: usize = 2;

/// A digest goes to a random peer once in this many ticks.
const DIGEST_TICKS: u64 = 10;

pub struct Data<H, N> {
    id: NodeId,
    settings: Settings,
    disk: Arc<dyn Disk>,
    committer: Committer,
    host: H,
    frames: Frames<N>,
    random: fastrand::Rng,
    declaration: Arc<Declaration>,
    shards: Vec<Shard>,
    /// Whether the shards have their groups' records.
    is_adopted: bool,
    routes: RouteTable,
    view: Option<View>,
    /// `None` while the node has no lease.
    tenancy: Option<Tenancy>,
    service: LeaseStatus,
    /// When it gives up handing over its shards, if it is stopping.
    stop_by: Option<Uptime>,
    last_copy: u64,
    ticks: u64,
    next_tick: Uptime,
}

impl<H: NodeHost, N: Network> Data<H, N> {
    /// `wall` is the date in milliseconds. The returned reading is where the broker's clock resumes.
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
        let open = |shard| Shard::open(shard, id, disk.clone(), durability, random.u64(..));
        let last_group = record::group_key(ShardId(shards - 1));
        let data = Self {
            id,
            shards: ShardId::all(shards).map(open).collect::<Result<_, _>>()?,
            is_adopted: disk.get(keelmq_storage::disk::Family::Meta, &last_group)?.is_some(),
            settings,
            disk,
            committer,
            host,
            frames: Frames::new(network, id),
            random,
            declaration,
            routes: RouteTable::default(),
            view: None,
            tenancy: None,
            service: LeaseStatus::default(),
            stop_by: None,
            last_copy: 0,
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

    /// Takes the control plane's latest word.
    pub fn set_view(&mut self, view: Option<View>) -> Result<(), StoreError> {
        if let Some(view) = view.as_ref().filter(|_| !self.is_adopted) {
            self.host.set_cluster_id(&view.cluster.to_string());
            self.adopt(view.roster.founder == self.id)?;
        }
        let origin = view.as_ref().and_then(|view| view.lease).map(|(origin, _)| origin);
        let node = &mut Lasting {
            shards: &mut self.shards,
            routes: &mut self.routes,
            host: &mut self.host,
        };
        if let Some(ended) = self.tenancy.take_if(|it| Some(it.post.origin) != origin) {
            if self.stop_by.is_none() && view.is_some() {
                tracing::warn!("this node has lost its lease, and closes its connections");
            }
            node.host.set_lease(LeaseStatus { until: Uptime::ZERO, ..self.service });
            ended.end(node);
        }
        if let Some((origin, view)) = origin.zip(view.as_ref()) {
            let new = || Tenancy::new(origin, self.settings.store.shards);
            let tenancy = self.tenancy.get_or_insert_with(new);
            tenancy.declare(self.id, &view.roster, &self.declaration);
            tenancy.follow(&view.roster, node);
        }
        self.view = view;
        Ok(())
    }

    fn adopt(&mut self, is_founder: bool) -> Result<(), StoreError> {
        let mut writes = Vec::new();
        self.shards
            .iter_mut()
            .try_for_each(|shard| shard.adopt(self.id, is_founder, &mut writes))?;
        self.is_adopted = true;
        Ok(self.disk.write(&writes, Durability::Fsync)?)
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
            match (item, &mut self.tenancy) {
                (Item::Raft(shard, message), _) => {
                    self.shards[shard.index()].group.receive(sender, message)
                }
                (Item::Channel { from, to, packet }, Some(Tenancy { post, .. }))
                    if to == post.origin =>
                {
                    post.receive(from, packet);
                }
                (Item::Channel { .. }, _) => {}
            }
        }
    }

    #[inline]
    pub fn submit(&mut self, request: Request, now: Timestamp) {
        // Without a lease, it is declared with the next.
        if let Request::Declare(declaration, _) = &request {
            self.declaration = declaration.clone();
        }
        match &mut self.tenancy {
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
            let is_round = self.committer.run_housekeeping(time, replicas)?;
            self.attend(time.now, now, is_round)?;
            // A renewal of the lease does not wait for the sync.
            if self.service.until > Uptime::ZERO {
                self.update_service();
            }
            self.commit(time, now)?;
        }
        self.update_service();
        self.host.flush();

        let is_busy = self.shards.iter().any(|it| it.group.has_work() || it.has_piece_to_send());
        let due = self.tenancy.as_ref().and_then(|it| it.proposer.due());
        let due =
            due.into_iter().chain(self.view.as_ref().map(|_| self.committer.next_housekeeping()));
        let wait = due.map(|at| at.since(time.now)).fold(self.next_tick - now, Duration::min);
        Ok(if is_busy && self.view.is_some() { Duration::ZERO } else { wait })
    }

    fn tick(&mut self) -> Result<(), StoreError> {
        self.ticks += 1;
        let (heirs, Some(view)) = (self.heirs(), &self.view) else { return Ok(()) };
        for shard in &mut self.shards {
            shard.group.tick();
            shard.tick_copy();
            shard.steer(self.id, view, &heirs)?;
        }
        self.tenancy.iter_mut().for_each(Tenancy::tick);
        let mut post = self.tenancy.as_mut().map(|it| &mut it.post);
        self.routes.publish_own(self.host.take_route_updates(), post.as_deref_mut());
        let Some(post) = post else { return Ok(()) };
        if self.ticks.is_multiple_of(DIGEST_TICKS)
            && let Some(peer) = self.random.choice(Vec::from_iter(post.peers()))
        {
            post.send(peer, Letter::Routes(RouteNews::Digest(self.routes.digest(post.origin))));
        }
        Ok(())
    }

    /// The nodes that may lead.
    fn heirs(&self) -> Vec<NodeId> {
        let Some(View { roster, .. }) = &self.view else { return Vec::new() };
        let is_able = self.tenancy.is_some() && self.stop_by.is_none();
        let able = roster
            .members
            .keys()
            .filter(|id| roster.may_lead(**id) && (**id != self.id || is_able));
        able.copied().collect()
    }

    /// Handles what has come, and turns all that is due into proposals.
    fn attend(&mut self, time: Timestamp, now: Uptime, is_round: bool) -> Result<(), StoreError> {
        let (Some(tenancy), Some(view)) = (&mut self.tenancy, &self.view) else { return Ok(()) };
        let node = &mut Lasting {
            shards: &mut self.shards,
            routes: &mut self.routes,
            host: &mut self.host,
        };
        tenancy.proposer.set_time(time);
        tenancy.learn_from_shards(node);
        tenancy.work(node)?;
        let may_route = tenancy.is_serving && view.lease.is_some_and(|(_, end)| now < end);
        for shard in node.shards.iter_mut() {
            shard.take_office(&mut tenancy.post, node.routes, node.host);
            shard.replica.propose_due(&mut tenancy.proposer, time, is_round)?;
            if let Some(office) = &mut shard.office {
                shard.replica.watch_queues(is_round, &mut office.crier(&mut tenancy.post));
            }
            // Its parcels may be for origins that this node has yet to hear of.
            if may_route && shard.replica.live_incarnations().version <= view.roster.version {
                shard.replica.forward(&mut tenancy.proposer, node.host);
            }
        }
        if tenancy.proposer.due().is_some_and(|due| due <= time) {
            tenancy.send_batches();
        }
        tenancy.work(node)?;
        for Shard { office, group, replica, .. } in node.shards.iter_mut() {
            office.iter_mut().for_each(|office| office.propose(group, replica, time, node.host));
        }
        Ok(())
    }

    /// Takes a turn in every group, with one write for all of them.
    fn commit(&mut self, time: ClockReading, now: Uptime) -> Result<(), StoreError> {
        let (Some(view), mut writes) = (&self.view, Vec::new()) else { return Ok(()) };
        for shard in &mut self.shards {
            let id = shard.id();
            let send = |to, message| self.frames.add(to, &Item::Raft(id, message), view);
            let progress = shard.group.prepare(&mut writes, send)?;
            let post = self.tenancy.as_mut().map(|it| &mut it.post);
            shard.apply(progress, time.now, post, &mut self.host)?;
        }
        // Answers, and the leaders' entries, do not wait for this node's disk.
        self.attend(time.now, now, false)?;
        self.transmit();
        self.host.flush();

        for id in self
            .committer
            .due_checkpoints(time.now, self.shards.iter().map(|it| &it.replica))
            .iter()
        {
            self.shards[id.index()].checkpoint(&mut writes);
        }
        if !writes.is_empty() || self.committer.is_due() {
            self.committer.commit(writes, time)?;
        }
        let Some(view) = &self.view else { return Ok(()) };
        for shard in &mut self.shards {
            let id = shard.id();
            shard
                .group
                .persisted(|to, message| self.frames.add(to, &Item::Raft(id, message), view));
        }
        self.copy()?;
        self.transmit();
        Ok(())
    }

    fn copy(&mut self) -> Result<(), StoreError> {
        let Some(Tenancy { post, .. }) = &mut self.tenancy else { return Ok(()) };
        let mut copies = self.shards.iter().filter(|shard| shard.is_copying()).count();
        for shard in &mut self.shards {
            if copies < MAX_COPIES && !shard.is_copying() {
                self.last_copy += 1;
                shard.offer_copy(self.last_copy, post);
                copies += usize::from(shard.is_copying());
            }
            shard.send_piece(post)?;
        }
        Ok(())
    }

    fn transmit(&mut self) {
        let Some(view) = &self.view else { return };
        // A relay counts as received once a worker has it.
        self.host.flush();
        if let Some(tenancy) = &mut self.tenancy {
            tenancy.post.transmit(|to, item| self.frames.add(to, &item, view));
        }
        self.frames.send(view);
    }

    fn update_service(&mut self) {
        let mut service = LeaseStatus { until: Uptime::ZERO, ..self.service };
        if let Some((tenancy, view)) = self.tenancy.as_mut().zip(self.view.as_ref()) {
            // What a connection of the last lease still sends could overtake what was abandoned.
            if !tenancy.is_serving
                && view.roster.is_formed
                && tenancy.has_all_routes(&self.routes)
                && self.host.connections() == 0
            {
                tracing::info!("this node holds the cluster's routes, and serves clients");
                tenancy.is_serving = true;
            }
            service.until =
                view.lease.filter(|_| tenancy.is_serving).map_or(Uptime::ZERO, |it| it.1);
            service.is_draining = view.roster.standing(self.id) == Some(Standing::Draining);
        }
        if std::mem::replace(&mut self.service, service) != service {
            self.host.set_lease(service);
        }
    }

    /// What the control plane needs to know.
    pub fn health(&self) -> Health {
        let (connections, tenancy) = (self.host.connections(), self.tenancy.as_ref());
        Health {
            intent: if self.stop_by.is_some() { Intent::Stop } else { Intent::Serve },
            is_serving: tenancy.is_some_and(|it| it.is_serving),
            is_drained: self.service.is_draining
                && connections == 0
                && self.is_desk_idle()
                && self.shards.iter().all(|shard| shard.group.is_blank()),
            connections: connections as u64,
            leads: self.shards.iter().filter_map(Shard::leading).collect(),
        }
    }

    /// Hands the leads over, and returns whether that is done and all is checkpointed.
    pub fn stop(&mut self, time: ClockReading, now: Uptime) -> Result<bool, StoreError> {
        let deadline = *self.stop_by.get_or_insert(now + 2 * self.settings.failure_timeout);
        if let Some(view @ View { roster, .. }) = self.view.as_ref().filter(|_| now < deadline) {
            let able = self.heirs();
            let has_heir = |it: &Shard| {
                it.group.lead().is_some() && !it.heirs(self.id, view, &able).is_empty()
            };
            // Until the roster says that it is stopping, the others would hand the leads back.
            if roster.may_lead(self.id) || !self.is_desk_idle() || self.shards.iter().any(has_heir)
            {
                return Ok(false);
            }
        }
        self.committer.checkpoint_all();
        self.commit(time, now).map(|()| true)
    }

    fn is_desk_idle(&self) -> bool {
        self.tenancy.as_ref().is_none_or(|it| it.proposer.is_idle())
    }
}
