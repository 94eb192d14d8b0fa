//! Frames and fragments: how records lie in a segment.
//!
//! A write is one or more frames. A frame starts on a block and is padded to one, so no write
//! touches the blocks of an earlier one. It is a [`Header`] and then fragments. A record is one
//! fragment, or several if it reaches the end of its frame: it then goes on after the next header.
//!
//! A fragment is a CRC-32C (4 bytes), its length (3), flags (1) and its bytes. The CRC is seeded
//! with the position, so what an earlier generation left at the same offset does not pass. All
//! numbers are little-endian.

use bytes::{Buf, BufMut};

use super::buffer::Buffer;
use super::files::{BLOCK, MAX_IO_BYTES};

pub(super) const HEADER_LEN: usize = 48;
pub(super) const FRAGMENT_HEADER_LEN: usize = 8;

/// Flags that say which part of its write a frame is, or which part of its record a fragment is.
const FIRST: u32 = 1 << 24;
const LAST: u32 = 1 << 25;
const LEN_MASK: u32 = FIRST - 1;

/// The start of a frame. It is stored after its own CRC, and before four bytes of zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Header {
    /// The journal's random number, which keeps a payload from passing for a header.
    pub(super) salt: u64,
    pub(super) position: u64,
    /// All before this position was synced when the frame was written.
    pub(super) synced: u64,
    /// Counts the times that the journal was opened.
    pub(super) run: u32,
    /// The CRC of the header before this one. It rules out what a failed write left behind.
    pub(super) link: u32,
    /// Sums up the fragments' CRCs, so that sectors of two attempts at a write make no frame.
    pub(super) digest: u32,
    /// With the header, and without the padding.
    pub(super) part: Part,
}

/// The length of a frame or a fragment, and its place in its write or its record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Part {
    pub(super) len: usize,
    pub(super) is_first: bool,
    pub(super) is_last: bool,
}

impl Header {
    /// `None` unless `block` starts with an intact header.
    pub(super) fn decode(block: &[u8]) -> Option<Self> {
        let (crc, mut rest) = block.get(..HEADER_LEN)?.split_first_chunk()?;
        if u32::from_le_bytes(*crc) != crc32c::crc32c(rest) {
            return None;
        }
        let header = Self {
            salt: rest.get_u64_le(),
            position: rest.get_u64_le(),
            synced: rest.get_u64_le(),
            run: rest.get_u32_le(),
            link: rest.get_u32_le(),
            digest: rest.get_u32_le(),
            part: Part::decode(rest.get_u32_le()),
        };
        (HEADER_LEN..=MAX_IO_BYTES as usize).contains(&header.part.len).then_some(header)
    }

    /// Whether `block` starts with what was a header at `position`, until it was damaged.
    pub(super) fn is_damaged(block: &[u8], salt: u64, position: u64) -> bool {
        let mut fields = &block[4..HEADER_LEN];
        let matches =
            [fields.get_u64_le() == salt, fields.get_u64_le() == position && position > 0];
        matches.contains(&true) && Self::decode(block).is_none()
    }

    pub(super) fn encode(&self) -> [u8; HEADER_LEN] {
        let mut bytes = [0; HEADER_LEN];
        let mut rest = &mut bytes[4..];
        [self.salt, self.position, self.synced].into_iter().for_each(|it| rest.put_u64_le(it));
        for number in [self.run, self.link, self.digest, self.part.encode()] {
            rest.put_u32_le(number);
        }
        let crc = crc32c::crc32c(&bytes[4..]);
        bytes[..4].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    /// Where the next frame starts.
    pub(super) fn end(&self) -> u64 {
        self.position + (self.part.len as u64).next_multiple_of(BLOCK)
    }
}

impl Part {
    fn decode(word: u32) -> Self {
        let len = (word & LEN_MASK) as usize;
        Self { len, is_first: word & FIRST != 0, is_last: word & LAST != 0 }
    }

    fn encode(self) -> u32 {
        self.len as u32 | (FIRST * u32::from(self.is_first)) | (LAST * u32::from(self.is_last))
    }
}

/// The CRC with which an encoded header or fragment starts.
pub(super) fn crc_of(mut encoded: &[u8]) -> u32 {
    encoded.get_u32_le()
}

/// An intact fragment.
pub(super) struct Fragment<'a> {
    pub(super) part: Part,
    pub(super) bytes: &'a [u8],
}

impl<'a> Fragment<'a> {
    /// The length, with its header, that the fragment at the start of `encoded` claims to have.
    pub(super) fn claimed_len(encoded: &[u8]) -> Option<usize> {
        let part = Part::decode(encoded.get(4..FRAGMENT_HEADER_LEN)?.get_u32_le());
        Some(FRAGMENT_HEADER_LEN + part.len)
    }

    /// The fragment at the start of `encoded`, which was read from `position`.
    pub(super) fn decode(encoded: &'a [u8], salt: u64, position: u64) -> Option<Self> {
        let mut checked = encoded.get(4..Self::claimed_len(encoded)?)?;
        let is_intact = crc_of(encoded) == fragment_crc(salt, position, checked);
        is_intact.then(|| Self { part: Part::decode(checked.get_u32_le()), bytes: checked })
    }
}

fn fragment_crc(salt: u64, position: u64, checked: &[u8]) -> u32 {
    let seed = salt ^ position;
    crc32c::crc32c_append((seed ^ (seed >> 32)) as u32, checked)
}

pub(super) fn add_to_digest(digest: u32, fragment_crc: u32) -> u32 {
    (digest.rotate_left(5) ^ fragment_crc).wrapping_mul(0x9e37_79b1)
}

/// The frame that is being filled. Its memory is reused from frame to frame.
#[derive(Default)]
pub(super) struct Frame {
    buffer: Buffer,
    header: Header,
    max_len: usize,
}

impl Frame {
    /// Starts over. `header` says where, and `room_bytes` how much is left of the segment.
    pub(super) fn begin(&mut self, header: Header, room_bytes: u64) {
        self.header = Header { digest: 0, part: Part { len: HEADER_LEN, ..header.part }, ..header };
        self.max_len = room_bytes.min(MAX_IO_BYTES) as usize;
    }

    pub(super) fn header(&self) -> &Header {
        &self.header
    }

    /// The position of the next fragment.
    pub(super) fn cursor(&self) -> u64 {
        self.header.position + self.header.part.len as u64
    }

    pub(super) fn is_empty(&self) -> bool {
        self.header.part.len == HEADER_LEN
    }

    pub(super) fn is_full(&self) -> bool {
        self.header.part.len + FRAGMENT_HEADER_LEN >= self.max_len
    }

    /// Moves as much of `record` as fits into a fragment. The frame must not be full.
    pub(super) fn push(&mut self, record: &mut impl Buf, is_first: bool) {
        let (start, position) = (self.header.part.len, self.cursor());
        let len = record.remaining().min(self.max_len - start - FRAGMENT_HEADER_LEN);
        let part = Part { len, is_first, is_last: len == record.remaining() };
        self.header.part.len += FRAGMENT_HEADER_LEN + len;

        let (crc, checked) = self.buffer.first(self.header.part.len)[start..].split_at_mut(4);
        checked[..4].copy_from_slice(&part.encode().to_le_bytes());
        record.copy_to_slice(&mut checked[4..]);
        let sum = fragment_crc(self.header.salt, position, checked);
        crc.copy_from_slice(&sum.to_le_bytes());
        self.header.digest = add_to_digest(self.header.digest, sum);
    }

    /// The blocks to write.
    pub(super) fn finish(&mut self, ends_write: bool) -> &[u8] {
        self.header.part.is_last = ends_write;
        let len = self.header.part.len;
        let blocks = self.buffer.first(len.next_multiple_of(BLOCK as usize));
        blocks[..HEADER_LEN].copy_from_slice(&self.header.encode());
        blocks[len..].fill(0);
        blocks
    }
}
