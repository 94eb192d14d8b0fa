//! Stands between the store and the real host, to note the routes to the shards as they pass.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keelmq_session::shared::Shared;
use keelmq_storage::cluster::{
    Demand, LeaseStatus, Loads, NodeHost, Route, RouteUpdate, TenantLoad,
};
use keelmq_storage::directory::{Catalog, CatalogUpdate, Name};
use keelmq_storage::host::{Host, ReadAccess};
use keelmq_storage::identity::Principal;
use keelmq_storage::ids::Incarnation;
use keelmq_storage::message::Message;
use keelmq_storage::route::{Relay, RouteChange, Targets};
use keelmq_storage::store::ProposerMail;

pub(super) struct Recording {
    host: Arc<Shared>,
    /// Each route to a shard that the node has, and what it takes. All nodes must end up with the same.
    routes: Mutex<BTreeMap<String, String>>,
}

/// For reading a replica that no broker runs.
pub struct NoHost;

impl Recording {
    pub(super) fn new(host: Arc<Shared>) -> Self {
        Self { host, routes: Mutex::default() }
    }

    pub(super) fn stored_routes(&self) -> BTreeMap<String, String> {
        self.routes.lock().unwrap().clone()
    }
}

impl Host for Recording {
    fn post(&self, mail: Vec<(usize, ProposerMail)>) {
        self.host.post(mail);
    }

    fn route(&self, change: RouteChange<'_>) {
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
            Some(takes) => self.routes.lock().unwrap().insert(route.clone(), takes),
            None => self.routes.lock().unwrap().remove(&route),
        };
        assert_ne!(before, takes, "the route {route} was announced twice");
        self.host.route(change);
    }

    fn update_catalog(&self, update: CatalogUpdate) {
        self.host.update_catalog(update);
    }

    fn route_will(&self, will: &Message, here: Incarnation) -> Targets {
        self.host.route_will(will, here)
    }

    fn count_recipients(&self, will: &Message) -> usize {
        self.host.count_recipients(will)
    }

    fn allows_will(&self, author: &Principal, topic: &str) -> bool {
        self.host.allows_will(author, topic)
    }

    fn deliver(&self, relays: Vec<(Message, Relay)>) {
        self.host.deliver(relays);
    }

    fn read_access(&self) -> Option<Arc<dyn ReadAccess>> {
        self.host.read_access()
    }
}

impl NodeHost for Recording {
    fn route_to_node(&self, node: Incarnation, route: &Route, demand: Option<&Demand>) {
        self.host.route_to_node(node, route, demand);
    }

    fn take_route_updates(&self) -> Vec<RouteUpdate> {
        self.host.take_route_updates()
    }

    fn catalog(&self) -> Catalog {
        self.host.catalog()
    }

    fn tenant_loads(&self, which: Loads) -> Vec<(Name, TenantLoad)> {
        self.host.tenant_loads(which)
    }

    fn set_tenant_loads(&self, node: Incarnation, loads: Vec<(Name, TenantLoad)>, now: Duration) {
        self.host.set_tenant_loads(node, loads, now);
    }

    fn forget_tenant_loads(&self, node: Incarnation) {
        self.host.forget_tenant_loads(node);
    }

    fn is_congested(&self) -> bool {
        self.host.is_congested()
    }

    fn set_cluster_id(&self, id: &str) {
        self.host.set_cluster_id(id);
    }

    fn set_lease(&self, lease: LeaseStatus) {
        self.host.set_lease(lease);
    }

    fn close_connections(&self) {
        self.host.close_connections();
    }

    fn connections(&self) -> usize {
        self.host.connections()
    }
}

impl Host for NoHost {
    fn post(&self, _: Vec<(usize, ProposerMail)>) {}

    fn route(&self, _: RouteChange<'_>) {}

    fn route_will(&self, _: &Message, _: Incarnation) -> Targets {
        Targets::default()
    }

    fn deliver(&self, _: Vec<(Message, Relay)>) {}
}
