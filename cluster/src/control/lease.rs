//! This node's lease, and the cluster's time, which comes with it.

use std::time::Duration;

use keelmq_storage::{Origin, Timestamp};

use super::message::{Message, Report};
use super::{Control, Moment};
use crate::roster::Run;
use crate::{Network, Uptime};

/// The broker's clock is set when it is this far from the chair's. A delay or an expiry that begins
/// on one node and ends on another may be off by twice as much.
const MAX_SKEW: Duration = Duration::from_millis(20);

pub(super) struct Holding {
    run: Run,
    /// The last grant, and when it runs out.
    granted: Option<(Origin, Uptime)>,
    /// Whether this node's roster shows that grant.
    is_listed: bool,
    pub(super) is_report_due: bool,
    knows_time: bool,
    /// What the broker's clock has to be set to.
    correction: Option<Timestamp>,
}

impl Holding {
    pub(super) fn new(starts: u32) -> Self {
        let run = Run(starts, 0);
        Self {
            run,
            granted: None,
            is_listed: false,
            is_report_due: true,
            knows_time: false,
            correction: None,
        }
    }

    pub(super) fn lease(&self) -> Option<(Origin, Uptime)> {
        self.granted.filter(|_| self.is_listed)
    }

    pub(super) fn time(&self, now: Moment) -> Timestamp {
        self.correction.unwrap_or(now.time)
    }

    /// A node that has just started takes the time from whoever has it. If nobody does, the
    /// chair's own becomes the cluster's.
    pub(super) fn learn_time(&mut self, time: Timestamp) {
        if !std::mem::replace(&mut self.knows_time, true) {
            self.correction = Some(time);
        }
    }
}

impl<N: Network> Control<N> {
    /// What the broker's clock has to be set to, before the next view is passed on.
    pub fn take_time(&mut self) -> Option<Timestamp> {
        self.holding.correction.take()
    }

    /// For a new chair, whose clock may have run ahead while its grants were slow or missing. To
    /// pass that on would cut every delay and expiry in the cluster short.
    pub(super) fn fall_in_with_other_clocks(&mut self, now: Moment) {
        let theirs = self.reports.furthest_time(self.id, now.uptime);
        let earlier = theirs.filter(|theirs| theirs.after(MAX_SKEW) < self.holding.time(now));
        self.holding.correction = earlier.or(self.holding.correction);
    }

    pub(super) fn on_grant(
        &mut self,
        origin: Origin,
        asked_at: Uptime,
        time: Timestamp,
        now: Moment,
    ) {
        let (holding, roster) = (&mut self.holding, self.council.roster.as_ref());
        // A grant to an earlier run tells of another uptime.
        let lease = roster.and_then(|it| it.lease(self.id)).filter(|it| it.run == holding.run);
        let Some(lease) = lease.filter(|lease| lease.origin == origin) else { return };
        holding.granted = holding.granted.max(Some((origin, asked_at + lease.length)));
        holding.learn_time(time);
        let round_trip = now.uptime.saturating_sub(asked_at);
        holding.correction = correct(holding.time(now), time, round_trip).or(holding.correction);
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
        let report = Report {
            run: holding.run,
            sent_at: now.uptime,
            time: holding.knows_time.then(|| holding.time(now)),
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

/// The least change that makes `ours` agree with a grant, which may have been on its way for any
/// part of the round trip.
fn correct(ours: Timestamp, granted: Timestamp, round_trip: Duration) -> Option<Timestamp> {
    let nearest = ours.clamp(granted, granted.after(round_trip));
    (Duration::from_millis(nearest.0.abs_diff(ours.0)) > MAX_SKEW).then_some(nearest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_grant_moves_the_clock_only_as_far_as_it_proves_it_wrong() {
        let round_trip = Duration::from_secs(2);
        let set = |ours| correct(Timestamp(ours), Timestamp(10_000), round_trip).map(|it| it.0);
        assert_eq!([9_980, 11_000, 12_020].map(set), [None; 3]);
        assert_eq!([9_700, 12_120].map(set), [Some(10_000), Some(12_000)]);
    }
}
