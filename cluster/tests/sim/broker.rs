//! A model of the broker around the data plane: its routes, its mail and its connections.

use std::collections::BTreeMap;

use keelmq_cluster::Uptime;
use keelmq_storage::cluster::{Demand, LeaseStatus as Service, Route, RouteUpdate};
use keelmq_storage::ids::{ConnectionId, Incarnation};
use keelmq_storage::message::Message;
use keelmq_storage::request::{Event, Request};
use keelmq_storage::route::{Relay, RouteChange, Targets};
use keelmq_storage::time::Timestamp;

use crate::history::History;
use crate::link::{Context, Link};
use crate::routes::Routes;

#[derive(Default)]
pub struct Broker {
    pub routes: Routes,
    pub requests: Vec<Request>,
    service: Service,
    is_service_new: bool,
    is_shutting_down: bool,
    links: BTreeMap<ConnectionId, Link>,
    unflushed: Vec<Mail>,
    mail: Vec<Mail>,
}

pub enum Mail {
    Event(ConnectionId, Event),
    Publish(ConnectionId, Message),
    CutOff,
}

impl Broker {
    pub fn accept(&mut self, id: ConnectionId, link: Link) {
        self.links.insert(id, link);
    }

    pub fn shut_down(&mut self) {
        self.is_shutting_down = true;
    }

    pub fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    pub fn is_leased(&self, uptime: Uptime) -> bool {
        uptime < self.service.until
    }

    pub fn needs_worker(&self) -> bool {
        !self.mail.is_empty()
            || (self.is_service_new && self.has_links())
            || self.links.values().any(Link::awaits_reply)
    }

    /// The connections that would act on a packet if one came now.
    pub fn live(&self, uptime: Uptime) -> impl Iterator<Item = ConnectionId> {
        let is_cut_off = self.mail.iter().any(|mail| matches!(mail, Mail::CutOff));
        let is_serving = self.is_leased(uptime) && !is_cut_off;
        self.links.iter().filter(move |(_, link)| is_serving && link.is_live()).map(|(id, _)| *id)
    }

    /// A worker takes its mail before it reads from a socket.
    pub fn work(&mut self, uptime: Uptime, now: Timestamp, history: &mut History) {
        self.is_service_new = false;
        let is_leased = self.is_leased(uptime);
        let is_closing = self.is_shutting_down || self.service.is_draining;
        for id in Vec::from_iter(self.links.keys().copied()) {
            self.read_mail(history);
            let Some(mut link) = self.links.remove(&id) else { continue };
            let Self { routes, requests, mail, .. } = self;
            let cx = &mut Context { routes, requests, mail, history, now, is_leased, is_closing };
            let rivals = self.links.values_mut().filter(|other| other.client == link.client);
            if link.run(rivals.collect(), cx) {
                self.links.insert(id, link);
            }
        }
        self.read_mail(history);
    }

    fn read_mail(&mut self, history: &mut History) {
        for mail in self.mail.drain(..) {
            match mail {
                Mail::Event(to, event) => {
                    self.links.entry(to).and_modify(|link| link.on_event(event));
                }
                Mail::Publish(to, message) => {
                    self.links.entry(to).and_modify(|link| link.offer(message, history));
                }
                Mail::CutOff => self.links.values_mut().for_each(Link::cut_off),
            }
        }
    }
}

impl keelmq_storage::cluster::NodeHost for Broker {
    fn route_to_node(&mut self, origin: Incarnation, route: &Route, demand: Option<&Demand>) {
        self.routes.set_remote(origin, route, demand);
    }

    fn take_route_updates(&mut self) -> Vec<RouteUpdate> {
        std::mem::take(&mut self.routes.updates)
    }

    fn deliver(&mut self, message: &Message, _: Relay) {
        let recipients = self.routes.recipients(message).into_iter();
        self.unflushed.extend(recipients.map(|to| Mail::Publish(to, message.clone())));
    }

    fn set_cluster_id(&mut self, _: &str) {}

    fn set_lease(&mut self, service: Service) {
        (self.service, self.is_service_new) = (service, true);
    }

    fn close_connections(&mut self) {
        self.unflushed.push(Mail::CutOff);
    }

    fn connections(&self) -> usize {
        self.links.values().filter(|link| link.is_admitted()).count()
    }
}

impl keelmq_storage::request::Host for Broker {
    fn notify(&mut self, connection: ConnectionId, event: Event) {
        self.unflushed.push(Mail::Event(connection, event));
    }

    fn route(&mut self, change: RouteChange<'_>) {
        self.routes.apply(change);
    }

    fn publish_will(&mut self, will: &Message, here: Incarnation) -> Targets {
        let mut targets = self.routes.targets(will);
        if !self.routes.recipients(will).is_empty() {
            targets.relay_to(here).to_subscribers = true;
        }
        targets
    }

    fn flush(&mut self) {
        self.mail.append(&mut self.unflushed);
    }
}
