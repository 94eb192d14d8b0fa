//! A shard's log. Entries are numbered from 1, and each is the value of one key.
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

use std::ops::Range;

pub(crate) use self::backlog_name::{BacklogKind, BacklogName};
pub(crate) use self::command::{Command, OutboxEntry, OutboxSeq, SessionCommand, Subject, Timer};
pub use self::entry::{Batch, EntryBytes, LogEntry};
pub(crate) use self::shard_message::{
    Amount, Assigner, AssignmentBatch, Member, MemberConnection, MemberId, Outcome, ShardMessage,
};
use crate::disk::{Disk, Family, Scan, Write};
use crate::error::StoreError;
use crate::format;
use crate::ids::ShardId;

/// Reads entries from the start of `indexes`, until they pass `max_bytes` or the log ends.
pub fn read(
    disk: &dyn Disk,
    shard: ShardId,
    indexes: Range<u64>,
    max_bytes: usize,
) -> Result<Vec<Vec<u8>>, StoreError> {
    let (mut values, mut bytes, mut has_gap) = (Vec::new(), 0, false);
    let (from, until) = (key(shard, indexes.start), key(shard, indexes.end));
    disk.scan(Family::Log, &from, &until, &mut |found, value| {
        has_gap = found != key(shard, indexes.start + values.len() as u64);
        values.push(value.to_vec());
        bytes += value.len();
        if bytes < max_bytes && !has_gap { Scan::Next } else { Scan::Stop }
    })?;
    if has_gap {
        return Err(StoreError::inconsistent(Family::Log, "entries are missing"));
    }
    Ok(values)
}

pub fn put(shard: ShardId, index: u64, value: Vec<u8>) -> Write {
    Write::Put { family: Family::Log, key: key(shard, index), value: value.into() }
}

/// Deletes the entries up to `index`.
pub fn trim(shard: ShardId, index: u64) -> Write {
    delete(shard, 0..index + 1)
}

pub fn delete(shard: ShardId, indexes: Range<u64>) -> Write {
    let (from, until) = (key(shard, indexes.start), key(shard, indexes.end));
    Write::DeleteRange { family: Family::Log, from, until }
}

fn key(shard: ShardId, index: u64) -> Vec<u8> {
    format::key(shard, &[index], &[])
}
