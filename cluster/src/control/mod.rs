//! The control plane: who is in the cluster, who holds a lease, and where the shards belong.
//!
//! It runs apart from the data plane, so that a long commit does not cost the node its lease. It
//! has no thread and no socket, and is told the time.

mod chair;
mod council;
mod forming;
mod gossip;
mod inbox;
mod lease;
mod message;
mod reports;
mod status;
mod time;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use keelmq_storage::StoreError;
use keelmq_storage::disk::{Disk, Durability};
use keelmq_storage::ids::Incarnation;
use keelmq_storage::time::Timestamp;

use self::chair::Chair;
use self::council::Council;
pub use self::forming::Seeds;
use self::forming::{Plan, Search};
use self::gossip::Gossip;
use self::lease::Holding;
use self::message::{Card, Message, Past};
pub use self::message::{Health, Order};
pub(crate) use self::message::{Intent, Leading};
use self::reports::Reports;
pub use self::status::{CopyStatus, NodeStatus, ShardStatus, Status};
use self::time::ClusterTime;
use crate::consensus::{Goal, Point, Seats};
use crate::frame::{self, Envelope, Plane};
use crate::record::{self, CLUSTER_KEY, Identity, Membership, NODE_KEY};
use crate::roster::{Member, Placement, Roster, Standing};
use crate::{Address, ClusterError, ClusterId, Network, NodeId, Settings, Uptime, Urgency};

/// Reports go out, and seeds are greeted, once in this many ticks.
const REPORT_TICKS: u64 = 2;
const GREETING_TICKS: u64 = 20;

const NAMESAKE: &str = ". It has a node of this name with another data folder, which is replaced \
                        once its lease has ended and the other nodes' shards have a leader";

pub struct Control<N> {
    id: NodeId,
    settings: Settings,
    disk: Arc<dyn Disk>,
    network: N,
    random: fastrand::Rng,
    /// `None` while the node looks for a cluster.
    membership: Option<Membership>,
    has_data: bool,
    /// `None` until their names have been resolved.
    seeds: Option<Seeds>,
    search: Search,
    /// Why the search goes on.
    waiting: Option<String>,
    /// The clusters that seeds have turned out to be in, other than this node's.
    strangers: BTreeSet<ClusterId>,
    gossip: Gossip,
    council: Council,
    chair: Option<Chair>,
    reports: Reports,
    holding: Holding,
    time: ClusterTime,
    /// With when the data plane gave it.
    health: (Uptime, Health),
    /// The answers to [`Control::order`].
    decisions: Vec<(u64, Result<(), String>)>,
    /// For members, this node included.
    out: Vec<(NodeId, Message)>,
    ticks: u64,
    next_tick: Uptime,
}

/// The node's two clocks at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub uptime: Uptime,
    /// The broker's time, which the cluster keeps in step.
    pub time: Timestamp,
}

/// What the control plane tells the data plane.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    pub(crate) cluster: ClusterId,
    pub(crate) roster: Arc<Roster>,
    pub(crate) addresses: BTreeMap<NodeId, Address>,
    /// The peers whose links come and go. Each lead that they were given would cost an election.
    pub(crate) unsteady: Vec<NodeId>,
    /// This node's origin, and when its lease runs out unless it is renewed.
    pub(crate) lease: Option<(Incarnation, Uptime)>,
}

/// The id of the node that `disk` belongs to. It is made from `seed` if there is none yet.
pub fn identify(disk: &dyn Disk, seed: u64) -> Result<NodeId, StoreError> {
    let new = Identity { id: NodeId(fastrand::Rng::with_seed(seed).u64(1..)), starts: 0 };
    let Identity { id, starts } = record::load(disk, NODE_KEY)?.unwrap_or(new);
    disk.write(&[record::put(NODE_KEY, &Identity { id, starts: starts + 1 })], Durability::Fsync)?;
    Ok(id)
}

impl<N: Network> Control<N> {
    /// [`identify`] must have been called. `has_data` tells whether the store holds any session
    /// or message.
    pub fn open(
        settings: Settings,
        disk: Arc<dyn Disk>,
        network: N,
        has_data: bool,
        seed: u64,
    ) -> Result<Self, ClusterError> {
        let Identity { id, starts } = record::load(&*disk, NODE_KEY)?.ok_or(StoreError::Stopped)?;
        let membership: Option<Membership> = record::load(&*disk, CLUSTER_KEY)?;
        if membership.is_some_and(|it| it.has_left) {
            return Err(ClusterError::HasLeft);
        }
        let mut random = fastrand::Rng::with_seed(seed);
        Ok(Self {
            id,
            gossip: Gossip::new(id, starts, &settings, random.u64(..)),
            council: Council::open(id, disk.clone(), random.u64(..))?,
            reports: Reports::new(settings.failure_timeout),
            holding: Holding::new(starts),
            time: ClusterTime::default(),
            settings,
            disk,
            network,
            random,
            membership,
            has_data,
            seeds: None,
            search: Search::default(),
            waiting: None,
            strangers: BTreeSet::new(),
            chair: None,
            health: Default::default(),
            decisions: Vec::new(),
            out: Vec::new(),
            ticks: 0,
            next_tick: Uptime::ZERO,
        })
    }

    pub fn set_seeds(&mut self, seeds: Seeds) {
        self.seeds = Some(seeds);
    }

    pub fn set_health(&mut self, health: Health, at: Uptime) {
        let is_news = health.intent != self.health.1.intent;
        self.health = (at, health);
        self.holding.is_report_due |= is_news;
    }

    /// Passes an order to the chair. The answer carries `token`, and may never come.
    pub fn order(&mut self, token: u64, order: Order) {
        match self.council.group.leader() {
            Some(chair) => self.out.push((chair, Message::Order(token, order))),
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
        if self.membership.is_some_and(|it| it.has_left) {
            return Ok(now.uptime + self.settings.failure_timeout);
        }
        if self.next_tick <= now.uptime {
            self.tick(now.uptime)?;
        }
        for (peer, packet) in self.gossip.step(now.uptime) {
            self.send(&peer.address, Some(peer.id), &Message::Gossip(packet));
        }
        let mut frames = BTreeMap::new();
        loop {
            self.sit(now)?;
            self.keep_lease(now);
            if self.out.is_empty() && !self.council.group.has_work() {
                break;
            }
            for (to, message) in std::mem::take(&mut self.out) {
                if to == self.id {
                    self.handle(to, message, now)?;
                } else {
                    let frame = frames.entry(to).or_insert_with(|| self.begin_frame(Some(to)));
                    frame::append(&message, frame);
                }
            }
        }
        for (to, frame) in frames {
            if let Some(address) = self.address_of(to) {
                self.network.send(&address, Urgency::Urgent, frame);
            }
        }
        Ok(self.next_tick)
    }

    /// `None` until the node has a roster, and after it has left.
    pub fn view(&self) -> Option<View> {
        let cluster = self.membership.filter(|it| !it.has_left)?.cluster;
        let roster = self.council.roster.clone()?;
        let addresses = roster.members.keys().filter_map(|id| Some((*id, self.address_of(*id)?)));
        let unsteady = self.reports.unsteady().filter(|id| *id != self.id).collect();
        Some(View {
            cluster,
            addresses: addresses.collect(),
            unsteady,
            roster,
            lease: self.holding.lease(),
        })
    }

    /// Whether the node can stop without anyone having to wait for a timeout.
    pub fn has_bowed_out(&self) -> bool {
        let Some(view) = self.view() else { return true };
        let is_chair = self.council.group.lead().is_some();
        let is_replaceable = self.council.group.heir(&self.heirs(&view.roster)).is_some();
        view.roster.lease(self.id).is_none() && !(is_chair && is_replaceable)
    }

    fn tick(&mut self, now: Uptime) -> Result<(), ClusterError> {
        if now > self.next_tick + self.settings.failure_timeout / 3 {
            self.chair.iter_mut().for_each(|chair| chair.forgive(now));
        }
        self.notice_pause(now);
        self.next_tick = now + self.settings.tick();
        self.ticks += 1;
        self.holding.is_report_due |= self.ticks.is_multiple_of(REPORT_TICKS);
        if self.membership.is_none() || self.ticks % GREETING_TICKS == 1 {
            self.greet();
        }
        if self.membership.is_none() {
            return self.search();
        }
        self.council.group.tick();
        let Some(roster) = self.council.roster.clone() else { return Ok(()) };
        self.reports.tidy(&roster, now);
        if let Some(chair) = &mut self.chair {
            chair.take_token().into_iter().for_each(|token| self.council.group.confirm_lead(token));
            chair.review(&self.reports, self.council.group.seats(), &self.settings, now);
            let voters = chair::council_voters(&roster, self.council.group.seats());
            let others = roster.members.iter().filter(|(_, it)| it.standing != Standing::Removed);
            let learners: Vec<NodeId> = others.map(|(id, _)| *id).collect();
            let mut heirs = self.heirs(&roster);
            heirs.retain(|heir| voters.contains(heir));
            self.council.group.steer(&Goal { voters: &voters, learners: &learners, heirs: &heirs });
        }
        self.out.extend(self.council.copy());
        Ok(())
    }

    fn notice_pause(&mut self, now: Uptime) {
        if now > self.next_tick + self.settings.tick() {
            self.reports.forgive(now);
        }
    }

    /// Who may chair the council, this node first.
    fn heirs(&self, roster: &Roster) -> Vec<NodeId> {
        let me = Some(self.id).filter(|_| self.health.1.intent == Intent::Serve);
        me.into_iter()
            .chain(roster.active().filter(|id| *id != self.id && roster.may_lead(*id)))
            .collect()
    }

    /// Finds out who the seeds are, and makes sure that gossip knows all members.
    fn greet(&mut self) {
        let (card, seeds) = (self.card(), self.seeds.clone().unwrap_or_default());
        for address in seeds.iter().flat_map(|(_, addresses)| addresses) {
            self.send(address, None, &Message::Hello(address.clone(), card.clone()));
        }
        let members = self.council.roster.iter().flat_map(|roster| &roster.members);
        for (id, member) in members.filter(|(id, _)| **id != self.id) {
            self.gossip.meet(*id, &member.address);
        }
    }

    fn search(&mut self) -> Result<(), ClusterError> {
        let (card, Some(seeds)) = (self.card(), &self.seeds) else { return Ok(()) };
        let why = match self.search.plan(&card, seeds, self.settings.expect)? {
            Plan::Found => return self.found(),
            Plan::Wait(why) => why,
            Plan::Join(address) => {
                self.send(&address, None, &Message::Join(card, self.search.namesake));
                let obstacle = self.search.namesake.map_or("", |_| NAMESAKE);
                format!("asking to join the cluster of {address}{obstacle}")
            }
        };
        if self.waiting.as_ref() != Some(&why) {
            tracing::info!("{}", self.waiting.insert(why));
        }
        Ok(())
    }

    /// The founder begins as the only voter of every group, and the others join like any later node.
    fn found(&mut self) -> Result<(), ClusterError> {
        let Settings { name, address, expect, replicas, store, .. } = self.settings.clone();
        let seats = Seats { voters: vec![self.id], ..Seats::default() };
        let placement =
            Placement { wanted: vec![self.id], seats: seats.clone(), as_of: Point::default() };
        let roster = Roster {
            version: 1,
            founder: self.id,
            expect,
            replicas,
            is_formed: false,
            members: [(self.id, Member { name, address, standing: Standing::Active, lease: None })]
                .into(),
            shards: vec![placement; store.shards.into()],
        };
        let membership = Membership { cluster: ClusterId(self.random.u64(..)), has_left: false };
        let writes = vec![record::put(CLUSTER_KEY, &membership)];
        self.council.install(Point { term: 1, index: 1 }, seats, roster, writes)?;
        tracing::info!(cluster = %membership.cluster, "founded a cluster");
        self.membership = Some(membership);
        Ok(())
    }

    fn set_membership(&mut self, membership: Membership) -> Result<(), StoreError> {
        self.disk.write(&[record::put(CLUSTER_KEY, &membership)], Durability::Fsync)?;
        self.membership = Some(membership);
        Ok(())
    }

    /// Takes a turn in the council, as its chair if this node leads it.
    fn sit(&mut self, now: Moment) -> Result<(), ClusterError> {
        if self.council.group.takes_proposals()
            && let Some(chair) =
                self.chair.as_mut().filter(|it| it.term == self.council.group.term())
            && let Some(draft) = chair.take_proposal()
        {
            self.council.propose(draft);
        }
        let before = self.council.roster.clone();
        let confirmed = self.council.turn(&mut self.out, now.uptime)?;
        let Some(roster) = self.council.roster.clone() else { return Ok(()) };
        if let Some(before) = before.filter(|before| before.version != roster.version) {
            status::log_changes(&before, &roster);
        }
        // Its first roster listed it. It may have crashed since it stored one that does not.
        if !roster.members.contains_key(&self.id) {
            return self.leave();
        }
        let term = self.council.group.lead();
        if self.chair.as_ref().map(|chair| chair.term) != term {
            term.inspect(|term| tracing::info!(term, "this node now grants the leases"));
            let voters = self.council.group.seats().voters.clone();
            self.chair = term.map(|term| Chair::new(self.id, term, voters, &roster, now.uptime));
        } else if let Some((chair, token)) = self.chair.as_mut().zip(confirmed) {
            let time = self.time.at(now);
            for chair::Renewal { node, origin, asked_at } in chair.confirmed(token) {
                // A later chair must find the lease in the roster, or it would not wait for it.
                if roster.lease(node).is_some_and(|lease| lease.origin == origin) {
                    self.out.push((node, Message::Grant { origin, asked_at, time }));
                }
            }
        }
        Ok(())
    }

    fn leave(&mut self) -> Result<(), ClusterError> {
        if let Some(membership) = self.membership.filter(|it| !it.has_left) {
            tracing::info!("this node has left the cluster. Stop it, and delete its data folder");
            self.set_membership(Membership { has_left: true, ..membership })?;
        }
        Ok(())
    }

    fn card(&self) -> Card {
        let past = match self.membership {
            Some(membership) => Past::Member(membership.cluster),
            None if self.has_data => Past::Alone,
            None => Past::Empty,
        };
        let Settings { name, address, store, .. } = self.settings.clone();
        Card { id: self.id, name, address, shards: store.shards, past }
    }

    /// Gossip knows of a node that has moved before the roster can, which may need it to vote.
    fn address_of(&self, node: NodeId) -> Option<Address> {
        let gossiped = self.gossip.peers().find(|peer| peer.id == node).map(|peer| &peer.address);
        let listed = || Some(&self.council.roster.as_ref()?.members.get(&node)?.address);
        let reported = || self.reports.latest(node).map(|report| &report.address);
        gossiped.or_else(reported).or_else(listed).cloned()
    }

    fn send(&mut self, address: &Address, to: Option<NodeId>, message: &Message) {
        let mut frame = self.begin_frame(to);
        frame::append(message, &mut frame);
        self.network.send(address, Urgency::Urgent, frame);
    }

    fn begin_frame(&self, to: Option<NodeId>) -> Vec<u8> {
        let cluster = self.membership.map(|it| it.cluster);
        Envelope { cluster, from: self.id, to }.begin(Plane::Control)
    }
}
