//! Everything that KeelMQ stores: the shard state machines, their logs and the commit thread.
//!
//! A node's [`proposer`] turns each [`request`] into commands for the shards that it concerns. Once
//! the commands are committed to a shard's [`log`], its [`replica`] applies them, and only then is
//! the request answered. Now and then a shard's state is written to the [`checkpoint`] database, so
//! that its log can be trimmed.
//!
//! The [`store`] runs all of this on one thread. On a lone node its engine joins the proposer to
//! the replicas directly. A cluster puts a network between them.
//!
//! Start at `store/engine.rs`, which shows a whole commit. `docs/architecture.md` explains the
//! terms, and follows a message through these modules.

#![warn(unreachable_pub)]

// The write path, from a request to the disk.
pub mod checkpoint;
pub mod disk;
pub mod journal;
pub mod log;
pub mod proposer;
pub mod replica;
mod shard;
pub mod store;

// What is done to a store as a whole.
pub mod backup;
pub mod repair;

// The values that pass between the broker, the proposers and the shards.
pub mod admin;
pub mod bodies;
pub mod bridge;
pub mod cluster;
pub mod drops;
pub mod identity;
pub mod ids;
pub mod message;
pub mod notice;
pub mod policy;
pub mod query;
pub mod request;
pub mod route;
pub mod session;
pub mod time;

mod error;
mod format;
mod snapshot;

pub use self::error::StoreError;
pub use self::format::CLUSTER_KEY;
