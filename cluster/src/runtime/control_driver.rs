//! Runs the control plane on a thread of its own.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::task::Wake;

use keelmq_storage::time::Clock;
use tokio::sync::oneshot;

use super::hub_driver::HubHandle;
use super::net::{Links, ReceivedFrame};
use super::rpc::RpcEndpoint;
use super::seed::seed;
use crate::control::{Control, Moment, Order, Seeds, Status};
use crate::data::Exchange;
use crate::error::ClusterError;
use crate::ids::Uptime;
use crate::settings::Settings;
use crate::view::{Health, View};

pub(super) struct ControlDriver {
    control: Control<Links>,
    clock: Clock,
    exchange: Arc<Exchange>,
    hub: Arc<HubHandle>,
    rpc: Arc<RpcEndpoint>,
    /// The orders that await the controller's decision, by token.
    orders: BTreeMap<u64, oneshot::Sender<Result<(), String>>>,
    /// The last view that was passed to the data plane.
    view: Option<View>,
}

pub(super) enum Event {
    Frame(ReceivedFrame),
    Seeds(Seeds),
    Status(oneshot::Sender<Status>),
    Order(Order, oneshot::Sender<Result<(), String>>),
    /// The data plane has stopped.
    Stop,
    Wake,
}

pub(super) struct ControlWaker(pub(super) mpsc::Sender<Event>);

impl Wake for ControlWaker {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(Event::Wake);
    }
}

impl ControlDriver {
    pub(super) fn new(
        control: Control<Links>,
        clock: Clock,
        (exchange, hub): (Arc<Exchange>, Arc<HubHandle>),
        rpc: Arc<RpcEndpoint>,
    ) -> Self {
        Self { control, clock, exchange, hub, rpc, orders: BTreeMap::new(), view: None }
    }

    pub(super) fn run(
        mut self,
        inbox: &mpsc::Receiver<Event>,
        settings: &Settings,
    ) -> Result<(), ClusterError> {
        let (mut wake_at, mut stop_by) = (Uptime::ZERO, None);
        loop {
            let first = inbox.recv_timeout(wake_at.saturating_sub(self.now().uptime)).ok();
            for event in first.into_iter().chain(inbox.try_iter().take(1000)) {
                if let Event::Stop = event {
                    stop_by = Some(self.now().uptime + settings.failure_timeout);
                }
                self.handle(event)?;
            }
            wake_at = self.step()?;
            if stop_by.is_some_and(|at| at <= self.now().uptime || self.control.can_stop_cleanly())
            {
                return Ok(());
            }
        }
    }

    fn handle(&mut self, event: Event) -> Result<(), ClusterError> {
        let now = self.now();
        match event {
            Event::Frame(received) => self.control.receive(&received.frame.bytes, now)?,
            Event::Seeds(seeds) => self.control.set_seeds(seeds),
            Event::Status(reply) => _ = reply.send(self.control.status(now.uptime)),
            Event::Order(order, reply) => {
                let token = seed();
                self.orders.retain(|_, reply| !reply.is_closed());
                self.orders.insert(token, reply);
                self.control.order(token, order);
            }
            Event::Stop => self.hub.set_health((now.uptime, Health::stopped())),
            Event::Wake => {}
        }
        Ok(())
    }

    fn step(&mut self) -> Result<Uptime, ClusterError> {
        if let Some((at, health)) = self.hub.take_health() {
            self.control.set_health(health, at);
        }
        let wake_at = self.control.step(self.now())?;
        if let Some(time) = self.control.take_time(self.now()) {
            self.clock.set(time);
        }
        self.clock.set_lag(self.control.clock_lag());
        for (token, decision) in self.control.take_decisions() {
            self.orders
                .remove(&token)
                .into_iter()
                .zip([decision])
                .for_each(|(it, decision)| _ = it.send(decision));
        }
        let view = self.control.view(self.now().uptime);
        if view != self.view {
            self.exchange.set_view(view.clone());
            self.rpc.set_view(view.clone());
            self.view = view;
        }
        Ok(wake_at)
    }

    fn now(&self) -> Moment {
        Moment { uptime: self.clock.uptime(), time: self.clock.now() }
    }
}
