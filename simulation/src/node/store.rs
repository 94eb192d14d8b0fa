//! What a node's commit thread runs, and the clock that it keeps.

use std::time::Duration;

use keelmq_cluster::ClusterError;
use keelmq_session::host::StoreHost;
use keelmq_session::time::Uptime;
use keelmq_storage::request::Request;
use keelmq_storage::store::{Engine, Machine};
use keelmq_storage::time::{ClockReading, Timestamp};

use super::host::Recording;
use super::planes::Planes;

pub(super) enum Store {
    Lone(Box<Engine<Recording<StoreHost>>>),
    Clustered(Box<Planes>),
}

/// As the real clock: it follows the uptime, and only a cluster sets it.
pub(super) struct Clock {
    /// The broker's time at the start of the process.
    pub(super) offset: i64,
    start_date: Timestamp,
}

impl Store {
    pub(super) fn submit(&mut self, request: Request, now: Timestamp) -> Result<(), ClusterError> {
        match self {
            Self::Lone(engine) => engine.submit(request, now)?,
            Self::Clustered(planes) => planes.data.submit(request, now),
        }
        Ok(())
    }

    /// Returns how long to wait, or `None` once it has stopped.
    pub(super) fn step(
        &mut self,
        time: ClockReading,
        uptime: Uptime,
        is_stopping: bool,
    ) -> Result<Option<Duration>, ClusterError> {
        match self {
            Self::Lone(engine) => match is_stopping && engine.stop(time)? {
                true => Ok(None),
                false => Ok(Some(engine.step(time)?.since(time.now))),
            },
            Self::Clustered(planes) => planes.step_data(time, uptime, is_stopping),
        }
    }

    pub(super) fn planes(&self) -> Option<&Planes> {
        let Self::Clustered(planes) = self else { return None };
        Some(planes)
    }

    pub(super) fn planes_mut(&mut self) -> Option<&mut Planes> {
        let Self::Clustered(planes) = self else { return None };
        Some(planes)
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
