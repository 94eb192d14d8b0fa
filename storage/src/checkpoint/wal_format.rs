//! A reader for RocksDB's log format that tells a torn end from damage.
//!
//! None of RocksDB's recovery modes does. `TolerateCorruptedTailRecords` refuses garbage at the
//! end, yet skips a zeroed block, or all that follows a bad length in the last one.
//! `PointInTime` drops everything after the first fault, and `AbsoluteConsistency` refuses any.
//!
//! A file is a series of 32 KiB blocks. A record is cut into fragments that stay within a block,
//! each behind a header: a masked CRC-32C, a 16-bit length and a type.

use std::ops::Range;

const BLOCK_BYTES: usize = 32 << 10;
const HEADER_BYTES: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Contents {
    /// A write-ahead log: each record begins with a sequence number and a count of its changes.
    Batches,
    /// A `MANIFEST`.
    Edits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    Intact,
    /// No record begins after the first fault, as when a write is cut short.
    Torn {
        intact_bytes: usize,
    },
    /// A record begins after the first fault, so what is missing had been written in full.
    Damaged {
        intact_bytes: usize,
    },
}

/// Shows `visit` every whole record of `file` in order, those after a fault included.
pub(super) fn read(file: &[u8], contents: Contents, mut visit: impl FnMut(&[u8])) -> Condition {
    let (mut at, mut intact_bytes) = (0, 0);
    let (mut has_fault, mut is_damaged) = (false, false);
    let mut record: Option<Vec<u8>> = None;
    let mut previous: Option<Position> = None;
    while at < file.len() {
        let room = BLOCK_BYTES - at % BLOCK_BYTES;
        if room < HEADER_BYTES {
            at += room;
            continue;
        }
        let fragment = Fragment::parse(&file[at..file.len().min(at + room)])
            .filter(|it| !has_fault || previous.is_none_or(|last| last.may_precede(it, at)));
        let Some(fragment) = fragment else {
            (has_fault, record) = (true, None);
            at += 1;
            continue;
        };
        at += HEADER_BYTES + fragment.payload.len();
        has_fault |= fragment.is_first == record.is_some();
        if fragment.is_first {
            is_damaged |= has_fault;
            record = Some(Vec::new());
        }
        if let Some(record) = &mut record {
            record.extend_from_slice(fragment.payload);
        }
        if let Some(whole) = record.take_if(|_| fragment.is_last) {
            visit(&whole);
            let sequence = sequence(&whole).filter(|_| contents == Contents::Batches);
            previous = sequence.map(|sequence| Position { sequence, offset: at - whole.len() });
            intact_bytes = if has_fault { intact_bytes } else { at };
        }
    }
    if is_damaged {
        Condition::Damaged { intact_bytes }
    } else if intact_bytes < file.len() {
        Condition::Torn { intact_bytes }
    } else {
        Condition::Intact
    }
}

/// The sequence number of the first change in a batch.
pub(super) fn sequence(batch: &[u8]) -> Option<u64> {
    batch.first_chunk().copied().map(u64::from_le_bytes)
}

/// The sequence numbers of all the changes in a batch.
pub(super) fn sequences(batch: &[u8]) -> Option<Range<u64>> {
    let (first, count) = (sequence(batch)?, batch.get(8..)?.first_chunk()?);
    Some(first..first.saturating_add(u32::from_le_bytes(*count).into()))
}

struct Fragment<'a> {
    is_first: bool,
    is_last: bool,
    payload: &'a [u8],
}

impl<'a> Fragment<'a> {
    fn parse(rest_of_block: &'a [u8]) -> Option<Self> {
        let (&checksum, rest) = rest_of_block.split_first_chunk()?;
        let (&length, rest) = rest.split_first_chunk()?;
        let covered = rest.get(..=usize::from(u16::from_le_bytes(length)))?;
        let (is_first, is_last) = match covered[0] {
            1 => (true, true),
            2 => (true, false),
            3 => (false, false),
            4 => (false, true),
            _ => return None,
        };
        let masked = crc32c::crc32c(covered).rotate_right(15).wrapping_add(0xa282_ead8);
        let fragment = Self { is_first, is_last, payload: &covered[1..] };
        (masked == u32::from_le_bytes(checksum)).then_some(fragment)
    }
}

/// Where a batch stands in the order of changes, and in the file.
#[derive(Clone, Copy)]
struct Position {
    sequence: u64,
    offset: usize,
}

impl Position {
    /// Whether `fragment` can belong to this log, rather than to a log that a client published
    /// inside a torn batch. Every change takes a sequence number and at least a byte.
    fn may_precede(self, fragment: &Fragment, offset: usize) -> bool {
        let possible = self.sequence..=self.sequence.saturating_add((offset - self.offset) as u64);
        !fragment.is_first || sequence(fragment.payload).is_none_or(|it| possible.contains(&it))
    }
}
