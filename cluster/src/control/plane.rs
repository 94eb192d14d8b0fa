//! Drives the parts of the control plane, and passes each message to the part that it is for.

use std::collections::BTreeMap;
use std::time::Duration;

use keelmq_storage::store::Storage;
use keelmq_storage::time::Timestamp;

use super::controller::{Controller, Renewal, metadata_voters};
use super::discovery::{Discovery, NextStep, Seeds};
use super::gossip::Gossip;
use super::lease::LeaseHolder;
use super::local_node::LocalNode;
use super::message::{ControlMessage, NodeInfo, Order, Report, StoreState};
use super::metadata_group::MetadataGroup;
use super::reports::Reports;
use super::status::{Status, StatusSources, log_changes};
use super::time::{ClusterTime, Moment};
use crate::consensus::{Goal, GroupConfig, LogPosition};
use crate::error::ClusterError;
use crate::frame::{self, Envelope, Network, Priority};
use crate::ids::{Address, ClusterId, NodeId, Uptime};
use crate::metadata::{ClusterMetadata, Standing};
use crate::settings::Settings;
use crate::view::{Health, Intent, View};

/// Reports go to the members, and hellos to the seeds, once in this many ticks.
const REPORT_TICKS: u64 = 2;
const HELLO_TICKS: u64 = 20;

/// The control plane of one node.
pub struct Control<N> {
    node: LocalNode,
    settings: Settings,
    network: N,
    random: fastrand::Rng,
    discovery: Discovery,
    gossip: Gossip,
    metadata_group: MetadataGroup,
    /// `Some` while this node leads the metadata group.
    controller: Option<Controller>,
    reports: Reports,
    lease_holder: LeaseHolder,
    time: ClusterTime,
    /// The data plane's latest health, and when it was measured.
    health: (Uptime, Health),
    /// The answers to [`Control::order`].
    decisions: Vec<(u64, Result<(), String>)>,
    /// The messages to send to members, this node included.
    outgoing: Vec<(NodeId, ControlMessage)>,
    ticks: u64,
    next_tick: Uptime,
}

impl<N: Network> Control<N> {
    /// [`crate::identify`] must have been called. `has_data` tells whether the store holds any
    /// session or message.
    pub fn open(
        settings: Settings,
        storage: Storage,
        network: N,
        has_data: bool,
        seed: u64,
    ) -> Result<Self, ClusterError> {
        let node = LocalNode::open(storage.clone(), has_data)?;
        let (id, starts) = (node.id, node.starts);
        let mut random = fastrand::Rng::with_seed(seed);
        Ok(Self {
            node,
            gossip: Gossip::new(id, starts, &settings, random.u64(..)),
            metadata_group: MetadataGroup::open(id, storage, random.u64(..))?,
            reports: Reports::new(settings.failure_timeout),
            lease_holder: LeaseHolder::new(starts),
            time: ClusterTime::default(),
            settings,
            network,
            random,
            discovery: Discovery::default(),
            controller: None,
            health: Default::default(),
            decisions: Vec::new(),
            outgoing: Vec::new(),
            ticks: 0,
            next_tick: Uptime::ZERO,
        })
    }

    pub fn set_seeds(&mut self, seeds: Seeds) {
        self.discovery.set_seeds(seeds);
    }

    pub fn set_health(&mut self, health: Health, at: Uptime) {
        let has_changed = health.intent != self.health.1.intent;
        self.health = (at, health);
        if has_changed {
            self.lease_holder.request_report();
        }
    }

    /// Passes an order to the controller. The answer carries `token`, and may never come.
    pub fn order(&mut self, token: u64, order: Order) {
        match self.metadata_group.raft.leader() {
            Some(controller) => {
                self.outgoing.push((controller, ControlMessage::Order(token, order)))
            }
            None => self
                .decisions
                .push((token, Err("no majority of the cluster can be reached".into()))),
        }
    }

    pub fn take_decisions(&mut self) -> Vec<(u64, Result<(), String>)> {
        std::mem::take(&mut self.decisions)
    }

    /// What the broker's clock has to be set to, before the next view is passed on.
    pub fn take_time(&mut self, now: Moment) -> Option<Timestamp> {
        self.time.take_correction(now)
    }

    /// How far the broker's clock may be behind because grants are slow. Any grant can take a tick.
    pub fn clock_lag(&self) -> Duration {
        self.time.lag.saturating_sub(self.settings.tick())
    }

    /// Does what is due, and returns when to call again if no frame comes first.
    pub fn step(&mut self, now: Moment) -> Result<Uptime, ClusterError> {
        if self.node.has_left() {
            return Ok(now.uptime + self.settings.failure_timeout);
        }
        if self.next_tick <= now.uptime {
            self.tick(now.uptime)?;
        }
        for (peer, packet) in self.gossip.step(now.uptime) {
            self.send(&peer.address, Some(peer.id), &ControlMessage::Gossip(packet));
        }
        let mut frames = BTreeMap::new();
        loop {
            self.drive_metadata_group(now)?;
            self.renew_lease(now);
            if self.outgoing.is_empty() && !self.metadata_group.raft.has_work() {
                break;
            }
            for (to, message) in std::mem::take(&mut self.outgoing) {
                if to == self.node.id {
                    self.handle(to, message, now)?;
                } else {
                    let frame = frames.entry(to).or_insert_with(|| self.node.begin_frame(Some(to)));
                    frame::append(&message, frame);
                }
            }
        }
        for (to, frame) in frames {
            if let Some(address) = self.address_of(to) {
                self.network.send(&address, Priority::Urgent, frame.into());
            }
        }
        Ok(self.next_tick)
    }

    /// `None` until the node has metadata, and after it has left.
    pub fn view(&self) -> Option<View> {
        let cluster = self.node.cluster().filter(|_| !self.node.has_left())?;
        let metadata = self.metadata_group.metadata.clone()?;
        let addresses = metadata.members.keys().filter_map(|id| Some((*id, self.address_of(*id)?)));
        let unsteady = self.reports.unsteady().filter(|id| *id != self.node.id).collect();
        Some(View {
            cluster,
            addresses: addresses.collect(),
            unsteady,
            metadata,
            lease: self.lease_holder.lease(),
        })
    }

    pub fn status(&self, now: Uptime) -> Status {
        let Self {
            node,
            discovery,
            gossip,
            metadata_group,
            reports,
            lease_holder,
            health: (_, health),
            ..
        } = self;
        StatusSources { node, discovery, gossip, metadata_group, reports, lease_holder, health }
            .status(now)
    }

    /// Whether the node can stop without anyone having to wait for a timeout.
    pub fn can_stop_cleanly(&self) -> bool {
        let Some(view) = self.view() else { return true };
        let is_controller = self.metadata_group.raft.leader_term().is_some();
        let is_replaceable =
            self.metadata_group.raft.successor(&self.preferred_leaders(&view.metadata)).is_some();
        view.metadata.lease(self.node.id).is_none() && !(is_controller && is_replaceable)
    }

    fn tick(&mut self, now: Uptime) -> Result<(), ClusterError> {
        if now > self.next_tick + self.settings.failure_timeout / 3 {
            self.controller.iter_mut().for_each(|controller| controller.on_own_pause(now));
        }
        self.detect_own_pause(now);
        self.next_tick = now + self.settings.tick();
        self.ticks += 1;
        if self.ticks.is_multiple_of(REPORT_TICKS) {
            self.lease_holder.request_report();
        }
        if self.node.cluster().is_none() || self.ticks % HELLO_TICKS == 1 {
            self.send_hellos();
        }
        if self.node.cluster().is_none() {
            return self.discover();
        }
        self.metadata_group.raft.tick();
        let Some(metadata) = self.metadata_group.metadata.clone() else { return Ok(()) };
        self.reports.prune(&metadata, now);
        self.tick_controller(&metadata, now);
        self.outgoing.extend(self.metadata_group.snapshot());
        Ok(())
    }

    /// Confirms the renewals that wait, reviews the members, and moves the metadata group's votes.
    fn tick_controller(&mut self, metadata: &ClusterMetadata, now: Uptime) {
        let mut leaders = self.preferred_leaders(metadata);
        let Some(controller) = &mut self.controller else { return };
        let raft = &mut self.metadata_group.raft;
        if let Some(token) = controller.take_token() {
            raft.confirm_leadership(token);
        }
        controller.review(&self.reports, raft.config(), &self.settings, now);

        let voters = metadata_voters(metadata, raft.config());
        let members = metadata.members.iter().filter(|(_, it)| it.standing != Standing::Removed);
        let learners: Vec<NodeId> = members.map(|(id, _)| *id).collect();
        leaders.retain(|id| voters.contains(id));
        raft.reconfigure(&Goal {
            voters: &voters,
            learners: &learners,
            preferred_leaders: &leaders,
        });
    }

    fn detect_own_pause(&mut self, now: Uptime) {
        if now > self.next_tick + self.settings.tick() {
            self.reports.on_own_pause(now);
        }
    }

    /// Who may lead the metadata group, this node first.
    fn preferred_leaders(&self, metadata: &ClusterMetadata) -> Vec<NodeId> {
        let me = Some(self.node.id).filter(|_| self.health.1.intent == Intent::Serve);
        me.into_iter()
            .chain(metadata.active().filter(|id| *id != self.node.id && metadata.may_lead(*id)))
            .collect()
    }

    /// Finds out who the seeds are, and makes sure that gossip knows all members.
    fn send_hellos(&mut self) {
        let info = self.node.info(&self.settings);
        for address in &self.discovery.seed_addresses() {
            self.send(address, None, &ControlMessage::Hello(address.clone(), info.clone()));
        }
        let members = self.metadata_group.metadata.iter().flat_map(|metadata| &metadata.members);
        for (id, member) in members.filter(|(id, _)| **id != self.node.id) {
            self.gossip.announce_to(*id, &member.address);
        }
    }

    fn discover(&mut self) -> Result<(), ClusterError> {
        let info = self.node.info(&self.settings);
        match self.discovery.advance(&info, self.settings.expect)? {
            NextStep::Wait => {}
            NextStep::Found => self.found()?,
            NextStep::Join(address) => {
                self.send(&address, None, &ControlMessage::Join(info, self.discovery.namesake))
            }
        }
        Ok(())
    }

    /// The founder begins as the only voter of every group, and the others join like any later
    /// node.
    fn found(&mut self) -> Result<(), ClusterError> {
        let metadata = ClusterMetadata::first(self.node.id, &self.settings);
        let (position, config) =
            (LogPosition { term: 1, index: 1 }, GroupConfig::sole_voter(self.node.id));
        let install = |writes| self.metadata_group.install(position, config, metadata, writes);
        Ok(self.node.found(ClusterId(self.random.u64(..)), install)?)
    }

    /// Runs the metadata group, and the controller if this node leads the group.
    fn drive_metadata_group(&mut self, now: Moment) -> Result<(), ClusterError> {
        if self.metadata_group.raft.takes_proposals()
            && let Some(controller) =
                self.controller.as_mut().filter(|it| it.term() == self.metadata_group.raft.term())
            && let Some(draft) = controller.take_proposal()
        {
            self.metadata_group.propose(draft);
        }
        let before = self.metadata_group.metadata.clone();
        let confirmed = self.metadata_group.turn(&mut self.outgoing, now.uptime)?;
        let Some(metadata) = self.metadata_group.metadata.clone() else { return Ok(()) };
        if let Some(before) = before.filter(|before| before.version != metadata.version) {
            log_changes(&before, &metadata);
        }
        // The first metadata that a node receives lists it, so this node has been removed. It may
        // have crashed before it recorded that.
        if !metadata.members.contains_key(&self.node.id) {
            return self.node.leave();
        }
        let term = self.metadata_group.raft.leader_term();
        if self.controller.as_ref().map(Controller::term) != term {
            term.inspect(|term| tracing::info!(term, "this node now grants the leases"));
            let voters = self.metadata_group.raft.config().voters.clone();
            self.controller =
                term.map(|term| Controller::new(self.node.id, term, voters, &metadata, now.uptime));
        } else if let Some((controller, token)) = self.controller.as_mut().zip(confirmed) {
            let time = self.time.at(now);
            for Renewal { node, incarnation, asked_at } in controller.confirmed(token) {
                // A later controller must find the lease in the metadata, or it would not wait for
                // it.
                if metadata.lease(node).is_some_and(|lease| lease.incarnation == incarnation) {
                    self.outgoing
                        .push((node, ControlMessage::Grant { incarnation, asked_at, time }));
                }
            }
        }
        Ok(())
    }

    /// Gives up a lease that expired too long ago, and sends a report to all members when one is
    /// due.
    fn renew_lease(&mut self, now: Moment) {
        let Some(metadata) = &self.metadata_group.metadata else { return };
        self.lease_holder.refresh(metadata.lease(self.node.id), self.settings.grace(), now.uptime);

        let (given_at, health) = &self.health;
        let is_stalled = now.uptime > *given_at + self.settings.max_stall();
        let is_member = metadata.members.contains_key(&self.node.id);
        if !self.lease_holder.take_report_due() || is_stalled || !is_member {
            return;
        }
        let (term, since) = self.metadata_group.term_since();
        let controller_known_since =
            self.metadata_group.controller_known_since().filter(|_| self.lease_holder.has_grant());
        let report = Report {
            epoch: self.lease_holder.epoch(),
            sent_at: now.uptime,
            time: self.time.known(now),
            controller_known_for: controller_known_since
                .map(|since| now.uptime.saturating_sub(since)),
            metadata_version: metadata.version,
            term: (term, now.uptime.saturating_sub(since)),
            name: self.settings.name.clone(),
            address: self.settings.address.clone(),
            lease_length: self.settings.failure_timeout,
            replicas: self.settings.replicas,
            hears: self.reports.current(now.uptime).map(|(node, _)| node).collect(),
            health: health.clone(),
        };
        // This node may have been removed while it was down, and all members that it knows may have
        // left. Then only nodes found by gossip can tell it so.
        let unlisted = self.gossip.peers().map(|peer| peer.id);
        let unlisted = unlisted
            .filter(|id| self.lease_holder.lease().is_none() && !metadata.members.contains_key(id));
        let receivers = metadata.members.keys().copied().chain(unlisted);
        self.outgoing.extend(receivers.map(|id| (id, ControlMessage::Report(report.clone()))));
    }

    /// Prefers gossip's address to the metadata's. To record that a node has moved, the metadata
    /// group may need that node's vote.
    fn address_of(&self, node: NodeId) -> Option<Address> {
        let gossiped = self.gossip.peers().find(|peer| peer.id == node).map(|peer| &peer.address);
        let listed = || Some(&self.metadata_group.metadata.as_ref()?.members.get(&node)?.address);
        let reported = || self.reports.latest(node).map(|report| &report.address);
        gossiped.or_else(reported).or_else(listed).cloned()
    }

    fn send(&mut self, address: &Address, to: Option<NodeId>, message: &ControlMessage) {
        let mut frame = self.node.begin_frame(to);
        frame::append(message, &mut frame);
        self.network.send(address, Priority::Urgent, frame.into());
    }
}

/// Incoming messages.
impl<N: Network> Control<N> {
    /// Call [`Self::step`] after a run of these.
    pub fn receive(&mut self, frame: &[u8], now: Moment) -> Result<(), ClusterError> {
        let Some((Envelope { cluster, from, to }, items)) = Envelope::open(frame) else {
            return Ok(());
        };
        if to.is_some_and(|to| to != self.node.id) || self.node.has_left() {
            return Ok(());
        }
        let is_same_cluster = cluster.is_some() && cluster == self.node.cluster();
        let is_chosen = self.node.cluster().is_none() && cluster == self.discovery.chosen;
        for message in frame::items(items) {
            match (message, cluster) {
                (ControlMessage::Hello(via, info), _) => {
                    let reply = ControlMessage::HelloReply(via, self.node.info(&self.settings));
                    self.send(&info.address, Some(info.id), &reply);
                }
                (ControlMessage::HelloReply(via, info), _) => self.on_hello_reply(via, info),
                (ControlMessage::Join(info, namesake), _) if self.node.cluster().is_some() => {
                    self.on_join(info, namesake, is_same_cluster, now)
                }
                (ControlMessage::NameInUse(id), Some(_)) if is_chosen => {
                    self.discovery.namesake = Some(id)
                }
                (ControlMessage::Accepted(shards), Some(cluster)) if is_chosen => {
                    self.on_accepted(cluster, shards)?
                }
                (ControlMessage::Refused(why), Some(_)) if is_chosen => {
                    return Err(ClusterError::Refused(why));
                }
                (message, _) if is_same_cluster => self.handle(from, message, now)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Takes a message from a node of this cluster.
    fn handle(
        &mut self,
        from: NodeId,
        message: ControlMessage,
        now: Moment,
    ) -> Result<(), ClusterError> {
        match message {
            ControlMessage::Gossip(packet) => self.gossip.receive(&packet),
            ControlMessage::Raft(message) => self.metadata_group.receive(from, message, now.uptime),
            ControlMessage::Snapshot { term, position, config, metadata }
                if term >= self.metadata_group.raft.term() =>
            {
                if !self.metadata_group.raft.reaches(position) {
                    self.metadata_group.install(position, config, metadata, Vec::new())?;
                }
                self.outgoing.push((from, ControlMessage::SnapshotInstalled(position.index)));
            }
            ControlMessage::SnapshotInstalled(index) => {
                self.metadata_group.raft.resume_replication(from, index)
            }
            ControlMessage::Report(report) => self.on_report(from, report, now),
            ControlMessage::Grant { incarnation, asked_at, time } => {
                let listed =
                    self.metadata_group.metadata.as_ref().and_then(|it| it.lease(self.node.id));
                if self.lease_holder.on_grant(incarnation, asked_at, listed) {
                    self.time.follow(time, now.uptime.saturating_sub(asked_at), now);
                }
            }
            ControlMessage::NotAMember => self.node.leave()?,
            ControlMessage::Order(token, order) => {
                let no_controller = || Err("the cluster is electing a leader. Try again".into());
                let execute = |controller: &mut Controller| {
                    controller.execute(&order, &self.reports, now.uptime)
                };
                let decision = self.controller.as_mut().map_or_else(no_controller, execute);
                self.outgoing.push((from, ControlMessage::Decision(token, decision)));
            }
            ControlMessage::Decision(token, decision) => self.decisions.push((token, decision)),
            _ => {}
        }
        Ok(())
    }

    fn on_hello_reply(&mut self, via: Address, info: NodeInfo) {
        match (self.node.cluster(), info.store) {
            (None, _) => self.discovery.on_hello_reply(via, info),
            (Some(ours), StoreState::Member(theirs)) if ours != theirs => {
                self.discovery.report_foreign_seed(&via, &info, ours, theirs);
            }
            (Some(_), StoreState::Member(_)) if info.id != self.node.id => {
                self.gossip.announce_to(info.id, &info.address)
            }
            (Some(_), _) => {}
        }
    }

    fn on_join(
        &mut self,
        info: NodeInfo,
        namesake: Option<NodeId>,
        is_forwarded: bool,
        now: Moment,
    ) {
        let Some(controller) = &mut self.controller else {
            let controller =
                self.metadata_group.raft.leader().filter(|it| *it != self.node.id && !is_forwarded);
            return self.outgoing.extend(
                controller.map(|controller| (controller, ControlMessage::Join(info, namesake))),
            );
        };
        let metadata = self.metadata_group.metadata.as_ref();
        let joined = metadata.filter(|it| it.members.contains_key(&info.id));
        let answer = match controller.join(&info, namesake, &self.reports, now.uptime) {
            Ok(Some(namesake)) => ControlMessage::NameInUse(namesake),
            Ok(None) if let Some(it) = joined => ControlMessage::Accepted(it.shards.len() as u8),
            // The new member is not committed yet. The node will ask again.
            Ok(None) => return,
            Err(why) => ControlMessage::Refused(why),
        };
        self.send(&info.address, Some(info.id), &answer);
    }

    fn on_accepted(&mut self, cluster: ClusterId, shards: u8) -> Result<(), ClusterError> {
        self.node.join(cluster, shards)?;
        self.send_hellos();
        Ok(())
    }

    fn on_report(&mut self, from: NodeId, report: Report, now: Moment) {
        let metadata =
            self.metadata_group.metadata.as_ref().filter(|it| it.version > report.metadata_version);
        if metadata.is_some_and(|metadata| !metadata.members.contains_key(&from)) {
            return self.send(&report.address, Some(from), &ControlMessage::NotAMember);
        }
        report.time.into_iter().for_each(|time| self.time.learn(time, now));
        if self.metadata_group.raft.leader_term() == Some(report.term.0)
            && let Some(elected_at) = self.metadata_group.controller_known_since()
        {
            self.time.check(&report, elected_at, now);
        }
        self.detect_own_pause(now.uptime);
        if self.reports.insert(from, report, now.uptime)
            && let Some(controller) = &mut self.controller
            && let Some(token) = controller.on_report(from, &self.reports, now.uptime)
        {
            self.metadata_group.raft.confirm_leadership(token);
        }
    }
}
