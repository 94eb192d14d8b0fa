//! Carries what the other nodes have to say to the workers and the routes.

use std::sync::Arc;
use std::time::Duration;

use keelmq_storage::cluster::{Demand, Route, RouteUpdate};
use keelmq_storage::identity::{Identity, Principal};
use keelmq_storage::ids::{ConnectionId, Incarnation, ShardId};
use keelmq_storage::message::Message;
use keelmq_storage::request::Event;
use keelmq_storage::route::{QueueSource, Relay, RouteChange, Targets};

use super::Service;
use crate::outbound::Publication;
use crate::registry::Registry;
use crate::routes::{Envelope, Recipients};
use crate::worker::{Client, Mail, StoreHost};

/// How long the commit thread stands still for a worker that is far behind.
const CONGESTION_PAUSE: Duration = Duration::from_millis(1);

/// The weight of the copies that are made before the workers get them.
const MAX_UNPOSTED_BYTES: usize = 1 << 20;

pub(super) struct ClusterHost {
    local: StoreHost,
    service: Arc<Service>,
    registry: Arc<Registry>,
    unposted_bytes: usize,
    /// Kept only for its capacity.
    recipients: Recipients,
}

impl ClusterHost {
    pub(super) fn new(local: StoreHost, service: Arc<Service>, registry: Arc<Registry>) -> Self {
        local.routes.write().record_updates();
        Self { local, service, registry, unposted_bytes: 0, recipients: Recipients::default() }
    }
}

impl keelmq_storage::cluster::NodeHost for ClusterHost {
    fn route_to_node(&mut self, origin: Incarnation, route: &Route, demand: Option<&Demand>) {
        self.local.routes.write().set_remote(origin, route, demand);
    }

    fn take_route_updates(&mut self) -> Vec<RouteUpdate> {
        self.local.routes.write().take_updates()
    }

    fn deliver(&mut self, message: &Message, relay: Relay) {
        self.recipients.list.clear();
        if relay.to_subscribers {
            self.local.routes.read().find_here(Envelope::of(message), &mut self.recipients);
        }
        let weight = Publication::of(message).weight();
        for (to, grant) in self.recipients.list.drain(..).chain(relay.members) {
            self.local.courier.add(to, Mail::Publish(to, message.clone(), grant), weight);
            self.unposted_bytes += weight;
        }
        if self.unposted_bytes > MAX_UNPOSTED_BYTES {
            keelmq_storage::request::Host::flush(self);
        }
    }

    fn set_cluster_id(&mut self, _: &str) {}

    fn set_lease(&mut self, service: keelmq_storage::cluster::LeaseStatus) {
        self.service.set(service);
    }

    fn close_connections(&mut self) {
        self.local.courier.add_to_all(|| {
            Mail::call(|worker| worker.borrow_mut().clients.iter_mut().for_each(Client::cut_off))
        });
    }

    fn connections(&self) -> usize {
        self.registry.len()
    }
}

impl keelmq_storage::request::Host for ClusterHost {
    #[inline]
    fn notify(&mut self, connection: ConnectionId, event: Event) {
        self.local.notify(connection, event);
    }

    fn route(&mut self, change: RouteChange<'_>) {
        self.local.route(change);
    }

    fn publish_will(&mut self, will: &Message, here: Incarnation) -> Targets {
        let mut targets = self.local.routes.read().find(Envelope::of(will), &mut self.recipients);
        if !self.recipients.list.is_empty() {
            targets.relay_to(here).members.append(&mut self.recipients.list);
        }
        targets
    }

    fn allows_will(&mut self, author: &Principal, topic: &str) -> bool {
        self.local.allows_will(author, topic)
    }

    fn restricts_reading(&mut self) -> bool {
        self.local.restricts_reading()
    }

    fn may_read(&self, client_id: &str, identity: &Identity, topic: &str) -> bool {
        self.local.may_read(client_id, identity, topic)
    }

    fn refuse(&mut self, shard: ShardId, sources: Vec<QueueSource>) {
        self.local.refuse(shard, sources);
    }

    /// A pause delays this node's acknowledgements, and so slows the publishers on the others.
    fn flush(&mut self) {
        self.unposted_bytes = 0;
        if self.local.courier.post().is_some() {
            std::thread::sleep(CONGESTION_PAUSE);
        }
    }
}
