//! The broker's time, which only moves forward, whatever happens to the wall clock.
//!
//! While the broker runs, it follows the monotonic clock. The wall clock serves only to measure
//! how long the broker was down.

use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

/// Milliseconds on the broker's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub fn after(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis() as u64))
    }

    pub fn after_secs(self, secs: u32) -> Self {
        self.after(Duration::from_secs(secs.into()))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

/// The broker's time and the wall clock at one moment. Every commit stores one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub now: Timestamp,
    pub wall: Timestamp,
}

impl Reading {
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

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    started: Instant,
    start: Reading,
}

impl Clock {
    pub(crate) fn starting_at(started: Instant, start: Reading) -> Self {
        Self { started, start }
    }

    pub fn now(&self) -> Timestamp {
        self.start.now.after(self.started.elapsed())
    }

    /// The wall time never falls behind the start, or setting the date right again would later
    /// pass for downtime.
    pub(crate) fn read(&self) -> Reading {
        let elapsed = self.started.elapsed();
        Reading {
            now: self.start.now.after(elapsed),
            wall: wall().max(self.start.wall.after(elapsed)),
        }
    }
}

pub(crate) fn wall() -> Timestamp {
    Timestamp(0).after(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}
