//! Gives the two planes real threads, sockets and clocks.

mod cluster;
mod control_driver;
mod data_driver;
mod inquiry;
mod mailbox;
mod net;
mod seed;

pub use self::cluster::{Access, Cluster, ClusterThreads};
pub use self::inquiry::{Inquiries, Inquiry, Silence};
