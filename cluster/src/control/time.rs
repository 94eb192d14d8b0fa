//! The cluster's time. It is the controller's, and comes with each grant.
//!
//! A step in either direction can cut a delay or an expiry short, since a shard's time never goes
//! back. So a clock is moved only as far as a round trip proves it wrong.

use std::time::Duration;

use keelmq_storage::time::Timestamp;

use super::message::Report;
use crate::ids::Uptime;

/// The broker's clock is set when it is this far off. A delay or an expiry that begins on one node
/// and ends on another may be off by twice as much.
const MAX_SKEW: Duration = Duration::from_millis(20);

/// The node's two clocks at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub uptime: Uptime,
    /// The broker's time, which the cluster keeps in step.
    pub time: Timestamp,
}

/// Where this node's time comes from.
#[derive(Default, Clone, Copy, PartialEq)]
enum TimeSource {
    #[default]
    OwnClock,
    Report,
    Grant,
}

#[derive(Default)]
pub(super) struct ClusterTime {
    source: TimeSource,
    /// The milliseconds that the broker's clock has yet to be moved by.
    correction: i64,
    /// How far the clock may still be behind after that, given the round trip of the last grant.
    pub(super) lag: Duration,
}

impl ClusterTime {
    pub(super) fn at(&self, now: Moment) -> Timestamp {
        Timestamp(now.time.0.saturating_add_signed(self.correction))
    }

    pub(super) fn known(&self, now: Moment) -> Option<Timestamp> {
        (self.source != TimeSource::OwnClock).then(|| self.at(now))
    }

    pub(super) fn take_correction(&mut self, now: Moment) -> Option<Timestamp> {
        let time = self.at(now);
        (std::mem::take(&mut self.correction) != 0).then_some(time)
    }

    /// A node that has just started takes the time from whoever has it. If nobody does, the
    /// controller's own becomes the cluster's. A report may have waited for any length of time, so
    /// the latest time heard counts until the first grant.
    pub(super) fn learn(&mut self, time: Timestamp, now: Moment) {
        match self.source {
            TimeSource::OwnClock => self.set(time, now),
            TimeSource::Report => self.approach(self.at(now).max(time), now),
            TimeSource::Grant => return,
        }
        self.source = TimeSource::Report;
    }

    /// A node that has lost its stored clock has only the date, which may be far from the cluster's
    /// time. It takes a peer's clock for its own, in case it is elected before anyone has a grant.
    pub(super) fn borrow(&mut self, time: Timestamp, now: Moment) {
        if self.source == TimeSource::OwnClock {
            self.approach(time, now);
        }
    }

    /// The grant may have been on its way for any part of the round trip.
    pub(super) fn follow(&mut self, granted: Timestamp, round_trip: Duration, now: Moment) {
        self.learn(granted, now);
        self.source = TimeSource::Grant;
        let latest = granted.after(round_trip);
        self.approach(self.at(now).clamp(granted, latest), now);
        self.lag = latest.since(self.at(now));
    }

    /// Sets a controller's clock back if a report proves that it is ahead, which happens while its
    /// own grants are slow or missing. The round trip runs from its election to a report of that
    /// term, less the time that the sender waited.
    pub(super) fn check(&mut self, report: &Report, elected_at: Uptime, now: Moment) {
        if let Some((time, held)) = report.time.zip(report.controller_known_for) {
            let round_trip = now.uptime.saturating_sub(elected_at + held * 9 / 10);
            self.approach(self.at(now).min(time.after(round_trip)), now);
        }
    }

    fn approach(&mut self, time: Timestamp, now: Moment) {
        if Duration::from_millis(time.0.abs_diff(self.at(now).0)) > MAX_SKEW {
            self.set(time, now);
        }
    }

    fn set(&mut self, time: Timestamp, now: Moment) {
        self.correction = time.0.wrapping_sub(now.time.0).cast_signed();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moment(time: u64) -> Moment {
        Moment { uptime: Uptime::ZERO, time: Timestamp(time) }
    }

    #[test]
    fn a_late_grant_moves_the_clock_only_as_far_as_it_proves_it_wrong() {
        let set = |ours| {
            let mut time = ClusterTime { source: TimeSource::Grant, ..ClusterTime::default() };
            time.follow(Timestamp(10_000), Duration::from_secs(2), moment(ours));
            time.take_correction(moment(ours)).map(|it| it.0)
        };
        assert_eq!([9_980, 11_000, 12_020].map(set), [None; 3]);
        assert_eq!([9_700, 12_120].map(set), [Some(10_000), Some(12_000)]);
    }

    #[test]
    fn a_report_that_waited_gives_way_to_a_fresher_one_until_the_first_grant() {
        let (mut time, now) = (ClusterTime::default(), moment(50_000));
        for reported in [10_000, 11_100, 10_500] {
            time.learn(Timestamp(reported), now);
        }
        assert_eq!(time.known(now), Some(Timestamp(11_100)));

        time.follow(Timestamp(11_100), Duration::ZERO, now);
        time.learn(Timestamp(12_000), now);
        assert_eq!(time.known(now), Some(Timestamp(11_100)));
    }

    #[test]
    fn a_correction_that_waits_for_a_slow_disk_loses_no_time() {
        let mut time = ClusterTime::default();
        time.learn(Timestamp(10_000), moment(50_000));
        assert_eq!(time.take_correction(moment(53_000)), Some(Timestamp(13_000)));
        assert_eq!(time.take_correction(moment(13_000)), None);
    }
}
