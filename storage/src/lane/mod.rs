//! A lane owns some of a node's shards. It logs their batches, applies them, and checkpoints them,
//! and never waits for a write.
//!
//! A lone node and a node of a cluster run the same lanes, with another [`Replication`]: `solo`
//! here, or Raft in the cluster's crate. Start at `turn`.

mod checkpoints;
mod context;
mod outgoing;
mod replication;
mod solo;
mod turn;

pub use self::context::LaneContext;
pub use self::outgoing::Outgoing;
pub use self::replication::Replication;
pub use self::solo::Solo;
pub use self::turn::{Lane, wind_down};
