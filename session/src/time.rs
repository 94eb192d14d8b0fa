//! The time, as whoever drives a worker tells it.

use std::time::Duration;

use keelmq_storage::time::Timestamp;

/// The time since the node started. Nothing sets it, so deadlines are given in it.
pub type Uptime = Duration;

/// One moment, by both of a node's clocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub uptime: Uptime,
    /// The broker's time, by which messages expire. The nodes of a cluster agree on it.
    pub timestamp: Timestamp,
}

/// The first of these deadlines. `None` stands for no deadline.
pub(crate) fn earliest<const N: usize>(deadlines: [Option<Uptime>; N]) -> Option<Uptime> {
    deadlines.into_iter().flatten().min()
}
