//! A node's routing table, as plain as can be.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::{QoS, matches};
use keelmq_storage::cluster::{Demand, Route, RouteUpdate};
use keelmq_storage::ids::{ConnectionId, Incarnation, QueueKey, ShardId};
use keelmq_storage::message::Message;
use keelmq_storage::route::{RouteChange, Targets};

#[derive(Default)]
pub struct Routes {
    shards: BTreeSet<(Box<str>, ShardId)>,
    /// With their pattern, and whether they are a stream.
    backlogs: BTreeSet<(Box<str>, bool, QueueKey)>,
    nodes: BTreeMap<(Box<str>, Incarnation), Demand>,
    /// With whether the connection takes all messages directly, rather than from a queue.
    connections: BTreeMap<(Box<str>, ConnectionId), bool>,
    pub updates: Vec<RouteUpdate>,
}

impl Routes {
    pub fn targets(&mut self, message: &Message) -> Targets {
        let (parts, wanted) = (message.parts(), |pattern| matches(pattern, message.topic()));
        let mut targets = Targets { retain: parts.retain, ..Targets::default() };
        let is_stored = parts.qos > QoS::AtMostOnce;
        for ((pattern, origin), demand) in &self.nodes {
            if wanted(pattern) && (*demand == Demand::All || !is_stored) {
                targets.relay_to(*origin).to_subscribers = true;
            }
        }
        if is_stored {
            targets.shards = self.shards.iter().filter(|it| wanted(&it.0)).map(|it| it.1).collect();
        }
        let backlogs = self.backlogs.iter().filter(|it| wanted(&it.0) && (is_stored || it.1));
        targets.backlogs = backlogs.map(|it| it.2).collect();
        targets
    }

    pub fn has_stream(&self) -> bool {
        self.backlogs.iter().any(|it| it.1)
    }

    /// This node's connections that get `message` without a queue.
    pub fn recipients(&self, message: &Message) -> BTreeSet<ConnectionId> {
        let is_stored = message.parts().qos > QoS::AtMostOnce;
        let direct = self.connections.iter().filter(|(_, takes_all)| **takes_all || !is_stored);
        direct.filter(|(key, _)| matches(&key.0, message.topic())).map(|(key, _)| key.1).collect()
    }

    pub fn apply(&mut self, change: RouteChange<'_>) {
        match change {
            RouteChange::Shard { pattern, shard, wanted: Some(_) } => {
                self.shards.insert((pattern.into(), shard));
            }
            RouteChange::Shard { pattern, shard, wanted: None } => {
                self.shards.remove(&(pattern.into(), shard));
            }
            RouteChange::Backlog { pattern, backlog, wanted, .. }
            | RouteChange::Stream { pattern, backlog, wanted, .. } => {
                let route = (pattern.into(), matches!(change, RouteChange::Stream { .. }), backlog);
                self.backlogs.remove(&route);
                self.backlogs.extend(wanted.then_some(route));
            }
        }
    }

    pub fn set_remote(&mut self, origin: Incarnation, route: &Route, demand: Option<&Demand>) {
        set(&mut self.nodes, (route.pattern.clone(), origin), demand.cloned());
    }

    /// `None` removes the route.
    pub fn set_own(&mut self, pattern: &str, connection: ConnectionId, takes_all: Option<bool>) {
        let before = self.demand(pattern);
        set(&mut self.connections, (pattern.into(), connection), takes_all);
        let after = self.demand(pattern);
        if before != after {
            self.updates.push((Route { pattern: pattern.into(), member: None }, after));
        }
    }

    /// The routes to shards, which all nodes have to agree on.
    pub fn stored(&self) -> String {
        format!("{:?} {:?}", self.shards, self.backlogs)
    }

    fn demand(&self, pattern: &str) -> Option<Demand> {
        let own = self.connections.iter().filter(|(key, _)| *key.0 == *pattern);
        let takes_all = own.map(|(_, takes_all)| *takes_all).max()?;
        Some(if takes_all { Demand::All } else { Demand::AtMostOnce })
    }
}

fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}
