//! The council's leader. It grants leases, and proposes each next roster.
//!
//! A lease runs from when its holder asked for it. It is granted only after a majority has
//! confirmed the chair since the request came. No chair strikes a lease before its full length has
//! passed since the last request that it took, and since a majority last vouched for an earlier
//! chair. Clocks need not agree, and may run up to a tenth apart.

use std::collections::{BTreeMap, VecDeque};

use keelmq_storage::ids::{Incarnation, ShardSet};

use super::Reports;
use super::forming::name_taken;
use super::message::{Card, Intent, Order, Report};
use crate::consensus::Seats;
use crate::roster::{Lease, Member, Roster, Standing};
use crate::{NodeId, Settings, Uptime, placement};

const COUNCIL_VOTERS: usize = 3;

pub(super) struct Chair {
    id: NodeId,
    pub(super) term: u64,
    /// The voters when it was elected.
    electors: Vec<NodeId>,
    since: Uptime,
    /// The roster with all that this chair has decided, whether that is committed or not.
    pub(super) draft: Roster,
    /// The version that was last proposed.
    proposed: u64,
    /// When each member last asked for a lease that it could be given.
    renewed: BTreeMap<NodeId, Uptime>,
    /// Grants that wait for a majority to answer their token.
    unconfirmed: VecDeque<(u64, Renewal)>,
    last_token: u64,
    /// The last that was sent round.
    sent_token: u64,
}

pub(super) struct Renewal {
    pub(super) node: NodeId,
    pub(super) origin: Incarnation,
    pub(super) asked_at: Uptime,
}

impl Chair {
    pub(super) fn new(
        id: NodeId,
        term: u64,
        electors: Vec<NodeId>,
        roster: &Roster,
        now: Uptime,
    ) -> Self {
        let (draft, proposed) = (roster.clone(), roster.version);
        let (renewed, unconfirmed) = Default::default();
        Self {
            id,
            term,
            electors,
            since: now,
            draft,
            proposed,
            renewed,
            unconfirmed,
            last_token: 0,
            sent_token: 0,
        }
    }

    /// After a pause of its own, the chair cannot tell who else was silent.
    pub(super) fn forgive(&mut self, now: Uptime) {
        self.since = now;
    }

    /// Takes a member's report. Returns a token to confirm if it has earned a lease, unless that
    /// is a renewal in good time, which travels with the next heartbeat.
    pub(super) fn consider(&mut self, node: NodeId, reports: &Reports, now: Uptime) -> Option<u64> {
        let report = reports.latest(node)?;
        let is_outcast = self.is_outcast(node, reports, now);
        self.amend(|roster| take_seats(roster, report));
        let member = self.draft.members.get(&node).filter(|it| it.standing != Standing::Removed)?;
        let held = member.lease.map(|lease| lease.origin);
        if is_outcast || member.lease.is_some_and(|lease| lease.run > report.run) {
            return None;
        }
        self.amend(|roster| admit(roster, node, report));
        let origin = self.draft.lease(node)?.origin;
        let before = self.renewed.insert(node, now);
        let is_routine =
            held == Some(origin) && before.is_some_and(|at| now < at + report.lease_length / 3);
        self.last_token += 1;
        self.unconfirmed
            .push_back((self.last_token, Renewal { node, origin, asked_at: report.sent_at }));
        if is_routine { None } else { self.take_token() }
    }

    /// A token that covers all the requests so far, unless that has been taken.
    pub(super) fn take_token(&mut self) -> Option<u64> {
        let sent = std::mem::replace(&mut self.sent_token, self.last_token);
        Some(self.last_token).filter(|last| *last > sent)
    }

    pub(super) fn confirmed(&mut self, token: u64) -> impl Iterator<Item = Renewal> {
        std::iter::from_fn(move || self.unconfirmed.pop_front_if(|it| it.0 <= token)).map(|it| it.1)
    }

    /// Nodes with a lease rely on reaching each other. Where two cannot, a newcomer stays out, and
    /// otherwise the one with more broken links has to go.
    fn is_outcast(&self, node: NodeId, reports: &Reports, now: Uptime) -> bool {
        let peers =
            || self.draft.leases().map(|(id, _)| id).filter(|id| reports.is_fresh(*id, now));
        let cut_off =
            |from| peers().filter(move |to| from != *to && !reports.are_linked(from, *to));
        let blame = |node| (cut_off(node).count(), node != self.id, node);
        let is_newcomer = self.draft.lease(node).is_none();
        cut_off(node).any(|other| is_newcomer || blame(other) < blame(node))
    }

    /// Strikes the leases that have run out, and moves the shards to where they belong.
    pub(super) fn review(
        &mut self,
        reports: &Reports,
        council: &Seats,
        settings: &Settings,
        now: Uptime,
    ) {
        let inherited = self.last_earlier_grant(reports, settings, now);
        let silences = Vec::from_iter(self.draft.members.keys().map(|id| {
            let renewed = self.renewed.get(id).map(|at| self.since.max(*at));
            let since = |otherwise| now.saturating_sub(renewed.unwrap_or(otherwise));
            (*id, since(self.since), since(inherited))
        }));
        self.amend(|roster| {
            for (id, silence, unrenewed) in silences {
                let others =
                    roster.leases().filter(|it| roster.standing(it.0) == Some(Standing::Active));
                let is_replaceable =
                    others.count() >= roster.replicas.into() && roster.dependent_on(id) == 0;
                let is_needed = roster.held_by(id) > 0 || council.voters.contains(&id);
                let shards = roster.shards.len();
                let Some(member) = roster.members.get_mut(&id) else { continue };
                member.lease.take_if(|lease| unrenewed > lease.length + lease.length / 10);
                let is_drained = reports.latest(id).is_some_and(|it| it.health.is_drained);
                // A shard may have given it a vote that the roster has yet to hear of.
                let unseated =
                    || led_with(reports, now, |seats| !seats.contains(id)).iter().count();
                let is_spare = || member.standing == Standing::Removed || unseated() == shards;
                match member.standing {
                    Standing::Active if silence > settings.replace_after && is_replaceable => {
                        member.standing = Standing::Absent;
                    }
                    Standing::Draining | Standing::Removed
                        if !is_needed && (is_drained || member.lease.is_none() && is_spare()) =>
                    {
                        roster.members.remove(&id);
                    }
                    _ => {}
                }
            }
            adopt_replicas(roster, reports);
            place(roster, council);
        });
        self.renewed.retain(|id, _| self.draft.members.contains_key(id));
    }

    /// A time by which all that earlier chairs have granted was asked for. The election overlaps
    /// the wait for a dead chair's lease, but the living get time to ask the new one.
    fn last_earlier_grant(&self, reports: &Reports, settings: &Settings, now: Uptime) -> Uptime {
        let electors = self.electors.iter().filter_map(|id| reports.term_since(*id, self.term));
        let mut times = Vec::from_iter(electors);
        times.sort_unstable();
        let has_listened = now >= self.since + settings.failure_timeout / 3;
        let by_majority = times.get(self.electors.len() / 2).filter(|_| has_listened);
        by_majority.map_or(self.since, |at| self.since.min(*at))
    }

    /// Lists a new node. Returns its namesake instead, for as long as that is in the way.
    pub(super) fn join(
        &mut self,
        card: &Card,
        displaces: Option<NodeId>,
        reports: &Reports,
        now: Uptime,
    ) -> Result<Option<NodeId>, String> {
        let roster = &self.draft;
        if roster.members.contains_key(&card.id) {
            return Ok(None);
        }
        if usize::from(card.shards) != roster.shards.len() {
            let (ours, theirs) = (roster.shards.len(), card.shards);
            return Err(format!("the cluster has {ours} shards, and `storage.shards` is {theirs}"));
        }
        let namesake =
            roster.named(&card.name).filter(|it| roster.standing(*it) != Some(Standing::Removed));
        if let Some(namesake) = namesake {
            let Member { address, lease, .. } = &roster.members[&namesake];
            if *address != card.address {
                return Err(name_taken(&card.name, address));
            }
            if lease.is_some() || displaces != Some(namesake) {
                return Ok(Some(namesake));
            }
            // It has the address of its namesake, so that one has lost its disk.
            check_dispensable(roster, namesake)?;
            if check_no_unknown_vote(roster, namesake, reports, now).is_err() {
                return Ok(Some(namesake));
            }
            self.set_standing(namesake, Standing::Removed);
        }
        let (name, address) = (card.name.clone(), card.address.clone());
        let member = Member { name, address, standing: Standing::Active, lease: None };
        self.amend(|roster| drop(roster.members.insert(card.id, member)));
        // Or it would count as silent since this chair's election, and as absent.
        self.renewed.insert(card.id, now);
        Ok(None)
    }

    pub(super) fn obey(
        &mut self,
        order: &Order,
        reports: &Reports,
        now: Uptime,
    ) -> Result<(), String> {
        let (roster, Order::Drain(name) | Order::Remove(name)) = (&self.draft, order);
        let node = roster.named(name).ok_or_else(|| format!("the cluster has no node {name:?}"))?;
        let (is_up, replicas) = (roster.lease(node).is_some(), usize::from(roster.replicas));
        let left = roster.active().filter(|it| *it != node && roster.lease(*it).is_some()).count();
        let standing = match order {
            Order::Drain(_) if roster.standing(node) == Some(Standing::Draining) => return Ok(()),
            Order::Drain(_) if !is_up => {
                return Err(format!("{name:?} is down. Start it, or use `keelmq cluster remove`"));
            }
            Order::Drain(_) if left < replicas => {
                return Err(format!(
                    "without {name:?} there would be {left} nodes up for {replicas} copies of each \
                     shard. Add a node, or lower `cluster.replicas` on all of them"
                ));
            }
            Order::Drain(_) => Standing::Draining,
            Order::Remove(_) if is_up => {
                return Err(format!("{name:?} is up. Use `keelmq cluster drain`"));
            }
            Order::Remove(_) => {
                check_dispensable(roster, node)?;
                check_no_unknown_vote(roster, node, reports, now)?;
                Standing::Removed
            }
        };
        self.set_standing(node, standing);
        Ok(())
    }

    fn set_standing(&mut self, node: NodeId, standing: Standing) {
        self.amend(|roster| _ = roster.members.entry(node).and_modify(|it| it.standing = standing));
    }

    /// The draft, if it has changed since it was last taken.
    pub(super) fn take_proposal(&mut self) -> Option<&Roster> {
        let is_new = std::mem::replace(&mut self.proposed, self.draft.version) < self.draft.version;
        is_new.then_some(&self.draft)
    }

    fn amend(&mut self, change: impl FnOnce(&mut Roster)) {
        let mut next = self.draft.clone();
        change(&mut next);
        if next != self.draft {
            next.version += 1;
            self.draft = next;
        }
    }
}

/// The members that should vote in the council: those that do, for as long as they can.
pub(super) fn council_voters(roster: &Roster, council: &Seats) -> Vec<NodeId> {
    let mut voters: Vec<NodeId> = roster.active().collect();
    voters.sort_by_key(|node| (!council.voters.contains(node), roster.lease(*node).is_none()));
    voters.truncate(COUNCIL_VOTERS);
    voters
}

/// Gives a node the lease that it asks for. A new run replaces the last, which it has given up.
fn admit(roster: &mut Roster, node: NodeId, report: &Report) {
    let origin = Incarnation(roster.version + 1);
    let Some(member) = roster.members.get_mut(&node) else { return };
    (member.name, member.address) = (report.name.clone(), report.address.clone());
    if member.standing == Standing::Absent {
        member.standing = Standing::Active;
    }
    let held = member.lease.filter(|lease| lease.run == report.run);
    let new = Lease { origin, run: report.run, length: report.lease_length, is_ending: false };
    member.lease = match report.health.intent {
        Intent::Serve => held.or(Some(new)),
        Intent::Stop => held.map(|lease| Lease { is_ending: true, ..lease }),
        Intent::Stopped => None,
    };
}

fn take_seats(roster: &mut Roster, report: &Report) {
    for leading in &report.health.leads {
        if let Some(placement) = roster.shards.get_mut(leading.shard.index())
            && let Some(seats) =
                leading.seats.as_ref().filter(|it| it.since > placement.seats.since)
        {
            (placement.seats, placement.as_of) = (seats.clone(), leading.applied);
        }
    }
}

/// The shards whose leaders have just told of seats that pass `test`.
fn led_with(reports: &Reports, now: Uptime, test: impl Fn(&Seats) -> bool) -> ShardSet {
    let fresh = reports.current(now).filter(|(id, _)| reports.is_fresh(*id, now));
    let leads = fresh.flat_map(|(_, report)| &report.health.leads);
    leads.filter(|it| it.seats.as_ref().is_some_and(&test)).map(|it| it.shard).collect()
}

fn check_dispensable(roster: &Roster, node: NodeId) -> Result<(), String> {
    match (roster.dependent_on(node), &roster.members[&node].name) {
        (0, _) => Ok(()),
        (shards, name) => Err(format!(
            "{shards} shards have no majority without the data folder of {name:?}, and are \
             unavailable until it is back. If it is gone for good, see `keelmq cluster recover`"
        )),
    }
}

/// A shard that gave `node` a vote just before it died may have lost its leader before the roster
/// heard of that.
fn check_no_unknown_vote(
    roster: &Roster,
    node: NodeId,
    reports: &Reports,
    now: Uptime,
) -> Result<(), String> {
    let led = led_with(reports, now, |_| true);
    let is_led = |index| led.iter().any(|shard| shard.index() == index);
    let shards = roster.shards.iter().enumerate();
    let doubtful = shards.filter(|(index, it)| !it.seats.voters.contains(&node) && !is_led(*index));
    match (doubtful.count(), &roster.members[&node].name) {
        (0, _) => Ok(()),
        (shards, name) => Err(format!(
            "{shards} shards have no leader, and may need the data folder of {name:?}. Try again \
             when they have one. If they never will, see `keelmq cluster recover`"
        )),
    }
}

/// `cluster.replicas` changes once all active members are up and agree on it.
fn adopt_replicas(roster: &mut Roster, reports: &Reports) {
    let wish = |node| roster.lease(node).and(reports.latest(node)).map(|report| report.replicas);
    let wishes: Vec<Option<u8>> = roster.active().map(wish).collect();
    if let Some(&Some(first)) = wishes.first().filter(|first| wishes.iter().all(|it| it == *first))
    {
        roster.replicas = first;
    }
}

fn place(roster: &mut Roster, council: &Seats) {
    let eligible: Vec<NodeId> = roster.active().collect();
    let up: Vec<NodeId> = roster.leases().map(|(id, _)| id).collect();
    if !roster.is_formed && up.len() < roster.expect.into() {
        return;
    }
    let mut wanted: Vec<Vec<NodeId>> = roster.shards.iter().map(|it| it.wanted.clone()).collect();
    placement::spread(&mut wanted, roster.replicas.into(), &eligible, &up);
    roster.shards.iter_mut().zip(wanted).for_each(|(shard, wanted)| shard.wanted = wanted);
    roster.is_formed |= roster.shards.iter().all(|shard| shard.is_settled())
        && council.voters.len() >= eligible.len().min(COUNCIL_VOTERS);
}
