//! How a node takes part in its cluster, and the times that follow from that.

use std::time::Duration;

use crate::ids::Address;

#[derive(Clone, Debug)]
pub struct Settings {
    pub name: String,
    /// Where the other nodes reach this one.
    pub address: Address,
    /// How many nodes found the cluster.
    pub expect: u8,
    pub replicas: u8,
    /// The length of a lease. Elections take between one and two thirds of it.
    pub failure_timeout: Duration,
    /// How long a node may be down before its replicas are made anew elsewhere.
    pub replace_after: Duration,
    pub store: keelmq_storage::store::Settings,
}

impl Settings {
    pub(crate) fn tick(&self) -> Duration {
        self.failure_timeout / 15
    }

    /// How long a node keeps its connections after its lease has run out.
    pub(crate) fn grace(&self) -> Duration {
        self.failure_timeout * 3
    }

    /// How long the commit thread may hang before the node gives up its lease.
    pub(crate) fn max_stall(&self) -> Duration {
        self.failure_timeout * 6
    }
}
