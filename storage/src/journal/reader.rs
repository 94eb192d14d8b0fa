//! Reads the stream by position, whichever files hold it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::buffer::Buffer;
use super::files::{BLOCK, FileName, Files, MAX_IO_BYTES, damaged, failure};
use super::frame::{FRAGMENT_HEADER_LEN, Fragment, HEADER_LEN, Header};
use crate::disk::DiskError;

/// Where the stream is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Layout {
    pub(super) salt: u64,
    pub(super) segment_bytes: u64,
    /// The start of the oldest live generation. All before it has been released for reuse.
    pub(super) start: u64,
    /// The number of each live generation's file.
    pub(super) files: BTreeMap<u64, u32>,
}

impl Layout {
    pub(super) fn generation(&self, position: u64) -> u64 {
        position / self.segment_bytes
    }

    /// The file and the offset of a position.
    pub(super) fn locate(&self, position: u64) -> Option<(FileName, u64)> {
        let number = self.files.get(&self.generation(position))?;
        Some((FileName::Segment(*number), position % self.segment_bytes))
    }

    /// What is left of the segment from `position` on.
    pub(super) fn room_bytes(&self, position: u64) -> u64 {
        self.segment_bytes - position % self.segment_bytes
    }

    pub(super) fn describe(&self, position: u64) -> String {
        match self.locate(position) {
            Some((name, offset)) => format!("byte {offset} of {name}"),
            None => format!("position {position}, for which there is no segment"),
        }
    }
}

/// It keeps the blocks that it read last, so it must not outlive a write to them.
pub(super) struct Reader<'a> {
    files: &'a dyn Files,
    layout: &'a Layout,
    buffer: Buffer,
    buffered: std::ops::Range<u64>,
    /// A read goes on up to this position, as far as the segment and the buffer allow.
    pub(super) read_ahead_to: u64,
}

impl<'a> Reader<'a> {
    pub(super) fn new(files: &'a dyn Files, layout: &'a Layout) -> Self {
        Self { files, layout, buffer: Buffer::default(), buffered: 0..0, read_ahead_to: 0 }
    }

    pub(super) fn layout(&self) -> &'a Layout {
        self.layout
    }

    /// The record that starts at `position`. `len_hint` is about its length.
    pub(super) fn record(&mut self, position: u64, len_hint: usize) -> Result<Vec<u8>, DiskError> {
        let live_bytes = self.layout.files.len() * self.layout.segment_bytes as usize;
        let (mut record, mut at) = (Vec::with_capacity(len_hint.min(live_bytes)), position);
        let salt = self.layout.salt;
        loop {
            let len = self.bytes(at, FRAGMENT_HEADER_LEN)?.and_then(Fragment::claimed_len);
            let encoded = self.bytes(at, len.unwrap_or(0))?;
            let fragment = encoded.and_then(|encoded| Fragment::decode(encoded, salt, at));
            let Some(Fragment { part, bytes }) =
                fragment.filter(|it| it.part.is_first == (at == position))
            else {
                return Err(self.unreadable(at));
            };
            record.extend_from_slice(bytes);
            if part.is_last {
                return Ok(record);
            }
            at += (FRAGMENT_HEADER_LEN + part.len + HEADER_LEN) as u64;
        }
    }

    /// The header of the frame at `position`, if one was written there in this generation.
    pub(super) fn header(&mut self, position: u64) -> Result<Option<Header>, DiskError> {
        let salt = self.layout.salt;
        let header = self.bytes(position, HEADER_LEN)?.and_then(Header::decode);
        Ok(header.filter(|it| it.salt == salt && it.position == position))
    }

    /// `None` unless the bytes lie within one live segment, and could be part of one frame.
    pub(super) fn bytes(&mut self, position: u64, len: usize) -> Result<Option<&[u8]>, DiskError> {
        let start = position / BLOCK * BLOCK;
        let limit = start.saturating_add(self.layout.room_bytes(start).min(MAX_IO_BYTES));
        let end = position.saturating_add(len as u64);
        if position < self.buffered.start || end > self.buffered.end {
            let Some((name, offset)) = self.layout.locate(start).filter(|_| end <= limit) else {
                return Ok(None);
            };
            let mut read_to = |end: u64| {
                let end = end.max(start + 1).next_multiple_of(BLOCK);
                self.buffered = 0..0;
                let blocks = self.buffer.first((end - start) as usize);
                self.files.read_at(name, offset, blocks).map(|()| self.buffered = start..end)
            };
            // A fault in what is merely read ahead is no reason to fail.
            let read = read_to(self.read_ahead_to.clamp(end, limit)).or_else(|_| read_to(end));
            read.map_err(failure(self.files, name))?;
        }
        let offset = (position - self.buffered.start) as usize;
        Ok(Some(&self.buffer.first(offset + len)[offset..]))
    }

    pub(super) fn unreadable(&self, position: u64) -> DiskError {
        let place = self.layout.describe(position);
        damaged(self.files, format!("a write that was stored is unreadable at {place}"))
    }
}
