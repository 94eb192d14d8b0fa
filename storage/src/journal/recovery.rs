//! Opens a journal in whatever state a crash left it, and tells a torn end from damage.
//!
//! The stream ends at the first write that is not intact. That is a tear only if nothing says that
//! the write had been synced: neither the head, nor the note, nor the header of any later frame.

use std::sync::Arc;

use bytes::Bytes;

use super::buffer::Buffer;
use super::files::{BLOCK, FileName, Files, damaged, failure, folder_failure};
use super::frame::{self, HEADER_LEN, Header};
use super::head::{Head, Heads, Tail};
use super::index::Index;
use super::reader::{Layout, Reader};
use super::record::Change;
use super::scan::{self, BadFrame, Write};
use super::stream::Stream;
use super::{Ending, Options, TEAR_KEY, note, segments};
use crate::disk::DiskError;

pub(super) fn open(
    files: &Arc<dyn Files>,
    options: &Options,
) -> Result<(Stream, Ending), DiskError> {
    let listing = files.list().map_err(folder_failure(&**files))?;
    let (mut heads, stored) = Heads::read(&**files, &listing)?;
    let is_new = stored.is_none();
    // The heads are made first, so without a segment nothing was ever written.
    if is_new && segments::numbers(&listing).next().is_some() {
        return Err(damaged(&**files, "head-0 and head-1 are both missing or unreadable".into()));
    }
    let head = stored.unwrap_or_else(|| Head::new(options.seed, options.capacity_bytes));
    let index = Index::new(Arc::clone(&head.layout), head.values.clone());
    let recovery = Recovery { files: &**files, listing: &listing, head: &head };
    let (tail, ending) = recovery.fill(&index)?;
    if ending == Ending::Torn {
        // The heads that begin the next run hide the tear, so they have to record it.
        index.apply([Change::Value(TEAR_KEY.into(), Some(Bytes::new()))], tail.position);
    }
    if !is_new {
        if heads.intact < 2 {
            let folder = files.path().display();
            tracing::warn!(
                "head-0 or head-1 in {folder} is unreadable, and is made again from the other"
            );
        }
        heads.secure(&**files, &head)?;
    }
    let mut stream = Stream::new(Arc::clone(files), options, &listing, (heads, &head), index, tail);
    stream.take_over(&listing)?;
    if ending == Ending::Torn {
        let (folder, place) = (files.path().display(), head.layout.describe(tail.position));
        tracing::info!("dropped an unfinished write from {folder}, at {place}");
    }
    Ok((stream, if is_new { Ending::New } else { ending }))
}

/// The part of opening that only reads.
struct Recovery<'a> {
    files: &'a dyn Files,
    listing: &'a [(FileName, u64)],
    head: &'a Head,
}

impl Recovery<'_> {
    fn fill(&self, index: &Index) -> Result<(Tail, Ending), DiskError> {
        let Layout { salt, .. } = *self.head.layout;
        check_lengths(self.files, self.listing, &self.head.layout)?;
        let mut reader = Reader::new(self.files, &self.head.layout);
        reader.read_ahead_to = u64::MAX;
        let (tail, BadFrame(bad)) = self.replay(&mut reader, index)?;
        index.trim_released();
        if tail.position < self.head.synced.position {
            return Err(reader.unreadable(bad));
        }
        let mut ending = if self.head.is_sealed { Ending::Sealed } else { Ending::Unsealed };
        let next = reader.bytes(tail.position, HEADER_LEN)?.filter(|_| !self.head.is_sealed);
        if next.is_some_and(|block| Header::is_damaged(block, salt, tail.position)) {
            ending = Ending::Torn;
        }
        for position in scan::blocks(&reader, tail.position) {
            let Some(header) = reader.header(position)? else { continue };
            if header.synced > tail.position && header.run == self.head.run {
                return Err(reader.unreadable(bad));
            }
            self.check_age_of_head(&header, tail)?;
            if header.run == self.head.run && !self.head.is_sealed {
                ending = Ending::Torn;
            }
        }
        for (number, _) in segments::numbers(self.listing).filter(|&(_, len)| len >= BLOCK) {
            let header = first_header(self.files, number)?;
            let header = header.filter(|header| header.salt == self.head.layout.salt);
            header.map_or(Ok(()), |header| self.check_age_of_head(&header, tail))?;
        }
        if tail.position < note::read(self.files, salt) {
            return Err(reader.unreadable(bad));
        }
        Ok((tail, ending))
    }

    /// Applies the intact writes, and returns their end and the frame that stopped it.
    fn replay(&self, reader: &mut Reader, index: &Index) -> Result<(Tail, BadFrame), DiskError> {
        let Head { layout, synced, run, is_sealed, .. } = self.head;
        let mut tail = Tail { position: layout.start, ..*synced };
        // The link of the first frame is to one that has been released.
        let mut link = (tail == *synced).then_some(synced.link);
        index.apply([], tail.position);
        loop {
            let is_past_head = tail.position >= synced.position;
            let write = match scan::write_at(reader, tail.position, link)? {
                Ok(write) => write,
                Err(bad) => return Ok((tail, bad)),
            };
            let last = write.last_frame;
            let end = Tail { position: last.end(), link: frame::crc_of(&last.encode()) };
            let contradicts_head = match is_past_head {
                true => *is_sealed || last.run != *run,
                false => end.position >= synced.position && end != *synced,
            };
            if contradicts_head {
                return Ok((tail, BadFrame(tail.position)));
            }
            apply(index, write, synced.position);
            (tail, link) = (end, Some(end.link));
        }
    }

    fn check_age_of_head(&self, header: &Header, tail: Tail) -> Result<(), DiskError> {
        if header.run > self.head.run || header.synced > tail.position {
            let cause = "head-0 and head-1 are older than the segments".into();
            return Err(damaged(self.files, cause));
        }
        Ok(())
    }
}

pub(super) fn check_lengths(
    files: &dyn Files,
    listing: &[(FileName, u64)],
    layout: &Layout,
) -> Result<(), DiskError> {
    for name in layout.files.values().map(|&number| FileName::Segment(number)) {
        let cause = match listing.binary_search_by_key(&name, |&(name, _)| name) {
            Ok(at) if listing[at].1 >= layout.segment_bytes => continue,
            Ok(_) => format!("{name} is cut short"),
            Err(_) => format!("{name} is missing"),
        };
        return Err(damaged(files, cause));
    }
    Ok(())
}

/// The head has the values as they were at `synced`, so earlier writes must not change them.
pub(super) fn apply(index: &Index, Write { mut changes, last_frame }: Write, synced: u64) {
    if last_frame.end() <= synced {
        changes.retain(|change| !matches!(change, Change::Value(..)));
    }
    index.apply(changes, last_frame.end());
}

fn first_header(files: &dyn Files, number: u32) -> Result<Option<Header>, DiskError> {
    let (name, mut buffer) = (FileName::Segment(number), Buffer::default());
    let block = buffer.first(BLOCK as usize);
    files.read_at(name, 0, block).map_err(failure(files, name))?;
    Ok(Header::decode(block))
}
