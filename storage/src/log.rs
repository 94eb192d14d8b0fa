//! A shard's log. One entry holds the commands of one commit, under one key.

use crate::disk::{Disk, Family, Scan, Write};
use crate::format::{self, encode_into};
use crate::shard::Command;
use crate::{ShardId, StoreError, Timestamp};

/// The time and the index of the first command, little-endian.
const HEADER_LEN: usize = 16;

/// Commands that are applied at one time.
#[derive(Debug, Default)]
pub(crate) struct LogEntry {
    pub(crate) now: Timestamp,
    /// Commands are numbered from 1 without gaps, across entries.
    pub(crate) first_index: u64,
    pub(crate) commands: Vec<Command>,
    pub(crate) stored_len: usize,
}

/// The commands that wait for the next commit, already encoded.
#[derive(Debug, Default)]
pub(crate) struct Proposals {
    commands: Vec<Command>,
    encoded: Vec<u8>,
    /// The sizes of the last entry, as a guess at the next.
    last_count: usize,
    last_len: usize,
}

impl Proposals {
    /// Returns how many bytes the command adds to the log.
    pub(crate) fn push(&mut self, command: Command) -> usize {
        if self.commands.is_empty() {
            self.commands.reserve(self.last_count);
            self.encoded.reserve(self.last_len);
            self.encoded.resize(HEADER_LEN, 0);
        }
        let before = self.encoded.len();
        encode_into(&command, &mut self.encoded);
        self.commands.push(command);
        self.encoded.len() - before
    }

    /// Makes the waiting commands the entry that follows `last_index`.
    pub(crate) fn seal(
        &mut self,
        shard: ShardId,
        last_index: u64,
        now: Timestamp,
    ) -> Option<(Write, LogEntry)> {
        if self.commands.is_empty() {
            return None;
        }
        let commands = std::mem::take(&mut self.commands);
        let mut value = std::mem::take(&mut self.encoded);
        (self.last_count, self.last_len) = (commands.len(), value.len().min(1 << 20));
        let first_index = last_index + 1;
        value[..8].copy_from_slice(&now.0.to_le_bytes());
        value[8..HEADER_LEN].copy_from_slice(&first_index.to_le_bytes());
        let key = format::key(shard, &[last_index + commands.len() as u64], &[]);
        let entry = LogEntry { now, first_index, commands, stored_len: value.len() };
        Some((Write::Put { family: Family::Log, key, value }, entry))
    }
}

/// Reads the next few entries that hold commands after `index`.
pub(crate) fn read_after(
    disk: &dyn Disk,
    shard: ShardId,
    index: u64,
) -> Result<Vec<LogEntry>, StoreError> {
    let (mut entries, mut len) = (Vec::new(), 0);
    let from = format::key(shard, &[index + 1], &[]);
    disk.scan(Family::Log, &from, &format::end_of(shard), &mut |_, value| {
        entries.push(decode(value));
        len += value.len();
        if len < 1 << 20 { Scan::Next } else { Scan::Stop }
    })?;
    let entries: Option<Vec<LogEntry>> = entries.into_iter().collect();
    entries.ok_or_else(|| StoreError::inconsistent(Family::Log, "an entry cannot be decoded"))
}

/// Deletes the entries that hold no command after `index`.
pub(crate) fn trim(shard: ShardId, index: u64) -> Write {
    Write::DeleteRange {
        family: Family::Log,
        from: format::key(shard, &[0], &[]),
        until: format::key(shard, &[index + 1], &[]),
    }
}

pub(crate) fn decode(value: &[u8]) -> Option<LogEntry> {
    let (now, rest) = value.split_first_chunk()?;
    let (first_index, mut rest) = rest.split_first_chunk()?;
    let mut commands = Vec::new();
    while !rest.is_empty() {
        let (command, after) = postcard::take_from_bytes(rest).ok()?;
        commands.push(command);
        rest = after;
    }
    Some(LogEntry {
        now: Timestamp(u64::from_le_bytes(*now)),
        first_index: u64::from_le_bytes(*first_index),
        commands,
        stored_len: value.len(),
    })
}
