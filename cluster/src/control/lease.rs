//! This node's lease.

use keelmq_storage::ids::Incarnation;
use keelmq_storage::time::Timestamp;

use super::message::{Message, Report};
use super::{Control, Moment};
use crate::roster::Run;
use crate::{Network, Uptime};

pub(super) struct Holding {
    run: Run,
    /// The last grant, and when it runs out.
    granted: Option<(Incarnation, Uptime)>,
    /// Whether this node's roster shows that grant.
    is_listed: bool,
    pub(super) is_report_due: bool,
}

impl Holding {
    pub(super) fn new(starts: u32) -> Self {
        let run = Run(starts, 0);
        Self { run, granted: None, is_listed: false, is_report_due: true }
    }

    pub(super) fn lease(&self) -> Option<(Incarnation, Uptime)> {
        self.granted.filter(|_| self.is_listed)
    }
}

impl<N: Network> Control<N> {
    pub(super) fn on_grant(
        &mut self,
        origin: Incarnation,
        asked_at: Uptime,
        time: Timestamp,
        now: Moment,
    ) {
        let (holding, roster) = (&mut self.holding, self.council.roster.as_ref());
        // A grant to an earlier run tells of another uptime.
        let lease = roster.and_then(|it| it.lease(self.id)).filter(|it| it.run == holding.run);
        let Some(lease) = lease.filter(|lease| lease.origin == origin) else { return };
        holding.granted = holding.granted.max(Some((origin, asked_at + lease.length)));
        self.time.follow(time, now.uptime.saturating_sub(asked_at), now);
    }

    /// Gives up a lease that is past saving, and reports to all members when that is due.
    pub(super) fn keep_lease(&mut self, now: Moment) {
        let (holding, Some(roster)) = (&mut self.holding, &self.council.roster) else { return };
        if holding.granted.take_if(|(_, end)| now.uptime > *end + self.settings.grace()).is_some() {
            holding.run.1 += 1;
        }
        let listed = roster.lease(self.id).map(|lease| lease.origin);
        holding.is_listed = holding.granted.is_some_and(|(origin, _)| listed == Some(origin));

        let (given_at, health) = &self.health;
        let is_stalled = now.uptime > *given_at + self.settings.max_stall();
        let is_member = roster.members.contains_key(&self.id);
        if !std::mem::take(&mut holding.is_report_due) || is_stalled || !is_member {
            return;
        }
        let (term, since) = self.council.term_since();
        let chaired_since = holding.granted.and(self.council.chaired_since());
        let report = Report {
            run: holding.run,
            sent_at: now.uptime,
            time: self.time.known(now),
            chaired_for: chaired_since.map(|since| now.uptime.saturating_sub(since)),
            roster_version: roster.version,
            term: (term, now.uptime.saturating_sub(since)),
            name: self.settings.name.clone(),
            address: self.settings.address.clone(),
            lease_length: self.settings.failure_timeout,
            replicas: self.settings.replicas,
            hears: self.reports.current(now.uptime).map(|(node, _)| node).collect(),
            health: health.clone(),
        };
        // All whom it knew may have left while it was down, and only the others can tell it so.
        let unlisted = self.gossip.peers().map(|peer| peer.id);
        let unlisted = unlisted.filter(|id| !holding.is_listed && !roster.members.contains_key(id));
        let receivers = roster.members.keys().copied().chain(unlisted);
        self.out.extend(receivers.map(|id| (id, Message::Report(report.clone()))));
    }
}
