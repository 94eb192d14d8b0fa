//! Runs the shards of a node: the commit thread, its synced writes, and the engine of a lone node.
//!
//! Workers submit requests to a [`Store`]. The thread in `commit_thread` passes them to a
//! [`Machine`]: the `engine` on a lone node, or the data plane in a cluster. Both write through the
//! `committer`.

mod commit_thread;
mod committer;
mod engine;

pub use self::commit_thread::{CommitThread, Machine, Store};
pub use self::committer::Committer;
pub use self::engine::{Engine, Settings};
