//! What a cluster and the broker on one of its nodes tell each other.
//!
//! It is defined here so that neither the cluster's crate nor the connections' needs the other.

use std::time::Duration;

use keelmq_protocol::{Lift, Terms};
use serde::{Deserialize, Serialize};

use crate::identity::Principal;
use crate::ids::{ConnectionId, Incarnation, QueueKey};
use crate::message::Message;
use crate::request::Host;
use crate::route::Relay;

/// The broker, as its node's data plane sees it.
pub trait NodeHost: Host {
    /// Sets a route to another node's connections, or removes it if `demand` is `None`.
    fn route_to_node(&mut self, node: Incarnation, route: &Route, demand: Option<&Demand>);

    /// How the routes to this node's own connections have changed since the last call.
    fn take_route_updates(&mut self) -> Vec<RouteUpdate>;

    /// Sends a message from another node to this node's subscribers.
    fn deliver(&mut self, message: &Message, relay: Relay);

    /// Called before the node's first lease.
    fn set_cluster_id(&mut self, id: &str);

    fn set_lease(&mut self, lease: LeaseStatus);

    /// The node has lost its lease. It closes all connections, and acknowledges nothing more on them.
    fn close_connections(&mut self);

    fn connections(&self) -> usize;
}

/// What the broker may do for clients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeaseStatus {
    /// A packet that has arrived by this uptime may be acted on. Later the routes may be stale.
    pub until: Duration,
    /// The node is to take no new client, and to send the others away.
    pub is_draining: bool,
}

/// One thing that a shard or a node wants messages for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Route {
    pub pattern: Box<str>,
    /// For a shared subscription, the group and who is in it. For a stream, its name.
    pub member: Option<Box<(Box<str>, Recipient)>>,
}

/// Who takes the messages of a group or a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Recipient {
    /// The queue of the group.
    Backlog(QueueKey),
    Stream(QueueKey),
    /// A connected member, with its session if that is persistent.
    Connected(ConnectionId, Option<QueueKey>),
}

/// Which of the messages that match a route are wanted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Demand {
    All,
    /// The node's subscribers get the other messages through their queues.
    AtMostOnce,
    /// A member of a group wants its share: on these terms, and as far as it may read them.
    Member(Box<(Terms, Principal)>),
    /// A shard wants those at QoS 1 or 2, and those at QoS 0 that this lifts into its queues.
    Queued(Lift),
}

/// `None` removes the route.
pub type RouteUpdate = (Route, Option<Demand>);

impl Demand {
    /// The terms of a group's member, and who that is.
    pub fn membership(&self) -> Option<(Terms, Principal)> {
        let Self::Member(membership) = self else { return None };
        Some((**membership).clone())
    }
}
