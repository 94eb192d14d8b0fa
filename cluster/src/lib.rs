//! Makes one broker of many nodes.
//!
//! | Concern | Mechanism | Module |
//! |---|---|---|
//! | Who is there | SWIM gossip, which never decides anything | `control::gossip` |
//! | Members, leases and placement | The metadata group, which runs Raft | `control`, `metadata` |
//! | Sessions, queues and retained messages | One Raft group for each shard | `data`, `consensus` |
//! | A node that has lost data | It finds out, or its peers do, and it doubts | `start`, `witness`, `consensus::doubt` |
//! | Who wants which topics | Versioned route sets, pushed and pulled | `data::routes` |
//! | Questions between brokers | One frame each way, with a timeout | `runtime::rpc` |
//! | Transport | One TCP port, with TLS from a shared secret | `runtime::net` |
//!
//! [`Control`] and [`Data`] have no thread, socket or clock, so a simulation can run them.
//! [`Cluster`] gives them real ones. Start at `data` to follow a message, and at `control` to see
//! how a node joins and gets its lease. `docs/architecture.md` explains the terms.

#![warn(unreachable_pub)]

mod consensus;
mod control;
mod data;
mod error;
mod frame;
mod ids;
mod metadata;
mod placement;
mod record;
mod recovery;
mod runtime;
mod settings;
mod start;
mod view;
mod witness;

pub use control::{
    Control, DiskStatus, Moment, NodeStatus, Order, ReplicaStatus, Seeds, ShardStatus, Status,
};
pub use data::{Comparison, Data, Exchange, Hub, Replicated};
pub use error::ClusterError;
pub use frame::{Network, Plane, Priority};
pub use ids::{Address, ClusterId, NodeId, Uptime};
pub use metadata::Standing;
pub use recovery::{Recovery, RecoveryOutcome};
pub use runtime::{Access, Cluster, ClusterThreads, NoAnswer, RpcCall, RpcEndpoint};
pub use settings::Settings;
pub use start::{Owner, identify};
pub use view::{Health, HealthUpdate, View};
pub use witness::Witness;
