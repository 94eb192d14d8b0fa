//! Reads the stream write by write, in bounded memory.

use super::files::BLOCK;
use super::frame::{self, FRAGMENT_HEADER_LEN, Fragment, HEADER_LEN, Header};
use super::reader::Reader;
use super::record::Change;
use crate::disk::DiskError;

/// A write whose frames are all intact.
pub(super) struct Write {
    pub(super) changes: Vec<Change>,
    pub(super) last_frame: Header,
}

/// The position of a frame that is missing, or is not intact.
pub(super) struct BadFrame(pub(super) u64);

/// Reads the write at `position`, whose first frame must have `link` if that is known. If the write
/// began earlier, this reads the records that begin from here on.
pub(super) fn write_at(
    reader: &mut Reader,
    mut position: u64,
    mut link: Option<u32>,
) -> Result<Result<Write, BadFrame>, DiskError> {
    let mut records = Records::default();
    loop {
        let header = reader.header(position)?.filter(|it| link.is_none_or(|link| link == it.link));
        let Some(header) = header else { return Ok(Err(BadFrame(position))) };
        let frame = reader.bytes(position, header.part.len)?;
        let Some(frame) = frame.filter(|frame| records.add_frame(&header, frame).is_some()) else {
            return Ok(Err(BadFrame(position)));
        };
        if header.part.is_last {
            return Ok(Ok(Write { changes: records.changes, last_frame: header }));
        }
        (position, link) = (header.end(), Some(frame::crc_of(frame)));
    }
}

/// The positions from `from` on at which a frame could start.
pub(super) fn blocks<'a>(reader: &Reader<'a>, from: u64) -> impl Iterator<Item = u64> + use<'a> {
    let layout = reader.layout();
    layout.files.range(layout.generation(from)..).flat_map(move |(generation, _)| {
        let start = generation * layout.segment_bytes;
        (start.max(from)..start + layout.segment_bytes).step_by(BLOCK as usize)
    })
}

/// Joins fragments into records, of which it keeps only what the index needs.
#[derive(Default)]
struct Records {
    changes: Vec<Change>,
    /// The position and the length so far of the record that is not yet complete.
    open: Option<(u64, usize)>,
    start: Vec<u8>,
}

impl Records {
    fn add_frame(&mut self, header: &Header, frame: &[u8]) -> Option<()> {
        let (mut offset, mut digest) = (HEADER_LEN, 0);
        while offset < frame.len() {
            let position = header.position + offset as u64;
            let fragment = Fragment::decode(&frame[offset..], header.salt, position)?;
            digest = frame::add_to_digest(digest, frame::crc_of(&frame[offset..]));
            offset += FRAGMENT_HEADER_LEN + fragment.part.len;
            self.add_fragment(position, &fragment)?;
        }
        (digest == header.digest).then_some(())
    }

    fn add_fragment(&mut self, position: u64, Fragment { part, bytes }: &Fragment) -> Option<()> {
        if part.is_first {
            self.open = Some((position, 0));
            self.start.clear();
        }
        let Some((position, len)) = &mut self.open else { return Some(()) };
        *len += part.len;
        let kind = self.start.first().or(bytes.first())?;
        let wanted = Change::needed_len(*kind) - self.start.len();
        self.start.extend_from_slice(&bytes[..wanted.min(part.len)]);
        if part.is_last {
            self.changes.extend(Change::decode(&self.start, *position, *len)?);
            self.open = None;
        }
        Some(())
    }
}
