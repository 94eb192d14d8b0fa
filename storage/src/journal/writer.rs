//! Turns [`Record`]s into stored records, and writes each shared body once.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Buf;
use foldhash::HashMap;

use super::files::{Files, MAX_IO_BYTES};
use super::record::{self, BODY, BodyRef, Change, EntryHeader, Slot};
use super::stream::Stream;
use super::{Options, Record, entries};
use crate::disk::DiskError;
use crate::encoding::Encoded;
use crate::ids::ShardId;
use crate::message::{BodyId, Message};

pub(super) struct Writer {
    pub(super) stream: Stream,
    files: Arc<dyn Files>,
    options: Options,
    /// The bodies that later entries may refer to, each with the position of its end.
    recent: HashMap<BodyId, (BodyRef, u64)>,
    /// The generation in which `recent` was last swept.
    swept_in: u64,
    /// Reused for the header of each entry.
    scratch: Vec<u8>,
}

impl Writer {
    pub(super) fn new(stream: Stream, files: Arc<dyn Files>, options: Options) -> Self {
        let (recent, scratch) = Default::default();
        Self { stream, files, options, recent, swept_in: 0, scratch }
    }

    pub(super) fn write(&mut self, records: &[Record]) -> Result<(), DiskError> {
        let written = self.append_all(records);
        let end = self.stream.end();
        let generation = self.stream.layout().generation(end);
        if std::mem::replace(&mut self.swept_in, generation) < generation || written.is_err() {
            let horizon = self.horizon();
            self.recent.retain(|_, (_, body_end)| (horizon..=end).contains(body_end));
        }
        self.stream.index().apply(written?, end);
        Ok(())
    }

    fn append_all(&mut self, records: &[Record]) -> Result<Vec<Change>, DiskError> {
        self.stream.begin_write();
        let (mut changes, mut rewritten) = (Vec::with_capacity(records.len()), BTreeSet::new());
        // Rewrites go first, so that they need not copy the entries of this very write.
        for record in records {
            if let Record::Rewrite(shard) = *record
                && rewritten.insert(shard)
            {
                let slots = self.rewrite(shard, first_replaced(records, shard))?;
                changes.push(Change::Moved(shard, slots));
            }
        }
        for record in records {
            changes.push(match record {
                Record::Entry { shard, index, term, entry } => {
                    Change::Entry(*shard, self.append_entry(*shard, *index, *term, entry)?)
                }
                Record::Clear(shard) => {
                    self.stream.append(&record::encode_clear(*shard)[..])?;
                    Change::Clear(*shard)
                }
                Record::Value(key, value) => {
                    let start = record::encode_key(key, value.is_some());
                    self.stream
                        .append(start.as_slice().chain(value.as_deref().unwrap_or_default()))?;
                    Change::Value(key.clone(), value.clone())
                }
                Record::Rewrite(_) => continue,
            });
        }
        self.stream.finish_write()?;
        Ok(changes)
    }

    /// Appends the shard's entries before `until` again, holding few of them in memory at a time.
    fn rewrite(&mut self, shard: ShardId, until: u64) -> Result<Vec<Slot>, DiskError> {
        let index = Arc::clone(self.stream.index());
        let (mut slots, mut next) = (Vec::new(), 0);
        while let Some(first) = index.next_index(shard, next).filter(|&first| first < until) {
            let (bodies, max_bytes) = (&self.options.bodies, MAX_IO_BYTES as usize);
            next = first;
            for (term, entry) in
                entries::read(&*self.files, &index, bodies, shard, first..until, max_bytes)?
            {
                slots.push(self.append_entry(shard, next, term, &entry)?);
                next += 1;
            }
        }
        Ok(slots)
    }

    fn append_entry(
        &mut self,
        shard: ShardId,
        index: u64,
        term: u64,
        entry: &Encoded,
    ) -> Result<Slot, DiskError> {
        let bodies = entry.bodies.iter().map(|body| self.append_body(body));
        let bodies = bodies.collect::<Result<Vec<_>, _>>()?;
        let header = EntryHeader::new(shard, index, term, &bodies);
        self.scratch.clear();
        header.encode(&bodies, &mut self.scratch);
        let position = self.stream.append(self.scratch.as_slice().chain(&entry.bytes[..]))?;
        Ok(header.slot(position, entry.bytes.len()))
    }

    fn append_body(&mut self, message: &Message) -> Result<BodyRef, DiskError> {
        let (id, stored) = (message.id(), message.as_stored());
        if let Some(&(body, end)) = id.and_then(|id| self.recent.get(&id))
            && end >= self.horizon()
            && self.stream.pin(body.position)
        {
            return Ok(body);
        }
        let position = self.stream.append([BODY].as_slice().chain(stored))?;
        let body = BodyRef { position, len: stored.len() as u64, id };
        self.recent.extend(id.map(|id| (id, (body, self.stream.cursor()))));
        Ok(body)
    }

    /// A body that ends before this is written again. To refer to it would age the shard too much.
    fn horizon(&self) -> u64 {
        self.stream.end().saturating_sub(self.options.capacity_bytes / 4)
    }
}

/// The shard's lowest index that `records` replace or delete.
fn first_replaced(records: &[Record], of: ShardId) -> u64 {
    let replaced = records.iter().filter_map(|record| match *record {
        Record::Entry { shard, index, .. } if shard == of => Some(index),
        Record::Clear(shard) if shard == of => Some(0),
        _ => None,
    });
    replaced.min().unwrap_or(u64::MAX)
}
