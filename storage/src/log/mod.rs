//! A shard's log. Entries are numbered from 1, and are kept in the node's journal.
//!
//! An entry of commands is a zero byte, the time and the index up to which all replicas hold the
//! log (8 bytes each, little-endian), and then batches. Any other entry belongs to replication, and
//! changes nothing in the shard.
//!
//! `command` lists all that can happen to a shard, and `shard/apply/` carries those commands out.

mod backlog_name;
mod command;
mod entry;
mod shard_message;

pub(crate) use self::backlog_name::{BacklogKind, BacklogName};
pub(crate) use self::command::{Command, OutboxEntry, OutboxSeq, SessionCommand, Subject, Timer};
pub use self::entry::{Batch, LogEntry};
pub(crate) use self::shard_message::{
    Amount, Assigner, AssignmentBatch, DownShards, Member, MemberConnection, MemberId, Outcome,
    ShardMessage,
};
