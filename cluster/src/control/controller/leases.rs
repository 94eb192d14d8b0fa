//! Grants and renews leases, and tells when one has certainly expired.
//!
//! A lease runs from when its holder asked for it. It is granted only after a majority has
//! confirmed the controller's leadership since the request came. A controller removes a lease only
//! when its full length has passed, both since the last request that it accepted and since a
//! majority last followed an earlier controller. Clocks need not agree, and their rates may differ
//! by up to a tenth.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use keelmq_storage::ids::Incarnation;

use super::draft::Draft;
use super::shards::record_configs;
use crate::control::message::Report;
use crate::control::reports::Reports;
use crate::ids::{NodeId, Uptime};
use crate::metadata::{ClusterMetadata, Lease, Standing};
use crate::settings::Settings;
use crate::view::Intent;

pub(super) struct LeaseGrants {
    /// The controller's node.
    id: NodeId,
    term: u64,
    /// The voters when the controller was elected.
    electors: Vec<NodeId>,
    /// Since when the controller has been listening without a pause.
    since: Uptime,
    /// When each member last asked for a lease that it could be given.
    renewed: BTreeMap<NodeId, Uptime>,
    /// Grants that wait for a majority to confirm their token.
    unconfirmed: VecDeque<(u64, Renewal)>,
    last_token: u64,
    /// The last token that was sent to the voters.
    sent_token: u64,
}

pub(in crate::control) struct Renewal {
    pub(in crate::control) node: NodeId,
    pub(in crate::control) incarnation: Incarnation,
    pub(in crate::control) asked_at: Uptime,
}

/// How long a member has gone without renewing its lease.
pub(super) struct Inactivity {
    pub(super) node: NodeId,
    /// As far as this controller has seen.
    pub(super) observed: Duration,
    /// With any controller.
    pub(super) unrenewed: Duration,
}

impl LeaseGrants {
    pub(super) fn new(id: NodeId, term: u64, electors: Vec<NodeId>, now: Uptime) -> Self {
        let (renewed, unconfirmed) = Default::default();
        Self { id, term, electors, since: now, renewed, unconfirmed, last_token: 0, sent_token: 0 }
    }

    pub(super) fn term(&self) -> u64 {
        self.term
    }

    pub(super) fn on_own_pause(&mut self, now: Uptime) {
        self.since = now;
    }

    /// Counts joining as a renewal. Otherwise a new member would count as silent since the
    /// election, and soon as absent.
    pub(super) fn on_joined(&mut self, node: NodeId, now: Uptime) {
        self.renewed.insert(node, now);
    }

    pub(super) fn retain_members(&mut self, metadata: &ClusterMetadata) {
        self.renewed.retain(|id, _| metadata.members.contains_key(id));
    }

    /// Treats the latest report of `node` as a request for a lease. Returns a token for a majority
    /// to confirm now, unless the request is refused or is a timely renewal, whose token goes with
    /// the next heartbeat.
    pub(super) fn on_report(
        &mut self,
        draft: &mut Draft,
        node: NodeId,
        reports: &Reports,
        now: Uptime,
    ) -> Option<u64> {
        let report = reports.latest(node)?;
        let is_excluded = self.is_excluded(draft.metadata(), node, reports, now);
        draft.amend(|metadata| record_configs(metadata, report));
        let member =
            draft.metadata().members.get(&node).filter(|it| it.standing != Standing::Removed)?;
        let held = member.lease.map(|lease| lease.incarnation);
        if is_excluded || member.lease.is_some_and(|lease| lease.epoch > report.epoch) {
            return None;
        }
        draft.amend(|metadata| grant(metadata, node, report));
        let incarnation = draft.metadata().lease(node)?.incarnation;
        let before = self.renewed.insert(node, now);
        let is_routine = held == Some(incarnation)
            && before.is_some_and(|at| now < at + report.lease_length / 3);
        self.last_token += 1;
        self.unconfirmed
            .push_back((self.last_token, Renewal { node, incarnation, asked_at: report.sent_at }));
        if is_routine { None } else { self.take_token() }
    }

    /// A token that covers all requests so far, unless it has been sent already.
    pub(super) fn take_token(&mut self) -> Option<u64> {
        let sent = std::mem::replace(&mut self.sent_token, self.last_token);
        Some(self.last_token).filter(|last| *last > sent)
    }

    pub(super) fn confirmed(&mut self, token: u64) -> impl Iterator<Item = Renewal> {
        std::iter::from_fn(move || self.unconfirmed.pop_front_if(|it| it.0 <= token)).map(|it| it.1)
    }

    /// Whether `node` must not get a lease, because nodes with a lease rely on reaching each other.
    /// If two cannot, the one without a lease is excluded, or else the one with more broken links.
    fn is_excluded(
        &self,
        metadata: &ClusterMetadata,
        node: NodeId,
        reports: &Reports,
        now: Uptime,
    ) -> bool {
        let peers = || metadata.leases().map(|(id, _)| id).filter(|id| reports.is_fresh(*id, now));
        let unreachable =
            |from| peers().filter(move |to| from != *to && !reports.are_linked(from, *to));
        let rank = |node| (unreachable(node).count(), node != self.id, node);
        let is_newcomer = metadata.lease(node).is_none();
        unreachable(node).any(|other| is_newcomer || rank(other) < rank(node))
    }

    pub(super) fn inactivity(
        &self,
        metadata: &ClusterMetadata,
        reports: &Reports,
        settings: &Settings,
        now: Uptime,
    ) -> Vec<Inactivity> {
        let inherited = self.last_earlier_grant(reports, settings, now);
        Vec::from_iter(metadata.members.keys().map(|id| {
            let renewed = self.renewed.get(id).map(|at| self.since.max(*at));
            let since = |otherwise| now.saturating_sub(renewed.unwrap_or(otherwise));
            Inactivity { node: *id, observed: since(self.since), unrenewed: since(inherited) }
        }))
    }

    /// A time after which no earlier controller accepted a request. Counting from then lets the
    /// election overlap the wait for a dead controller's lease. Until the live nodes have had time
    /// to ask this controller, it is the time of its election.
    fn last_earlier_grant(&self, reports: &Reports, settings: &Settings, now: Uptime) -> Uptime {
        let electors = self.electors.iter().filter_map(|id| reports.term_since(*id, self.term));
        let mut times = Vec::from_iter(electors);
        times.sort_unstable();
        let has_listened = now >= self.since + settings.failure_timeout / 3;
        let by_majority = times.get(self.electors.len() / 2).filter(|_| has_listened);
        by_majority.map_or(self.since, |at| self.since.min(*at))
    }
}

/// Gives a node the lease that it asks for. A new epoch replaces the lease of the last, which the
/// node has given up.
fn grant(metadata: &mut ClusterMetadata, node: NodeId, report: &Report) {
    let incarnation = Incarnation(metadata.version + 1);
    metadata.set_zone(node, report.zone.clone());
    let Some(member) = metadata.members.get_mut(&node) else { return };
    (member.name, member.address) = (report.name.clone(), report.address.clone());
    if member.standing == Standing::Absent && report.health.intent != Intent::Sick {
        member.standing = Standing::Active;
    }
    let held = member.lease.filter(|lease| lease.epoch == report.epoch);
    let new =
        Lease { incarnation, epoch: report.epoch, length: report.lease_length, is_ending: false };
    member.lease = match report.health.intent {
        Intent::Serve => held.or(Some(new)),
        Intent::Stop => held.map(|lease| Lease { is_ending: true, ..lease }),
        Intent::Stopped | Intent::Sick => None,
    };
}
