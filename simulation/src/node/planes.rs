//! The control plane and the hub of a cluster's node, joined as the real threads join them.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use keelmq_cluster::{
    ClusterError, Control, Exchange, Health, HealthUpdate, Hub, Moment, Plane, View,
};
use keelmq_session::time::Uptime;
use keelmq_storage::encoding::Encoded;
use keelmq_storage::time::Timestamp;

use crate::network::Transmitter;

pub(super) struct Planes {
    pub(super) control: Control<Transmitter>,
    hub: Hub<Transmitter>,
    pub(super) exchange: Arc<Exchange>,
    failure_timeout: Duration,
    /// By plane.
    frames: [Vec<Encoded>; 2],
    view: Option<View>,
    health: Option<(Uptime, Health)>,
    wake_control: Waker,
    /// When the data plane stopped. The control plane then goes on for a while, to give the lease up.
    data_stopped_at: Option<Uptime>,
}

impl Planes {
    pub(super) fn new(
        control: Control<Transmitter>,
        (hub, exchange): (Hub<Transmitter>, Arc<Exchange>),
        failure_timeout: Duration,
    ) -> Self {
        let (frames, view, health, data_stopped_at) = Default::default();
        Self {
            control,
            hub,
            exchange,
            failure_timeout,
            frames,
            view,
            health,
            wake_control: Waker::noop().clone(),
            data_stopped_at,
        }
    }

    pub(super) fn set_wakers(&mut self, control: Waker, hub: &Waker) {
        self.exchange.set_hub_waker(hub);
        self.control.set_waker(&control);
        self.wake_control = control;
    }

    pub(super) fn receive(&mut self, plane: Plane, frame: Encoded) {
        self.frames[plane as usize].push(frame);
    }

    /// Returns when to run again, and the time to set the broker's clock to, if any.
    pub(super) fn step_control(
        &mut self,
        now: Moment,
    ) -> Result<(Uptime, Option<Timestamp>), ClusterError> {
        for frame in self.frames[Plane::Control as usize].drain(..) {
            self.control.receive(&frame.bytes, now)?;
        }
        if let Some((at, health)) = self.health.take() {
            self.control.set_health(health, at);
        }
        let wake_at = self.control.step(now)?;
        let time = self.control.take_time(now);
        for (_, decision) in self.control.take_decisions() {
            tracing::info!(?decision);
        }
        let view = self.control.view(now.uptime);
        if view != self.view {
            self.exchange.set_view(view.clone());
            self.view = view;
        }
        Ok((wake_at, time))
    }

    /// Returns how long to wait, or `None` once it has stopped.
    pub(super) fn step_hub(&mut self, uptime: Uptime, is_stopping: bool) -> Option<Duration> {
        if self.data_stopped_at.is_some() {
            return None;
        }
        if is_stopping && self.hub.stop(uptime) {
            self.exchange.close();
            (self.data_stopped_at, self.health) = (Some(uptime), Some((uptime, Health::stopped())));
            return None;
        }
        let wait = self.hub.step(self.frames[Plane::Data as usize].drain(..), uptime);
        if let Some(HealthUpdate { is_urgent, at, health }) = self.hub.poll_health(uptime) {
            self.health = Some((at, health));
            if is_urgent {
                self.wake_control.wake_by_ref();
            }
        }
        Some(wait)
    }

    pub(super) fn has_stopped(&self, uptime: Uptime) -> bool {
        let is_over =
            |since| since + self.failure_timeout <= uptime || self.control.can_stop_cleanly();
        self.data_stopped_at.is_some_and(is_over)
    }
}
