//! A shard's log. Entries are numbered from 1, and each is the value of one key.
//!
//! An entry of commands is a zero byte, the time and the index up to which all copies hold the log
//! (8 bytes each, little-endian), and then batches. Any other entry belongs to replication, and
//! changes nothing in the shard.

use std::ops::Range;

use crate::disk::{Disk, Family, Scan, Write};
use crate::format::{self, encode_into};
use crate::shard::Command;
use crate::{Origin, ShardId, StoreError, Timestamp};

const COMMANDS: u8 = 0;
const HEADER_LEN: usize = 17;

/// Commands that are applied at one time.
#[derive(Debug, Default)]
pub struct LogEntry {
    pub(crate) now: Timestamp,
    /// Every copy of the shard holds the entries up to this one.
    pub replicated: u64,
    pub(crate) commands: Vec<Command>,
    pub(crate) stored_len: usize,
}

/// Commands from one desk to one shard.
#[derive(Debug)]
pub struct Batch {
    pub shard: ShardId,
    /// Counts the batches from that desk to that shard, from 1.
    pub number: u64,
    pub(crate) commands: Vec<Command>,
    /// Roughly its encoded length.
    pub(crate) bytes: usize,
}

impl Batch {
    /// Appends the batch to an entry, or makes the form in which it travels.
    pub fn encode_into(&self, origin: Origin, bytes: &mut Vec<u8>) {
        bytes.reserve(self.bytes);
        encode_into(&Command::From(origin, self.number), bytes);
        self.commands.iter().for_each(|command| encode_into(command, bytes));
    }

    pub fn decode(shard: ShardId, bytes: &[u8]) -> Option<Self> {
        let (Command::From(_, number), rest) = postcard::take_from_bytes(bytes).ok()? else {
            return None;
        };
        Some(Self { shard, number, commands: decode_commands(rest)?, bytes: bytes.len() })
    }

    /// For a node that is alone: an entry with this batch only, encoded and decoded.
    pub(crate) fn into_entry(mut self, now: Timestamp) -> (Vec<u8>, LogEntry) {
        let mut value = LogEntry::header(now, 0);
        self.encode_into(Origin::ALONE, &mut value);
        self.commands.insert(0, Command::From(Origin::ALONE, self.number));
        let entry =
            LogEntry { now, replicated: 0, commands: self.commands, stored_len: value.len() };
        (value, entry)
    }
}

impl LogEntry {
    /// The start of an encoded entry.
    pub fn header(now: Timestamp, replicated: u64) -> Vec<u8> {
        [&[COMMANDS][..], &now.0.to_le_bytes(), &replicated.to_le_bytes()].concat()
    }

    pub fn decode(value: &[u8]) -> Result<Self, StoreError> {
        // Even an entry without commands leaves the shard's header to be checkpointed.
        let empty = Self { stored_len: value.len().max(HEADER_LEN), ..Self::default() };
        let Some((&COMMANDS, rest)) = value.split_first() else { return Ok(empty) };
        let entry = rest.split_first_chunk().and_then(|(now, rest)| {
            let (replicated, rest) = rest.split_first_chunk()?;
            let (now, replicated) = (u64::from_le_bytes(*now), u64::from_le_bytes(*replicated));
            Some(Self {
                now: Timestamp(now),
                replicated,
                commands: decode_commands(rest)?,
                ..empty
            })
        });
        entry.ok_or_else(|| StoreError::inconsistent(Family::Log, "an entry cannot be decoded"))
    }
}

fn decode_commands(mut bytes: &[u8]) -> Option<Vec<Command>> {
    let mut commands = Vec::new();
    while !bytes.is_empty() {
        let (command, rest) = postcard::take_from_bytes(bytes).ok()?;
        commands.push(command);
        bytes = rest;
    }
    Some(commands)
}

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
    Write::Put { family: Family::Log, key: key(shard, index), value }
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
