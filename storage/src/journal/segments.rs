//! The segment files: which are live, which are spare, and making them durable.

use std::ops::Range;
use std::sync::Arc;

use super::buffer::Buffer;
use super::files::{FileName, Files, MAX_IO_BYTES, create_allocated, failure, write_zeros};
use super::reader::Layout;
use crate::disk::DiskError;

/// A sync of blocks that have never been written has file metadata to write too. For a write under
/// this size, that costs more than to write as many zeros beforehand.
const SMALL_WRITE_BYTES: usize = 64 << 10;

/// How far a small write fills a new segment ahead. Filling it all at once would hold up every
/// acknowledgement for tens of milliseconds.
const FILL_BYTES: u64 = 256 << 10;

pub(super) struct Segments {
    files: Arc<dyn Files>,
    layout: Arc<Layout>,
    spares: Vec<u32>,
    /// No file has this number or a greater one.
    next_number: u32,
    /// The positions in the newest file that have never been written. A restart forgets them, which
    /// only slows the syncs in the rest of that file.
    unwritten: Range<u64>,
}

impl Segments {
    /// Starts without spares. `listing` is what the folder holds.
    pub(super) fn new(
        files: Arc<dyn Files>,
        layout: Arc<Layout>,
        listing: &[(FileName, u64)],
    ) -> Self {
        let next_number = numbers(listing).last().map_or(0, |(number, _)| number + 1);
        Self { files, layout, spares: Vec::new(), next_number, unwritten: 0..0 }
    }

    /// Takes the files that are not live as spares, or deletes them if they were never finished.
    pub(super) fn adopt(&mut self, listing: &[(FileName, u64)]) {
        for (number, len) in numbers(listing) {
            let name = FileName::Segment(number);
            if self.layout.files.values().any(|&live| live == number) {
                continue;
            }
            if len == self.layout.segment_bytes && self.files.sync(name).is_ok() {
                self.spares.push(number);
            } else {
                _ = self.files.remove(name);
            }
        }
    }

    pub(super) fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    /// Makes spares of the generations that end at or before `position`, and says if there were any.
    pub(super) fn release_before(&mut self, position: u64) -> bool {
        let first = self.layout.generation(position);
        if first <= self.layout.generation(self.layout.start) {
            return false;
        }
        let layout = Arc::make_mut(&mut self.layout);
        let live = layout.files.split_off(&first);
        self.spares.extend(std::mem::replace(&mut layout.files, live).into_values());
        layout.start = first * layout.segment_bytes;
        true
    }

    /// Gives the generation of `position` a spare file, or else a new one.
    pub(super) fn assign(&mut self, position: u64) -> Result<(), DiskError> {
        let (generation, len) = (self.layout.generation(position), self.layout.segment_bytes);
        if self.spares.is_empty() {
            create_allocated(&*self.files, FileName::Segment(self.next_number), len)?;
            self.spares.push(self.next_number);
            self.next_number += 1;
            self.unwritten = generation * len..(generation + 1) * len;
        }
        Arc::make_mut(&mut self.layout).files.extend(self.spares.pop().map(|it| (generation, it)));
        Ok(())
    }

    /// No head may still list the spares as live.
    pub(super) fn keep_spares(&mut self, count: usize) {
        for number in self.spares.drain(count.min(self.spares.len())..) {
            // A file that stays is found again at the next start.
            _ = self.files.remove(FileName::Segment(number));
        }
    }

    pub(super) fn spares_within(&self, capacity_bytes: u64) -> usize {
        let count = (capacity_bytes / self.layout.segment_bytes) as usize;
        count.saturating_sub(self.layout.files.len())
    }

    pub(super) fn count(&self) -> usize {
        self.layout.files.len() + self.spares.len()
    }

    pub(super) fn file_bytes(&self) -> u64 {
        self.count() as u64 * self.layout.segment_bytes
    }

    pub(super) fn write(&mut self, position: u64, blocks: &[u8]) -> Result<(), DiskError> {
        let (name, offset) = self.locate(position);
        let end = position + blocks.len() as u64;
        if self.unwritten.contains(&(end - 1)) {
            let ahead = if blocks.len() < SMALL_WRITE_BYTES { FILL_BYTES } else { 0 };
            self.unwritten.start = self.unwritten.end.min(end + ahead);
            let zeros = offset + (end - position)..offset + (self.unwritten.start - position);
            write_zeros(&*self.files, name, zeros).map_err(failure(&*self.files, name))?;
        }
        self.files.write_at(name, offset, blocks).map_err(failure(&*self.files, name))
    }

    pub(super) fn sync(&self, Range { mut start, end }: Range<u64>) -> Result<(), DiskError> {
        while start < end {
            let (name, _) = self.locate(start);
            self.files.sync(name).map_err(failure(&*self.files, name))?;
            start += self.layout.room_bytes(start);
        }
        Ok(())
    }

    /// Writes blocks over themselves. A failed sync leaves them in the page cache as if they were
    /// stored, and only this makes the next sync store them.
    pub(super) fn write_again(
        &mut self,
        Range { mut start, end }: Range<u64>,
    ) -> Result<(), DiskError> {
        let mut buffer = Buffer::default();
        while start < end {
            let (name, offset) = self.locate(start);
            let len = (end - start).min(self.layout.room_bytes(start)).min(MAX_IO_BYTES);
            let blocks = buffer.first(len as usize);
            self.files.read_at(name, offset, blocks).map_err(failure(&*self.files, name))?;
            self.write(start, blocks)?;
            start += len;
        }
        Ok(())
    }

    fn locate(&self, position: u64) -> (FileName, u64) {
        self.layout.locate(position).expect("a generation is assigned before it is written")
    }
}

/// The number and the length of each segment file.
pub(super) fn numbers(listing: &[(FileName, u64)]) -> impl Iterator<Item = (u32, u64)> {
    listing.iter().filter_map(|&(name, len)| match name {
        FileName::Segment(number) => Some((number, len)),
        FileName::Head(_) => None,
    })
}
