//! Records as they are stored: a byte for the kind, and then little-endian fields.
//!
//! | Kind | Fields |
//! |---|---|
//! | Entry | shard (1), index (8), term (8), position of its oldest body (8), number of bodies (4), a [`BodyRef`] for each (32), bytes |
//! | Body | a message in its stored form |
//! | Clear | shard (1) |
//! | Value | whether it is set (1), length of the key (4), key, value |

use bytes::{Buf, BufMut, Bytes};

use crate::ids::ShardId;
use crate::message::BodyId;

const ENTRY: u8 = 1;
pub(super) const BODY: u8 = 2;
const CLEAR: u8 = 3;
const VALUE: u8 = 4;

pub(super) const ENTRY_HEADER_LEN: usize = 30;
const BODY_REF_LEN: usize = 32;

/// What a record does to the index.
#[derive(Debug)]
pub(super) enum Change {
    Entry(ShardId, Slot),
    Clear(ShardId),
    Value(Vec<u8>, Option<Bytes>),
    /// New places for a shard's entries. They are stored as plain entries.
    Moved(ShardId, Vec<Slot>),
}

/// Where an entry is.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub(super) index: u64,
    pub(super) position: u64,
    /// The position of its oldest body, or else its own.
    pub(super) oldest: u64,
    /// Of its bytes alone.
    pub(super) len: usize,
}

/// Where a body is. A reader that holds the message with this id need not look.
#[derive(Clone, Copy, Debug)]
pub(super) struct BodyRef {
    pub(super) position: u64,
    pub(super) len: u64,
    pub(super) id: Option<BodyId>,
}

pub(super) struct EntryHeader {
    pub(super) shard: ShardId,
    pub(super) index: u64,
    pub(super) term: u64,
    oldest_body: u64,
    bodies: usize,
}

impl Change {
    /// How much [`Self::decode`] needs of a record that starts with `kind`.
    pub(super) fn needed_len(kind: u8) -> usize {
        if kind == VALUE { usize::MAX } else { ENTRY_HEADER_LEN }
    }

    /// Decodes the start of a record of `len` bytes. A body changes nothing.
    pub(super) fn decode(start: &[u8], position: u64, len: usize) -> Option<Option<Self>> {
        Some(Some(match *start {
            [BODY, ..] => return Some(None),
            [CLEAR, shard] => Self::Clear(ShardId(shard)),
            [VALUE, is_set, ref rest @ ..] => {
                let (key_len, rest) = rest.split_first_chunk()?;
                let (key, value) = rest.split_at_checked(u32::from_le_bytes(*key_len) as usize)?;
                Self::Value(key.into(), (is_set != 0).then(|| Bytes::copy_from_slice(value)))
            }
            _ => {
                let header = EntryHeader::decode(start)?;
                Self::Entry(header.shard, header.slot(position, len.checked_sub(header.len())?))
            }
        }))
    }
}

impl EntryHeader {
    pub(super) fn new(shard: ShardId, index: u64, term: u64, bodies: &[BodyRef]) -> Self {
        let oldest_body = bodies.iter().map(|body| body.position).min().unwrap_or(u64::MAX);
        Self { shard, index, term, oldest_body, bodies: bodies.len() }
    }

    pub(super) fn encode(&self, bodies: &[BodyRef], bytes: &mut Vec<u8>) {
        bytes.put_slice(&[ENTRY, self.shard.0]);
        [self.index, self.term, self.oldest_body].into_iter().for_each(|it| bytes.put_u64_le(it));
        bytes.put_u32_le(self.bodies as u32);
        for &BodyRef { position, len, id } in bodies {
            let BodyId { origin, number } = id.unwrap_or(BodyId { origin: 0, number: 0 });
            [position, len, origin, number].into_iter().for_each(|it| bytes.put_u64_le(it));
        }
    }

    pub(super) fn decode(record: &[u8]) -> Option<Self> {
        let mut rest = record.get(..ENTRY_HEADER_LEN)?.strip_prefix(&[ENTRY])?;
        Some(Self {
            shard: ShardId(rest.get_u8()),
            index: rest.get_u64_le(),
            term: rest.get_u64_le(),
            oldest_body: rest.get_u64_le(),
            bodies: rest.get_u32_le() as usize,
        })
    }

    /// The references in the record that this was decoded from.
    pub(super) fn bodies(&self, record: &[u8]) -> Option<Vec<BodyRef>> {
        let decode = |mut rest: &[u8]| {
            let [position, len, origin, number] = [(); 4].map(|()| rest.get_u64_le());
            BodyRef { position, len, id: (number > 0).then_some(BodyId { origin, number }) }
        };
        Some(record.get(ENTRY_HEADER_LEN..self.len())?.chunks(BODY_REF_LEN).map(decode).collect())
    }

    /// Where the entry's bytes start in its record.
    pub(super) fn len(&self) -> usize {
        self.bodies.saturating_mul(BODY_REF_LEN).saturating_add(ENTRY_HEADER_LEN)
    }

    pub(super) fn slot(&self, position: u64, len: usize) -> Slot {
        Slot { index: self.index, position, oldest: self.oldest_body.min(position), len }
    }
}

pub(super) fn encode_clear(shard: ShardId) -> [u8; 2] {
    [CLEAR, shard.0]
}

/// All of a value's record but the value.
pub(super) fn encode_key(key: &[u8], is_set: bool) -> Vec<u8> {
    [&[VALUE, is_set.into()][..], &(key.len() as u32).to_le_bytes(), key].concat()
}
