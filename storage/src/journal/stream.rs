//! Appends writes to the stream, and keeps the heads in step with it.
//!
//! Three rules make every crash recoverable:
//!
//! - A head is written only when all completed writes are synced.
//! - Both heads know of a change to the layout before any segment is touched on the strength of it.
//! - A failed write leaves the tail where it was, so the next one writes all its blocks afresh.

use std::sync::Arc;

use bytes::Buf;

use super::files::{FileName, Files, folder_failure};
use super::frame::{self, Frame, Header, Part};
use super::head::{Head, Heads, Tail};
use super::index::{Index, NOTHING};
use super::reader::Layout;
use super::segments::Segments;
use super::{Options, note};
use crate::disk::{DiskError, Durability};

/// What [`Stream::shrink`] leaves, so that the next writes need no room on the volume.
const KEPT_SPARES: usize = 2;

pub(super) struct Stream {
    files: Arc<dyn Files>,
    index: Arc<Index>,
    segments: Segments,
    heads: Heads,
    durability: Durability,
    capacity_bytes: u64,

    frame: Frame,
    /// The end of the last completed write.
    tail: Tail,
    synced: u64,
    /// Whether a sync of the blocks from `synced` to `tail` may have failed.
    must_write_again: bool,
    /// The oldest body that the write under way refers to. That of a failed write is kept, since a
    /// restart may yet find that write.
    pinned: u64,

    sequence: u64,
    run: u32,
    is_sealed: bool,
    /// The synced position in the newest head.
    marked: u64,
    state: HeadState,
}

#[derive(Clone, Copy, PartialEq)]
enum HeadState {
    /// Both copies have the present layout, run and seal.
    Current,
    Outdated,
    /// The heads are still those of a journal that this one is to replace.
    Withheld,
}

impl Stream {
    /// Continues after `tail`, up to which `index` has been filled. Nothing is written, and the
    /// stream is no part of the stored journal, until [`Self::take_over`].
    pub(super) fn new(
        files: Arc<dyn Files>,
        options: &Options,
        listing: &[(FileName, u64)],
        (heads, head): (Heads, &Head),
        index: Index,
        tail: Tail,
    ) -> Self {
        Self {
            segments: Segments::new(Arc::clone(&files), Arc::clone(&head.layout), listing),
            files,
            index: Arc::new(index),
            heads,
            durability: options.durability,
            capacity_bytes: options.capacity_bytes,
            frame: Frame::default(),
            tail,
            synced: head.synced.position,
            must_write_again: true,
            pinned: NOTHING,
            sequence: head.sequence,
            run: head.run.wrapping_add(1),
            is_sealed: false,
            marked: head.synced.position,
            state: HeadState::Withheld,
        }
    }

    /// Begins a new run, and takes the other segments in `listing` as spares.
    pub(super) fn take_over(&mut self, listing: &[(FileName, u64)]) -> Result<(), DiskError> {
        self.files.sync_folder().map_err(folder_failure(&*self.files))?;
        self.state = HeadState::Outdated;
        self.update_heads()?;
        self.segments.adopt(listing);
        if self.layout().files.is_empty() {
            self.add_segment(self.tail.position)?;
        }
        self.keep_spares(self.segments.spares_within(self.capacity_bytes));
        Ok(())
    }

    pub(super) fn index(&self) -> &Arc<Index> {
        &self.index
    }

    pub(super) fn layout(&self) -> &Layout {
        self.segments.layout()
    }

    /// The end of the last completed write.
    pub(super) fn end(&self) -> u64 {
        self.tail.position
    }

    /// The end of what has been appended to the write under way.
    pub(super) fn cursor(&self) -> u64 {
        self.frame.cursor()
    }

    pub(super) fn begin_write(&mut self) {
        if std::mem::take(&mut self.is_sealed) {
            self.run = self.run.wrapping_add(1);
            self.outdate_heads();
        }
        self.begin_frame(self.tail, true);
    }

    /// Adds a record to the write, and returns its position.
    pub(super) fn append(&mut self, mut record: impl Buf) -> Result<u64, DiskError> {
        let mut position = None;
        while record.has_remaining() {
            if self.frame.is_full() {
                let tail = self.write_frame(false)?;
                self.begin_frame(tail, false);
            }
            let is_first = position.is_none();
            position.get_or_insert(self.frame.cursor());
            self.frame.push(&mut record, is_first);
        }
        Ok(position.expect("a record has a kind at least"))
    }

    /// Keeps the stream from `position` on for the write under way, unless it is too late.
    pub(super) fn pin(&mut self, position: u64) -> bool {
        let is_live = position >= self.layout().start;
        if is_live {
            self.pinned = self.pinned.min(position);
        }
        is_live
    }

    pub(super) fn finish_write(&mut self) -> Result<(), DiskError> {
        if self.frame.is_empty() {
            return Ok(());
        }
        let tail = self.write_frame(true)?;
        if self.durability == Durability::Fsync {
            self.segments.sync(self.tail.position..tail.position)?;
            self.set_synced(tail.position);
        }
        (self.tail, self.pinned) = (tail, NOTHING);
        Ok(())
    }

    fn begin_frame(&mut self, Tail { position, link }: Tail, is_first: bool) {
        let (salt, synced, run) = (self.layout().salt, self.synced, self.run);
        let part = Part { is_first, ..Part::default() };
        let header = Header { salt, position, synced, run, link, digest: 0, part };
        self.frame.begin(header, self.layout().room_bytes(position));
    }

    fn write_frame(&mut self, ends_write: bool) -> Result<Tail, DiskError> {
        let position = self.frame.header().position;
        if self.layout().locate(position).is_none() {
            self.add_segment(position)?;
        }
        self.update_heads()?;
        let blocks = self.frame.finish(ends_write);
        self.segments.write(position, blocks)?;
        Ok(Tail { position: position + blocks.len() as u64, link: frame::crc_of(blocks) })
    }

    fn add_segment(&mut self, position: u64) -> Result<(), DiskError> {
        self.release()?;
        self.segments.assign(position)?;
        self.outdate_heads();
        self.update_heads()?;
        self.keep_spares(self.segments.spares_within(self.capacity_bytes));
        Ok(())
    }

    /// Lets go of the generations that nothing needs.
    fn release(&mut self) -> Result<(), DiskError> {
        // The writes that have made them needless must not be lost after them.
        self.sync()?;
        let needed = self.index.oldest().min(self.pinned).min(self.tail.position);
        if self.segments.release_before(needed) {
            self.outdate_heads();
        }
        Ok(())
    }

    pub(super) fn sync(&mut self) -> Result<(), DiskError> {
        let unsynced = self.synced..self.tail.position;
        if std::mem::replace(&mut self.must_write_again, true) {
            self.segments.write_again(unsynced.clone())?;
        }
        self.segments.sync(unsynced)?;
        self.must_write_again = false;
        self.set_synced(self.tail.position);
        Ok(())
    }

    fn set_synced(&mut self, position: u64) {
        self.synced = position;
        self.index.set_synced(position);
        // A salvage that is cut short has to leave the note of the journal that it was to replace.
        if self.state != HeadState::Withheld {
            note::write(&*self.files, self.layout().salt, position);
        }
    }

    /// Writes both heads again, unless both are intact.
    pub(super) fn mend_heads(&mut self, listing: &[(FileName, u64)]) -> Result<(), DiskError> {
        let (heads, _) = Heads::read(&*self.files, listing)?;
        if heads.intact == 2 {
            return Ok(());
        }
        let folder = self.files.path().display();
        tracing::warn!("head-0 or head-1 in {folder} is damaged, and is written again");
        self.heads = heads;
        self.outdate_heads();
        self.update_heads()
    }

    pub(super) fn mark(&mut self) -> Result<(), DiskError> {
        self.update_heads()?;
        let has_news = self.marked < self.synced && self.synced == self.tail.position;
        if has_news { self.write_head() } else { Ok(()) }
    }

    pub(super) fn seal(&mut self) -> Result<(), DiskError> {
        if !std::mem::replace(&mut self.is_sealed, true) {
            self.outdate_heads();
        }
        self.update_heads()
    }

    pub(super) fn shrink(&mut self) -> Result<(), DiskError> {
        let layout = self.layout();
        let needed = layout.generation(self.index.oldest().min(self.tail.position));
        if layout.files.range(needed..).count() + KEPT_SPARES < self.segments.count() {
            self.release()?;
            self.update_heads()?;
            self.keep_spares(KEPT_SPARES);
        }
        Ok(())
    }

    fn keep_spares(&mut self, count: usize) {
        self.segments.keep_spares(count);
        self.index.set_file_bytes(self.segments.file_bytes() + self.heads.file_bytes());
    }

    fn outdate_heads(&mut self) {
        self.index.set_layout(Arc::clone(self.segments.layout()));
        if self.state == HeadState::Current {
            self.state = HeadState::Outdated;
        }
    }

    fn update_heads(&mut self) -> Result<(), DiskError> {
        if self.state == HeadState::Outdated {
            self.sync()?;
            self.write_head()?;
            self.write_head()?;
            self.state = HeadState::Current;
        }
        Ok(())
    }

    fn write_head(&mut self) -> Result<(), DiskError> {
        self.sequence += 1;
        let head = Head {
            sequence: self.sequence,
            layout: Arc::clone(self.segments.layout()),
            run: self.run,
            synced: self.tail,
            is_sealed: self.is_sealed,
            values: self.index.values(),
        };
        self.heads.write(&*self.files, &head)?;
        self.marked = self.tail.position;
        Ok(())
    }
}
