//! The cluster's members and shards.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Cluster {
    /// Its id, unless the node is looking for a cluster.
    pub cluster: Option<String>,
    /// The node that answers.
    pub node: String,
    /// Whether it has left the cluster.
    pub left: bool,
    /// Why it is not ready, if it is not.
    pub problem: Option<String>,
    pub replicas: u8,
    /// How many more nodes can fail, whichever they are, without stopping a shard.
    pub tolerated_failures: usize,
    pub nodes: Vec<Member>,
    pub shards: Vec<Shard>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Member {
    pub name: String,
    pub address: String,
    pub zone: Option<String>,
    /// `serving`, `joining`, `down`, `replaced`, `draining` or `removed`.
    pub state: String,
    pub up: bool,
    /// In the metadata group.
    pub voter: bool,
    pub connections: u64,
    /// How many shards it holds.
    pub copies: usize,
    pub leads: usize,
    /// `ok`, `slow`, `low` on space, or `failing`. A node that is down counts as `ok`.
    #[serde(default)]
    pub disk: String,
    /// How many of its replicas have yet to catch up.
    #[serde(default)]
    pub behind: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Shard {
    pub shard: usize,
    pub leader: Option<String>,
    /// While it has no leader: the nodes with a replica that are down, or whose disks fail.
    #[serde(default)]
    pub waits_for: Vec<String>,
    pub copies: Vec<Replica>,
    pub moving: bool,
    /// How much of a snapshot transfer that is under way has been sent.
    pub copied_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = ShardCopy)]
pub struct Replica {
    pub node: String,
    pub voter: bool,
    /// In log entries. None while it is being made, or if the shard has no leader.
    pub lag: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Accepted {}
