//! An entry of a shard's log, and the batches of commands that it is made of.

use super::command::Command;
use crate::disk::Family;
use crate::encoding::{Encoded, Encoder};
use crate::error::StoreError;
use crate::ids::ShardId;
use crate::time::Timestamp;

const COMMANDS: u8 = 0;

/// What most commands take when they are encoded, with a small message.
const USUAL_COMMAND_BYTES: usize = 160;

/// Commands that are applied at one time.
#[derive(Debug, Default)]
pub struct LogEntry {
    pub(crate) now: Timestamp,
    /// Every replica of the shard holds the entries up to this one.
    pub replicated: u64,
    pub(crate) commands: Vec<Command>,
}

/// Commands from one proposer to one shard.
#[derive(Debug)]
pub struct Batch {
    pub shard: ShardId,
    /// Counts the batches from that proposer to that shard, from 1.
    pub number: u64,
    /// Whether anyone waits for it. If not, it may linger, to share a commit with later ones.
    pub is_urgent: bool,
    /// The weight of its commands.
    pub bytes: usize,
    /// The first is a [`Command::From`].
    pub(crate) commands: Vec<Command>,
}

impl Batch {
    /// Appends the batch to an entry, or makes the form in which it travels.
    pub fn encode_into(&self, encoder: &mut Encoder) {
        encoder.reserve(self.bytes.min(self.commands.len() * USUAL_COMMAND_BYTES));
        encoder.push_all(&self.commands);
    }

    pub fn decode(shard: ShardId, encoded: &Encoded) -> Option<Self> {
        let commands = encoded.decode().ok()?;
        let Some(&Command::From(_, number)) = commands.first() else { return None };
        Some(Self { shard, number, is_urgent: true, bytes: encoded.weight(), commands })
    }

    /// Takes out what clients have published. The batch keeps its number, so the later ones still
    /// follow it.
    pub fn withdraw_publishes(&mut self) {
        self.commands.retain(|command| !matches!(command, Command::Store(_)));
    }

    /// For a node that is alone: an entry with this batch only, encoded and decoded.
    pub(crate) fn into_entry(self, now: Timestamp) -> (Encoded, LogEntry) {
        let mut encoder = LogEntry::begin(now, 0);
        self.encode_into(&mut encoder);
        (encoder.finish(), LogEntry { now, replicated: 0, commands: self.commands })
    }
}

impl LogEntry {
    /// The start of an encoded entry. Batches follow.
    pub fn begin(now: Timestamp, replicated: u64) -> Encoder {
        Encoder::after([&[COMMANDS][..], &now.0.to_le_bytes(), &replicated.to_le_bytes()].concat())
    }

    pub fn decode(encoded: &Encoded) -> Result<Self, StoreError> {
        let Some((&COMMANDS, rest)) = encoded.bytes.split_first() else {
            return Ok(Self::default());
        };
        let entry = rest.split_first_chunk().and_then(|(now, rest)| {
            let (replicated, rest) = rest.split_first_chunk()?;
            let (now, replicated) = (u64::from_le_bytes(*now), u64::from_le_bytes(*replicated));
            Some(Self {
                now: Timestamp(now),
                replicated,
                commands: encoded.decode_part(rest).ok()?,
            })
        });
        entry.ok_or_else(|| StoreError::inconsistent(Family::Log, "an entry cannot be decoded"))
    }
}
