//! Reads entries with their bodies, while the writer goes on.

use std::ops::Range;

use bytes::Bytes;

use super::files::Files;
use super::index::Index;
use super::reader::Reader;
use super::record::{BODY, BodyRef, EntryHeader, Slot};
use crate::bodies::SharedBodies;
use crate::disk::DiskError;
use crate::encoding::Encoded;
use crate::ids::ShardId;
use crate::message::Message;

/// Entries that lie closer together than this are fetched by one read.
const MAX_GAP_BYTES: u64 = 64 << 10;

/// Enough for the headers of most records.
const FRAMING_BYTES: usize = 128;

/// As [`Journal::read`](super::Journal::read), with each entry's term.
pub(super) fn read(
    files: &dyn Files,
    index: &Index,
    bodies: &SharedBodies,
    shard: ShardId,
    indexes: Range<u64>,
    max_bytes: usize,
) -> Result<Vec<(u64, Encoded)>, DiskError> {
    loop {
        let (slots, layout) = index.slots(shard, indexes.clone(), max_bytes);
        let read = read_slots(&mut Reader::new(files, &layout), bodies, &slots, max_bytes);
        // Nothing keeps a segment from being reused under a reader, if its entries are trimmed or
        // moved meanwhile. The CRCs then fail, and the index knows better by now.
        let is_released = |start| slots.iter().any(|slot| slot.oldest < start);
        if read.is_ok() || is_released(layout.start) || !is_released(index.layout().start) {
            return read;
        }
    }
}

fn read_slots(
    reader: &mut Reader,
    bodies: &SharedBodies,
    slots: &[Slot],
    max_bytes: usize,
) -> Result<Vec<(u64, Encoded)>, DiskError> {
    let (mut entries, mut bytes) = (Vec::new(), 0);
    for nearby in slots.chunk_by(|slot, next| next.position < end_of(slot) + MAX_GAP_BYTES) {
        for slot in nearby {
            reader.read_ahead_to = nearby.last().map_or(0, end_of);
            let (term, entry) = read_slot(reader, bodies, slot)?;
            bytes += len_of(&entry);
            entries.push((term, entry));
            if bytes > max_bytes {
                return Ok(entries);
            }
        }
    }
    Ok(entries)
}

pub(super) fn read_slot(
    reader: &mut Reader,
    bodies: &SharedBodies,
    slot: &Slot,
) -> Result<(u64, Encoded), DiskError> {
    let record = reader.record(slot.position, slot.len + FRAMING_BYTES)?;
    let header = EntryHeader::decode(&record).filter(|header| header.index == slot.index);
    let decoded = header.and_then(|header| Some((header.bodies(&record)?, header)));
    let (references, header) = decoded.ok_or_else(|| reader.unreadable(slot.position))?;
    let bodies = references.iter().map(|body| read_body(reader, bodies, body));
    let bodies = bodies.collect::<Result<_, _>>()?;
    Ok((header.term, Encoded { bytes: Bytes::from(record).slice(header.len()..), bodies }))
}

fn read_body(
    reader: &mut Reader,
    bodies: &SharedBodies,
    body: &BodyRef,
) -> Result<Message, DiskError> {
    if let Some(message) = body.id.and_then(|id| bodies.get(id)) {
        return Ok(message);
    }
    let len = (body.len as usize).saturating_add(FRAMING_BYTES);
    reader.read_ahead_to = reader.read_ahead_to.max(body.position.saturating_add(len as u64));
    let record = reader.record(body.position, len)?;
    let message = record.strip_prefix(&[BODY]).and_then(|stored| bodies.decode(stored));
    message.filter(|it| it.id() == body.id).ok_or_else(|| reader.unreadable(body.position))
}

pub(super) fn len_of(entry: &Encoded) -> usize {
    entry.bytes.len() + entry.bodies.iter().map(|body| body.as_stored().len()).sum::<usize>()
}

/// Roughly.
fn end_of(slot: &Slot) -> u64 {
    slot.position + (slot.len + FRAMING_BYTES) as u64
}
