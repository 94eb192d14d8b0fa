//! An entry of a shard's log, and the batches of commands that it is made of.

use bytes::Bytes;

use super::command::Command;
use crate::disk::Family;
use crate::error::StoreError;
use crate::format::encode_into;
use crate::ids::{Incarnation, ShardId};
use crate::message::Message;
use crate::time::Timestamp;

const COMMANDS: u8 = 0;

const HEADER_LEN: usize = 17;

/// Commands that are applied at one time.
#[derive(Debug, Default)]
pub struct LogEntry {
    pub(crate) now: Timestamp,
    /// Every replica of the shard holds the entries up to this one.
    pub replicated: u64,
    pub(crate) commands: Vec<Command>,
    pub(crate) stored_len: usize,
}

/// An entry or a batch in the form in which it is stored and sent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EntryBytes {
    pub bytes: Bytes,
    /// The large messages of its commands, in order. They are left out of `bytes`, so that entries
    /// can share them.
    pub bodies: Vec<Message>,
}

/// Commands from one proposer to one shard.
#[derive(Debug)]
pub struct Batch {
    pub shard: ShardId,
    /// Counts the batches from that proposer to that shard, from 1.
    pub number: u64,
    pub(crate) commands: Vec<Command>,
    /// Roughly its encoded length.
    pub(crate) bytes: usize,
}

impl Batch {
    /// Appends the batch to an entry, or makes the form in which it travels.
    pub fn encode_into(&self, incarnation: Incarnation, bytes: &mut Vec<u8>) {
        bytes.reserve(self.bytes);
        encode_into(&Command::From(incarnation, self.number), bytes);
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
        self.encode_into(Incarnation::ALONE, &mut value);
        self.commands.insert(0, Command::From(Incarnation::ALONE, self.number));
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
