//! Gives the two planes real threads, sockets and clocks.
//!
//! Start at `cluster`, which starts the threads. `control_driver` and `data_driver` run the planes,
//! `net` carries their frames, and `mailbox` is how those three reach each other.

mod cluster;
mod control_driver;
mod hub_driver;
mod net;
mod rpc;
mod seed;

pub use self::cluster::{Access, Cluster, ClusterThreads};
pub use self::rpc::{NoAnswer, RpcCall, RpcEndpoint};
