//! How a node takes part in its cluster, and the times that follow from that.

use std::time::Duration;

use crate::ids::{Address, Uptime};

#[derive(Clone, Debug)]
pub struct Settings {
    pub name: String,
    /// Where the other nodes reach this one.
    pub address: Address,
    /// The nodes of one zone may fail together. A node without one is a zone of its own.
    pub zone: Option<String>,
    /// Whether the data folder has had damaged data set aside. An empty node then founds no cluster.
    pub has_lost_data: bool,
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

    /// The next tick after `now`. All parts of a node tick together, so that they share their frames.
    pub(crate) fn tick_after(&self, now: Uptime) -> Uptime {
        let tick = self.tick();
        now + tick - Duration::from_nanos((now.as_nanos() % tick.as_nanos()) as u64)
    }

    /// How long a node keeps its connections after its lease has run out.
    pub(crate) fn grace(&self) -> Duration {
        self.failure_timeout * 3
    }

    /// How long a lane, or its disk, may hang before the node gives up its lease, if the others can
    /// do without it. They are serving again within twice the timeout.
    pub(crate) fn hang_limit(&self) -> Duration {
        self.failure_timeout * 4 / 3
    }

    /// The same if they cannot.
    pub(crate) fn max_stall(&self) -> Duration {
        self.failure_timeout * 6
    }
}
