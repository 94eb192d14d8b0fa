//! The names of clusters and nodes.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Made at random by the node that founds the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClusterId(pub(crate) u64);

/// Made at random for each data folder, so a node that lost its disk is a new node. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId(pub(crate) u64);

/// A host name or an IP address, and a port.
pub type Address = Arc<str>;

/// The monotonic time since the node started. Leases and elections go by it.
pub type Uptime = Duration;

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
