//! Runs the shards of a node: the commit thread, its synced writes, and the engine of a lone node.

mod commit_thread;
mod committer;
mod engine;

pub use self::commit_thread::{CommitThread, Machine, Store};
pub use self::committer::Committer;
pub use self::engine::{Engine, Settings};
