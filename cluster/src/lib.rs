//! Makes one broker of many nodes.
//!
//! | Concern | Mechanism | Module |
//! |---|---|---|
//! | Who is there | SWIM gossip, which never decides anything | `control::gossip` |
//! | Members, leases and placement | One small Raft group, the council | `control`, `roster` |
//! | Sessions, queues and retained messages | One Raft group for each shard | `data`, `consensus` |
//! | Who wants which topics | Versioned ledgers, pushed and pulled | `data::routes` |
//! | Questions between brokers | One frame each way, with a timeout | `inquiry` |
//! | Transport | One TCP port, with TLS from a shared secret | `net` |
//!
//! [`Control`] and [`Data`] have no thread, socket or clock, so a simulation can run them.
//! [`Cluster`] gives them real ones.

mod consensus;
mod control;
mod data;
mod error;
mod frame;
mod ids;
mod inquiry;
mod net;
mod node;
mod placement;
mod record;
mod recovery;
mod roster;
mod settings;

pub use control::{
    Control, CopyStatus, Health, Moment, NodeStatus, Order, Seeds, ShardStatus, Status, View,
    identify,
};
pub use data::Data;
pub use error::ClusterError;
pub use frame::{Network, Plane, Urgency};
pub use ids::{Address, ClusterId, NodeId, Uptime};
pub use inquiry::{Inquiries, Inquiry, Silence};
pub use node::{Access, Cluster, ClusterThreads};
pub use recovery::{Fate, Recovery};
pub use roster::Standing;
pub use settings::Settings;
