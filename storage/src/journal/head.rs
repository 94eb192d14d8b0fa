//! The head: what recovery must know before it reads a segment, in two copies.
//!
//! A copy is a CRC-32C (4 bytes), a length (4) and a [`Head`] in postcard. The copies are written
//! one after the other, so a crash tears at most one.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use super::buffer::Buffer;
use super::files::{BLOCK, FileName, Files, create_zeroed, failure};
use super::reader::Layout;
use crate::disk::DiskError;
use crate::format;

const PREFIX_LEN: usize = 8;

/// A copy is made this long, or as long as a segment, so that it need not grow on a full volume.
const MAX_PREALLOCATED_BYTES: u64 = 256 << 10;

pub type Values = BTreeMap<Vec<u8>, Bytes>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Head {
    /// Of two intact copies, the one with the greater number counts.
    pub(super) sequence: u64,
    pub(super) layout: Arc<Layout>,
    /// Every frame from `synced` on has this run.
    pub(super) run: u32,
    /// The end of a write. All before it is synced.
    pub(super) synced: Tail,
    /// Whether nothing was written after `synced`.
    pub(super) is_sealed: bool,
    /// As they were at `synced`.
    pub(super) values: Values,
}

/// The end of a write, where the next one is attached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Tail {
    pub(super) position: u64,
    /// The CRC of the last frame's header.
    pub(super) link: u32,
}

pub(super) fn segment_bytes(capacity_bytes: u64) -> u64 {
    (capacity_bytes / 16).clamp(16 << 10, 8 << 20) / BLOCK * BLOCK
}

pub(super) fn preallocated_bytes(segment_bytes: u64) -> u64 {
    segment_bytes.min(MAX_PREALLOCATED_BYTES)
}

impl Head {
    pub(super) fn new(salt: u64, capacity_bytes: u64) -> Self {
        let segment_bytes = segment_bytes(capacity_bytes);
        Self {
            sequence: 0,
            layout: Arc::new(Layout { salt, segment_bytes, start: 0, files: BTreeMap::new() }),
            run: 0,
            synced: Tail::default(),
            is_sealed: false,
            values: Values::new(),
        }
    }

    fn decode(mut bytes: &[u8]) -> Option<Self> {
        let (crc, len) = (bytes.try_get_u32_le().ok()?, bytes.try_get_u32_le().ok()?);
        let encoded = bytes.get(..len as usize).filter(|it| crc32c::crc32c(it) == crc)?;
        postcard::from_bytes(encoded).ok()
    }
}

/// The two files.
pub(super) struct Heads {
    /// `None` for one that is missing, or too short to be a head.
    lens: [Option<u64>; 2],
    /// The copy to write next. The other is the newest that is known to be intact.
    next: u8,
    /// How many copies were intact when they were read.
    pub(super) intact: u8,
}

impl Heads {
    /// Finds the newest intact copy, if there is one. It changes nothing.
    pub(super) fn read(
        files: &dyn Files,
        listing: &[(FileName, u64)],
    ) -> Result<(Self, Option<Head>), DiskError> {
        let (mut heads, mut newest) = (Self { lens: [None; 2], next: 0, intact: 0 }, None::<Head>);
        let (mut buffer, mut error) = (Buffer::default(), None);
        for &(name, len) in listing {
            let FileName::Head(copy @ (0 | 1)) = name else { continue };
            if len < BLOCK {
                continue;
            }
            heads.lens[usize::from(copy)] = Some(len);
            let bytes = buffer.first((len / BLOCK * BLOCK) as usize);
            if let Err(cause) = files.read_at(name, 0, bytes) {
                error = Some(failure(files, name)(cause));
                continue;
            }
            let Some(head) = Head::decode(bytes) else { continue };
            heads.intact += 1;
            if newest.as_ref().is_none_or(|other| other.sequence < head.sequence) {
                (heads.next, newest) = (1 - copy, Some(head));
            }
        }
        error.filter(|_| newest.is_none()).map_or(Ok((heads, newest)), Err)
    }

    /// Writes the copy that was read over itself. It may have come from the page cache alone, and
    /// it must be safe before the other is touched.
    pub(super) fn secure(&mut self, files: &dyn Files, head: &Head) -> Result<(), DiskError> {
        self.next = 1 - self.next;
        self.write(files, head)
    }

    /// Replaces the older copy.
    pub(super) fn write(&mut self, files: &dyn Files, head: &Head) -> Result<(), DiskError> {
        let (name, len) = (FileName::Head(self.next), &mut self.lens[usize::from(self.next)]);
        if len.is_none() {
            let preallocated = preallocated_bytes(head.layout.segment_bytes);
            create_zeroed(files, name, preallocated)?;
            *len = Some(preallocated);
        }
        let (encoded, mut buffer) = (format::encode(head), Buffer::default());
        let blocks = buffer.first((PREFIX_LEN + encoded.len()).next_multiple_of(BLOCK as usize));
        blocks[..4].copy_from_slice(&crc32c::crc32c(&encoded).to_le_bytes());
        blocks[4..PREFIX_LEN].copy_from_slice(&(encoded.len() as u32).to_le_bytes());
        blocks[PREFIX_LEN..][..encoded.len()].copy_from_slice(&encoded);
        let written = files.write_at(name, 0, blocks).and_then(|()| files.sync(name));
        written.map_err(failure(files, name))?;
        *len = (*len).max(Some(blocks.len() as u64));
        self.next = 1 - self.next;
        Ok(())
    }

    pub(super) fn file_bytes(&self) -> u64 {
        self.lens.iter().flatten().sum()
    }
}
