//! The broker's time, which does not jump with the wall clock. Only a cluster sets it.
//!
//! While the broker runs, it follows the monotonic clock. The wall clock serves only to measure
//! how long the broker was down.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

/// Milliseconds on the broker's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub fn after(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis() as u64))
    }

    pub fn before(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    pub fn after_secs(self, secs: u32) -> Self {
        self.after(Duration::from_secs(secs.into()))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

/// The broker's time and the wall clock at one moment. The journal stores one with its writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockReading {
    pub now: Timestamp,
    pub wall: Timestamp,
}

impl ClockReading {
    /// The first reading after a restart. A date before the stored one counts as no downtime.
    pub(crate) fn resume(self, wall: Timestamp) -> Self {
        Self { now: self.now.after(wall.since(self.wall)), wall: wall.max(self.wall) }
    }

    /// Whether the wall clock was set between `earlier` and this reading.
    pub(crate) fn has_stepped_since(self, earlier: Self) -> bool {
        let expected = earlier.wall.after(self.now.since(earlier.now));
        expected.0.abs_diff(self.wall.0) > 2_000
    }
}

/// Clones show the same time.
#[derive(Clone, Debug)]
pub struct Clock(Arc<ClockState>);

#[derive(Debug)]
struct ClockState {
    started: Instant,
    /// The broker's time and the wall time at `started`.
    start: AtomicU64,
    start_wall: Timestamp,
    lag_millis: AtomicU64,
    /// The highest answer of [`Clock::latest`].
    latest: AtomicU64,
}

impl Clock {
    pub fn starting_at(started: Instant, start: ClockReading) -> Self {
        let (start, start_wall) = (start.now.0.into(), start.wall);
        let (lag_millis, latest) = Default::default();
        Self(Arc::new(ClockState { started, start, start_wall, lag_millis, latest }))
    }

    pub fn now(&self) -> Timestamp {
        self.at(self.uptime())
    }

    /// The broker's time at this [`Self::uptime`].
    #[inline]
    pub fn at(&self, uptime: Duration) -> Timestamp {
        Timestamp(self.0.start.load(Ordering::Relaxed)).after(uptime)
    }

    /// The latest that the cluster's time can be, from which a delay counts. It never goes back, so
    /// that equal delays keep their order.
    pub fn latest(&self) -> Timestamp {
        let latest = self.now().0.saturating_add(self.0.lag_millis.load(Ordering::Relaxed));
        Timestamp(latest.max(self.0.latest.fetch_max(latest, Ordering::Relaxed)))
    }

    /// The monotonic time since the store started, which nothing sets.
    #[inline]
    pub fn uptime(&self) -> Duration {
        self.0.started.elapsed()
    }

    /// Puts the clock in step with a cluster's.
    pub fn set(&self, now: Timestamp) {
        let start = now.0.saturating_sub(self.uptime().as_millis() as u64);
        self.0.start.store(start, Ordering::Relaxed);
    }

    pub fn set_lag(&self, lag: Duration) {
        self.0.lag_millis.store(lag.as_millis() as u64, Ordering::Relaxed);
    }

    /// The wall time never falls behind the start, or setting the date right again would later
    /// pass for downtime.
    pub fn read(&self) -> ClockReading {
        ClockReading { now: self.now(), wall: wall().max(self.0.start_wall.after(self.uptime())) }
    }
}

/// The date, in milliseconds.
pub fn wall() -> Timestamp {
    Timestamp(0).after(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_time_includes_the_lag_and_stays_when_that_shrinks() {
        let clock = Clock::starting_at(Instant::now(), ClockReading::default());
        clock.set_lag(Duration::from_secs(3600));
        let first = clock.latest();
        clock.set_lag(Duration::ZERO);
        assert!(first >= Timestamp(3_600_000));
        assert_eq!(clock.latest(), first);
    }
}
