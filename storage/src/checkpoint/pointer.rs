//! The small value that stands under a key in place of a message, and the keys that go with it.
//!
//! | Column | Key | Value |
//! |---|---|---|
//! | `messages`, `retained` | as it was put | 0xff, a body's number, its length, its id if any |
//! | `bodies` | a body's number | the value that was put |
//! | `holders` | a body's id | its number, and how many pointers it has |
//! | `holders` | (empty) | how many numbers have been given out |
//!
//! Numbers are big-endian. A body never changes while any pointer has its number.

use crate::disk::Family;
use crate::message::BodyId;

/// No message and no count of references of format 1 begins with this and is as long as a pointer.
const TAG: u8 = 0xff;

pub(super) const NUMBERED_KEY: &[u8] = b"";

/// The families in which a value may be a pointer.
pub(super) const FAMILIES: [Family; 2] = [Family::Messages, Family::Retained];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Pointer {
    pub(super) number: BodyNumber,
    pub(super) len: u32,
    /// Without one, this is the body's only pointer.
    pub(super) id: Option<BodyId>,
}

impl Pointer {
    pub(super) fn decode(value: &[u8]) -> Option<Self> {
        let (number, rest) = value.strip_prefix(&[TAG])?.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let id = match rest.as_chunks() {
            ([], []) => None,
            (&[origin, number], []) => Some(BodyId {
                origin: u64::from_be_bytes(origin),
                number: u64::from_be_bytes(number),
            }),
            _ => return None,
        };
        let number = BodyNumber(u64::from_be_bytes(*number));
        Some(Self { number, len: u32::from_be_bytes(*len), id })
    }

    pub(super) fn encode(self) -> Vec<u8> {
        let id = self.id.map(holders_key).unwrap_or_default();
        [&[TAG][..], &self.number.key(), &self.len.to_be_bytes(), &id].concat()
    }
}

/// Names a body on this node. Those that are [ingested](super::ingestion) have the top bit set, so
/// that a table of logged bodies does not span theirs and draw them into its compaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BodyNumber(u64);

impl BodyNumber {
    const INGESTED: u64 = 1 << 63;

    /// The number that follows `numbered` earlier ones.
    pub(super) fn after(numbered: u64, is_ingested: bool) -> Self {
        Self(if is_ingested { numbered | Self::INGESTED } else { numbered })
    }

    /// How many numbers had been given out once this one was.
    pub(super) fn numbered(self) -> u64 {
        (self.0 & !Self::INGESTED) + 1
    }

    pub(super) fn from_key(key: &[u8]) -> Option<Self> {
        Some(Self(u64::from_be_bytes(key.try_into().ok()?)))
    }

    pub(super) fn key(self) -> [u8; 8] {
        self.0.to_be_bytes()
    }
}

/// A shared body.
#[derive(Clone, Copy)]
pub(super) struct Holders {
    pub(super) number: BodyNumber,
    pub(super) count: u64,
}

impl Holders {
    pub(super) fn decode(value: &[u8]) -> Option<Self> {
        let (number, count) = value.split_at_checked(8)?;
        let count = u64::from_be_bytes(count.try_into().ok()?);
        Some(Self { number: BodyNumber::from_key(number)?, count })
    }

    pub(super) fn encode(self) -> Vec<u8> {
        [self.number.key(), self.count.to_be_bytes()].concat()
    }
}

pub(super) fn holders_key(id: BodyId) -> Vec<u8> {
    [id.origin.to_be_bytes(), id.number.to_be_bytes()].concat()
}
