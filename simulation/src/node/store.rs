//! A node's lanes, and the clock that it keeps.

use std::task::Waker;
use std::time::Duration;

use keelmq_cluster::Replicated;
use keelmq_session::time::Uptime;
use keelmq_storage::StoreError;
use keelmq_storage::lane::{Lane, Solo, wind_down};
use keelmq_storage::time::{ClockReading, Timestamp};

pub(super) enum Lanes {
    Lone(Vec<Lane<Solo>>),
    Clustered(Vec<Lane<Replicated>>),
    Stopped,
}

/// As the real clock: it follows the uptime, and only a cluster sets it.
pub(super) struct Clock {
    /// The broker's time at the start of the process.
    pub(super) offset: i64,
    start_date: Timestamp,
}

impl Lanes {
    pub(super) fn set_waker(&mut self, index: usize, waker: &Waker) {
        match self {
            Self::Lone(lanes) => lanes[index].set_waker(waker),
            Self::Clustered(lanes) => lanes[index].set_waker(waker),
            Self::Stopped => {}
        }
    }

    /// Returns how long to wait.
    pub(super) fn step(
        &mut self,
        index: usize,
        time: ClockReading,
        uptime: Uptime,
    ) -> Result<Option<Duration>, StoreError> {
        match self {
            Self::Lone(lanes) => lanes[index].step(time, uptime).map(Some),
            Self::Clustered(lanes) => lanes[index].step(time, uptime).map(Some),
            Self::Stopped => Ok(None),
        }
    }

    pub(super) fn stop(&mut self, time: ClockReading, uptime: Uptime) -> Result<(), StoreError> {
        match std::mem::replace(self, Self::Stopped) {
            Self::Lone(mut lanes) => wind_down(&mut lanes, time, uptime),
            Self::Clustered(mut lanes) => wind_down(&mut lanes, time, uptime),
            Self::Stopped => Ok(()),
        }
    }
}

impl Clock {
    pub(super) fn starting_at(start: ClockReading) -> Self {
        Self { offset: start.now.0 as i64, start_date: start.wall }
    }

    pub(super) fn read(&self, uptime: Uptime, date: Timestamp) -> ClockReading {
        let now = Timestamp(self.offset.saturating_add_unsigned(uptime.as_millis() as u64) as u64);
        ClockReading { now, wall: date.max(self.start_date.after(uptime)) }
    }

    pub(super) fn set(&mut self, time: Timestamp, uptime: Uptime) {
        self.offset = time.0 as i64 - uptime.as_millis() as i64;
    }
}
