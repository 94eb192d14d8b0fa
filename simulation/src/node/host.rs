//! Stands between the store and the real host, to note the routes to the shards as they pass.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use keelmq_storage::cluster::{Demand, LeaseStatus, NodeHost, Route, RouteUpdate};
use keelmq_storage::identity::{Identity, Principal};
use keelmq_storage::ids::{ConnectionId, Incarnation, ShardId};
use keelmq_storage::message::Message;
use keelmq_storage::request::{Event, Host};
use keelmq_storage::route::{QueueSource, Relay, RouteChange, Targets};

/// Each route to a shard that a node has, and what it takes. All nodes must end up with the same.
pub(super) type StoredRoutes = Rc<RefCell<BTreeMap<String, String>>>;

pub(super) struct Recording<H> {
    pub(super) host: H,
    pub(super) routes: StoredRoutes,
}

/// For reading a replica that no broker runs.
pub struct NoHost;

impl<H: Host> Host for Recording<H> {
    fn notify(&mut self, connection: ConnectionId, event: Event) {
        self.host.notify(connection, event);
    }

    fn route(&mut self, change: RouteChange<'_>) {
        let (route, takes) = match &change {
            RouteChange::Shard { pattern, shard, wanted } => {
                (format!("{pattern} {shard:?}"), wanted.map(|lift| format!("{lift:?}")))
            }
            RouteChange::Backlog { pattern, group: name, backlog, wanted }
            | RouteChange::Stream { pattern, name, backlog, wanted } => {
                (format!("{pattern} {name} {backlog:?}"), wanted.then(String::new))
            }
        };
        let before = match takes.clone() {
            Some(takes) => self.routes.borrow_mut().insert(route.clone(), takes),
            None => self.routes.borrow_mut().remove(&route),
        };
        assert_ne!(before, takes, "the route {route} was announced twice");
        self.host.route(change);
    }

    fn publish_will(&mut self, will: &Message, here: Incarnation) -> Targets {
        self.host.publish_will(will, here)
    }

    fn allows_will(&mut self, author: &Principal, topic: &str) -> bool {
        self.host.allows_will(author, topic)
    }

    fn restricts_reading(&mut self) -> bool {
        self.host.restricts_reading()
    }

    fn may_read(&self, client_id: &str, identity: &Identity, topic: &str) -> bool {
        self.host.may_read(client_id, identity, topic)
    }

    fn refuse(&mut self, shard: ShardId, queues: Vec<QueueSource>) {
        self.host.refuse(shard, queues);
    }

    fn flush(&mut self) {
        self.host.flush();
    }
}

impl<H: NodeHost> NodeHost for Recording<H> {
    fn route_to_node(&mut self, node: Incarnation, route: &Route, demand: Option<&Demand>) {
        self.host.route_to_node(node, route, demand);
    }

    fn take_route_updates(&mut self) -> Vec<RouteUpdate> {
        self.host.take_route_updates()
    }

    fn deliver(&mut self, message: &Message, relay: Relay) {
        self.host.deliver(message, relay);
    }

    fn set_cluster_id(&mut self, id: &str) {
        self.host.set_cluster_id(id);
    }

    fn set_lease(&mut self, lease: LeaseStatus) {
        self.host.set_lease(lease);
    }

    fn close_connections(&mut self) {
        self.host.close_connections();
    }

    fn connections(&self) -> usize {
        self.host.connections()
    }
}

impl Host for NoHost {
    fn notify(&mut self, _: ConnectionId, _: Event) {}

    fn route(&mut self, _: RouteChange<'_>) {}

    fn publish_will(&mut self, _: &Message, _: Incarnation) -> Targets {
        Targets::default()
    }

    fn flush(&mut self) {}
}
