//! Queues that belong to no client: a group's jobs, a stream's history, and lists of dead letters.
//!
//! The members of a backlog are sessions in any shard. The backlog assigns them entries, a window
//! at a time, and they report what became of each. Both directions are a
//! [`ShardMessage`](crate::log::ShardMessage) that travels through the outbox.
//!
//! `table` holds a shard's backlogs, and each is a `group` or a `stream`. `steps` gives them their
//! turns. The member's side is in `session/memberships.rs` and `session/assignments.rs`.

mod context;
mod dead_letter;
mod dead_letter_list;
mod group;
mod state;
mod steps;
mod stored;
mod stream;
mod table;

pub(crate) use self::dead_letter::{BridgeDeadLetterHeader, GroupDeadLetterHeader};
pub(crate) use self::state::{Backlog, Role};
pub(crate) use self::steps::Stalled;
pub(crate) use self::stored::{Part, StoredBacklog};
pub(crate) use self::table::Backlogs;
