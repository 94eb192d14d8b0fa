//! What the two planes of one node tell each other: a [`View`] one way, its [`Health`] the other.
//!
//! `Health` also travels in reports, so the order of its fields is part of the cluster protocol.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelmq_storage::ids::{Incarnation, ShardId};
use serde::{Deserialize, Serialize};

use crate::consensus::{GroupConfig, LogPosition};
use crate::ids::{Address, ClusterId, NodeId, Uptime};
use crate::metadata::ClusterMetadata;

/// What the control plane tells the data plane.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    pub(crate) cluster: ClusterId,
    pub(crate) metadata: Arc<ClusterMetadata>,
    pub(crate) addresses: BTreeMap<NodeId, Address>,
    /// The peers whose links come and go. They should not lead, because each outage would cost an
    /// election.
    pub(crate) unsteady: Vec<NodeId>,
    /// This node's incarnation, and when its lease runs out unless it is renewed.
    pub(crate) lease: Option<(Incarnation, Uptime)>,
}

impl View {
    pub(crate) fn shards(&self) -> u8 {
        self.metadata.shards.len() as u8
    }
}

/// What the data plane tells the control plane.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub(crate) intent: Intent,
    pub(crate) is_serving: bool,
    /// It is draining, and has no connection, request or replica left.
    pub(crate) is_drained: bool,
    pub(crate) connections: u64,
    pub(crate) leads: Vec<LeaderReport>,
}

impl Health {
    /// The health of a data plane that has stopped.
    pub fn stopped() -> Self {
        Self { intent: Intent::Stopped, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Intent {
    #[default]
    Serve,
    /// It is handing over its shards.
    Stop,
    /// It needs its lease no more.
    Stopped,
}

/// A shard, as its leader sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LeaderReport {
    pub(crate) shard: ShardId,
    pub(crate) applied: LogPosition,
    /// `None` until a majority has stored the last change.
    pub(crate) config: Option<GroupConfig>,
    /// How many entries each node lacks, or `None` if it waits for a snapshot.
    pub(crate) lags: Vec<(NodeId, Option<u64>)>,
    /// How much of the snapshot in transfer has been sent.
    pub(crate) copied_bytes: u64,
}
