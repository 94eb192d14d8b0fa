//! The control plane and the data plane of a cluster's node, joined as the real threads join them.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keelmq_cluster::{
    ClusterError, Control, Data, Health, Moment, Plane, Seeds, Settings, View, identify,
};
use keelmq_session::host::ClusterHost;
use keelmq_session::time::Uptime;
use keelmq_storage::disk::Disk;
use keelmq_storage::time::{ClockReading, Timestamp};

use super::host::Recording;
use crate::network::Transmitter;

const HEALTH_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct Planes {
    pub(super) control: Control<Transmitter>,
    pub(super) data: Data<Recording<ClusterHost>, Transmitter>,
    failure_timeout: Duration,
    /// By plane.
    frames: [Vec<Vec<u8>>; 2],
    view: Option<View>,
    /// Whether the data plane has yet to get `view`.
    pub(super) is_view_new: bool,
    health: Option<(Uptime, Health)>,
    next_health: Uptime,
    /// When the data plane stopped. The control plane then goes on for a while, to give the lease up.
    pub(super) data_stopped_at: Option<Uptime>,
}

impl Planes {
    pub(super) fn open(
        settings: Settings,
        disk: Arc<dyn Disk>,
        host: Recording<ClusterHost>,
        (seeds, transmitter): (Seeds, Transmitter),
        date: Timestamp,
        rng: &mut Rng,
    ) -> Result<(Self, ClockReading), ClusterError> {
        let (id, failure_timeout) = (identify(&*disk, rng.u64(..))?, settings.failure_timeout);
        let ends = (host, transmitter.clone());
        let (data, start) =
            Data::open(id, settings.clone(), disk.clone(), ends, date, rng.u64(..))?;
        let mut control = Control::open(settings, disk, transmitter, data.has_data(), rng.u64(..))?;
        control.set_seeds(seeds);
        let planes = Self {
            control,
            data,
            failure_timeout,
            frames: Default::default(),
            view: None,
            is_view_new: false,
            health: None,
            next_health: Uptime::ZERO,
            data_stopped_at: None,
        };
        Ok((planes, start))
    }

    pub(super) fn receive(&mut self, plane: Plane, frame: Vec<u8>) {
        self.frames[plane as usize].push(frame);
    }

    /// Returns when to run again, and the time to set the broker's clock to, if any.
    pub(super) fn step_control(
        &mut self,
        now: Moment,
    ) -> Result<(Uptime, Option<Timestamp>), ClusterError> {
        for frame in self.frames[Plane::Control as usize].drain(..) {
            self.control.receive(&frame, now)?;
        }
        if let Some((at, health)) = self.health.take() {
            self.control.set_health(health, at);
        }
        let wake_at = self.control.step(now)?;
        let time = self.control.take_time(now);
        for (_, decision) in self.control.take_decisions() {
            tracing::info!(?decision);
        }
        let view = self.control.view();
        if view != self.view {
            (self.view, self.is_view_new) = (view, true);
        }
        Ok((wake_at, time))
    }

    /// Returns how long to wait, or `None` once it has stopped.
    pub(super) fn step_data(
        &mut self,
        time: ClockReading,
        uptime: Uptime,
        is_stopping: bool,
    ) -> Result<Option<Duration>, ClusterError> {
        if is_stopping && self.data.stop(time, uptime)? {
            (self.data_stopped_at, self.health) = (Some(uptime), Some((uptime, Health::stopped())));
            return Ok(None);
        }
        if std::mem::take(&mut self.is_view_new) {
            self.data.set_view(self.view.clone())?;
        }
        self.frames[Plane::Data as usize].drain(..).for_each(|frame| self.data.receive(&frame));
        let wait = self.data.step(time, uptime)?;
        if self.next_health <= uptime {
            self.next_health = uptime + HEALTH_INTERVAL;
            self.health = Some((uptime, self.data.health()));
        }
        Ok(Some(wait))
    }

    pub(super) fn has_stopped(&self, uptime: Uptime) -> bool {
        let is_over =
            |since| since + self.failure_timeout <= uptime || self.control.can_stop_cleanly();
        self.data_stopped_at.is_some_and(is_over)
    }
}
