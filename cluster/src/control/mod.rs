//! The control plane: who is in the cluster, who holds a lease, and where the shards belong.
//!
//! It runs apart from the data plane, so that a long commit does not cost the node its lease. It
//! has no thread and no socket, and is told the time. Start at `plane`.
//!
//! A new node finds its cluster through `discovery`, and follows the `metadata_group`. It then
//! sends regular `reports`, which also ask for its `lease`. The leader of the metadata group runs
//! the `controller`, which grants the leases and places the shards.

mod controller;
mod discovery;
mod gossip;
mod lease;
mod local_node;
mod message;
mod metadata_group;
mod plane;
mod readiness;
mod reports;
mod status;
mod time;

pub use self::discovery::Seeds;

pub use self::message::Order;
pub use self::plane::Control;
pub use self::status::{DiskStatus, NodeStatus, ReplicaStatus, ShardStatus, Status};
pub use self::time::Moment;
