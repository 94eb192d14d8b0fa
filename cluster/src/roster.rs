//! What the council has agreed on: the members, their leases, and where each shard belongs.
//!
//! It is small and changes rarely, so each entry of the council's log is a whole roster.

use std::collections::BTreeMap;
use std::time::Duration;

use keelmq_storage::ids::{Incarnation, LiveIncarnations};
use serde::{Deserialize, Serialize};

use crate::consensus::{Point, Seats};
use crate::{Address, NodeId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// Rises with every change, and numbers the origins.
    pub(crate) version: u64,
    /// Its store is where all shards begin.
    pub(crate) founder: NodeId,
    pub(crate) expect: u8,
    pub(crate) replicas: u8,
    /// Whether the shards have once had all their copies. Until then no client is served.
    pub(crate) is_formed: bool,
    pub(crate) members: BTreeMap<NodeId, Member>,
    pub(crate) shards: Vec<Placement>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) address: Address,
    pub(crate) standing: Standing,
    pub(crate) lease: Option<Lease>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    Active,
    /// Down for so long that its copies are made anew. It is active again when it returns.
    Absent,
    /// It leaves once it holds nothing.
    Draining,
    /// It is never let back in, and is forgotten once no group counts on it.
    Removed,
}

/// Renewals are not logged. Once a lease is struck from the roster it has certainly run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub(crate) origin: Incarnation,
    pub(crate) run: Run,
    pub(crate) length: Duration,
    /// The node is shutting down, and should lead nothing.
    pub(crate) is_ending: bool,
}

/// How often a node has started, and how often it has given up a lease since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Run(pub(crate) u32, pub(crate) u32);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Placement {
    /// Where its copies belong. The first should lead.
    pub(crate) wanted: Vec<NodeId>,
    /// Where they are, as its leader last reported.
    pub(crate) seats: Seats,
    /// Where its log stood then.
    pub(crate) as_of: Point,
}

impl Roster {
    pub(crate) fn leases(&self) -> impl Iterator<Item = (NodeId, Lease)> {
        self.members.iter().filter_map(|(id, member)| Some((*id, member.lease?)))
    }

    pub(crate) fn lease(&self, node: NodeId) -> Option<Lease> {
        self.members.get(&node)?.lease
    }

    pub(crate) fn origins(&self) -> LiveIncarnations {
        LiveIncarnations {
            version: self.version,
            live: self.leases().map(|(_, it)| it.origin).collect(),
        }
    }

    pub(crate) fn standing(&self, node: NodeId) -> Option<Standing> {
        self.members.get(&node).map(|member| member.standing)
    }

    pub(crate) fn active(&self) -> impl Iterator<Item = NodeId> {
        let active = self.members.iter().filter(|(_, member)| member.standing == Standing::Active);
        active.map(|(id, _)| *id)
    }

    pub(crate) fn may_lead(&self, node: NodeId) -> bool {
        self.lease(node).is_some_and(|lease| !lease.is_ending)
    }

    /// A member that is on its way out yields its name to one that is not.
    pub(crate) fn named(&self, name: &str) -> Option<NodeId> {
        let named = self.members.iter().filter(|(_, member)| member.name == name);
        named.min_by_key(|(_, member)| member.standing == Standing::Removed).map(|(id, _)| *id)
    }

    /// The shards that have a copy on `node`, or are meant to.
    pub(crate) fn held_by(&self, node: NodeId) -> usize {
        self.shards.iter().filter(|it| it.wanted.contains(&node) || it.seats.contains(node)).count()
    }

    /// The shards that have no majority with a lease if `node` is left out.
    pub(crate) fn dependent_on(&self, node: NodeId) -> usize {
        let lacks_majority = |voters: &[NodeId]| {
            let others = voters.iter().filter(|it| **it != node && self.lease(**it).is_some());
            voters.contains(&node) && 2 * others.count() <= voters.len()
        };
        self.shards.iter().filter(|it| lacks_majority(&it.seats.voters)).count()
    }
}

impl Placement {
    pub(crate) fn is_settled(&self) -> bool {
        let Seats { voters, learners, .. } = &self.seats;
        learners.is_empty()
            && voters.len() == self.wanted.len()
            && self.wanted.iter().all(|node| voters.contains(node))
    }
}
