//! Turns what the other nodes have to say into mail for the workers, and changes to the routes.

use std::sync::Arc;

use keelmq_storage::cluster::{Demand, LeaseStatus, NodeHost, Route, RouteUpdate};
use keelmq_storage::identity::{Identity, Principal};
use keelmq_storage::ids::{ConnectionId, Incarnation, ShardId};
use keelmq_storage::message::Message;
use keelmq_storage::request::{Event, Host};
use keelmq_storage::route::{QueueSource, Relay, RouteChange, Targets};

use super::store::StoreHost;
use crate::publication::Publication;
use crate::routes::{Headers, Recipients};
use crate::shared::{Mail, Shared};

/// Relayed messages of this weight are posted without waiting for the next flush.
const MAX_UNPOSTED_BYTES: usize = 1 << 20;

pub struct ClusterHost {
    local: StoreHost,
    on_congestion: fn(),
    unposted_bytes: usize,
    /// Kept only for its capacity.
    recipients: Recipients,
}

impl ClusterHost {
    /// `on_congestion` is called when a worker is far behind with its mail. If it pauses the thread,
    /// this node acknowledges relayed messages later, which slows their publishers on other nodes.
    pub fn new(shared: Arc<Shared>, on_congestion: fn()) -> Self {
        let (local, recipients) = (StoreHost::new(shared), Recipients::default());
        Self { local, on_congestion, unposted_bytes: 0, recipients }
    }
}

impl NodeHost for ClusterHost {
    fn route_to_node(&mut self, node: Incarnation, route: &Route, demand: Option<&Demand>) {
        self.local.shared.routes.write().set_remote(node, route, demand);
    }

    fn take_route_updates(&mut self) -> Vec<RouteUpdate> {
        self.local.shared.routes.write().take_updates()
    }

    fn deliver(&mut self, message: &Message, relay: Relay) {
        self.recipients.list.clear();
        if relay.to_subscribers {
            self.local.shared.routes.read().find_local(Headers::of(message), &mut self.recipients);
        }
        let weight = Publication::of(message).weight();
        for (to, grant) in self.recipients.list.drain(..).chain(relay.members) {
            self.local.mail.add(to, Mail::Publish(to, message.clone(), grant), weight);
            self.unposted_bytes += weight;
        }
        if self.unposted_bytes > MAX_UNPOSTED_BYTES {
            self.flush();
        }
    }

    fn set_cluster_id(&mut self, id: &str) {
        self.local.shared.service.set_broker_id(id);
    }

    fn set_lease(&mut self, lease: LeaseStatus) {
        self.local.shared.service.set_lease(lease.until, lease.is_draining);
    }

    fn close_connections(&mut self) {
        self.local.mail.add_to_all(|| Mail::LeaseLost);
    }

    fn connections(&self) -> usize {
        self.local.shared.registry.connections()
    }
}

impl Host for ClusterHost {
    #[inline]
    fn notify(&mut self, connection: ConnectionId, event: Event) {
        self.local.notify(connection, event);
    }

    fn route(&mut self, change: RouteChange<'_>) {
        self.local.route(change);
    }

    fn publish_will(&mut self, will: &Message, here: Incarnation) -> Targets {
        let routes = self.local.shared.routes.read();
        let mut targets = routes.find(Headers::of(will), &mut self.recipients);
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

    fn refuse(&mut self, shard: ShardId, queues: Vec<QueueSource>) {
        self.local.refuse(shard, queues);
    }

    fn flush(&mut self) {
        self.unposted_bytes = 0;
        if self.local.mail.post().is_some() {
            (self.on_congestion)();
        }
    }
}
