//! A node's store: what its threads share, and how they hand each other work.
//!
//! ```text
//! worker --- batches ---> lane --- records ---> journal writer
//!    ^                     |  \
//!    +------ notices ------+   +-- checkpoints --> checkpoint writer
//! ```
//!
//! Each worker and each [`lane`](crate::lane) reaches the shards through a [`StoreClient`]. All of
//! these parts have a `step` and are told the time, so a simulation can run them. `threads` gives
//! them real threads.

mod checkpoint_writer;
mod client;
mod completion;
mod handle;
mod inbox;
mod journal_writer;
mod mail;
mod space;
mod storage;
mod threads;

pub use self::checkpoint_writer::{Checkpoint, CheckpointWriter};
pub use self::client::StoreClient;
pub use self::completion::Completion;
pub use self::handle::{Settings, Store};
pub use self::inbox::Inbox;
pub(crate) use self::journal_writer::clock_record;
pub use self::journal_writer::{Appended, JournalWriter};
pub(crate) use self::mail::LaneInput;
pub use self::mail::{FlushScope, Flushes, ProposerInput, ProposerMail, ShardRequest};
pub use self::space::{ReplicaSpace, Space, SpaceLevel};
pub use self::storage::{Storage, Workload};
pub use self::threads::StoreThreads;
pub use crate::proposer::WaitId;
