//! A sequence of entries: the recent ones in memory, the rest on disk.
//!
//! ```text
//!  head              mark                               tail
//!   | handed out      | waiting                          |
//!   | on disk                          | in memory       |
//!                                   spilled
//! ```
//!
//! The first row is the shard's state. The second depends on when checkpoints happened, and no
//! result depends on it. Entries that were removed leave holes among the positions.

use bytes::Bytes;
use keelmq_protocol::{Grant, Position};
use serde::{Deserialize, Serialize};

use super::entry::{Bodies, Body, Entry};
use super::unspilled::Unspilled;
use super::window::HandOutLimit;
use crate::disk::{Family, Scan, Write};
use crate::error::StoreError;
use crate::format::{self, encode};
use crate::ids::{QueueId, ShardId};
use crate::log::Amount;
use crate::message::Message;
use crate::shard::tables::Tables;
use crate::time::Timestamp;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Queue {
    pub(crate) owner: QueueId,
    /// No entry lies before this.
    pub(crate) head: Position,
    /// The entries before this may have been sent. They neither expire nor are evicted.
    pub(crate) mark: Position,
    pub(crate) tail: Position,
    pub(crate) all: Amount,
    pub(crate) handed_out: Amount,
    pub(crate) spilled: Position,
    /// `None` until a message comes, since most sessions are idle.
    #[serde(skip)]
    unspilled: Option<Box<Unspilled>>,
}

impl Queue {
    pub(crate) fn new(owner: QueueId) -> Self {
        Self { owner, ..Self::default() }
    }

    #[inline]
    pub(crate) fn push(
        &mut self,
        message: Message,
        grant: Grant,
        now: Timestamp,
        tables: &mut Tables,
    ) {
        let parts = message.parts();
        let entry = Entry {
            position: self.tail,
            grant,
            released: false,
            size: parts.size() as u32,
            queued_at: now,
            expires_at: parts.expires_at,
            body: Body::Inline(message),
        };
        self.all.add(entry.size);
        self.tail = self.tail.next();
        tables.hold(entry.weight());
        self.unspilled.get_or_insert_default().push(entry);
    }

    /// Moves the tail ahead, so that the next entry gets the packet id of the position `at`. Returns
    /// the memory that the holes take.
    pub(crate) fn skip_to(&mut self, at: Position) -> usize {
        let holes = self.unspilled.as_mut().map_or(0, |unspilled| unspilled.skip_to(at));
        self.tail = at;
        self.close_up();
        holes * size_of::<Entry>()
    }

    /// Counts all entries as handed out.
    pub(crate) fn pass_all(&mut self) {
        (self.mark, self.handed_out) = (self.tail, self.all);
    }

    pub(crate) fn has_waiting(&self) -> bool {
        self.all.len > self.handed_out.len
    }

    /// Copies the entries in `from..until` to `out` for as long as they are `wanted`.
    pub(crate) fn read(
        &self,
        (from, until): (Position, Position),
        tables: &Tables,
        out: &mut Vec<Entry>,
        mut wanted: impl FnMut(&Entry) -> bool,
    ) -> Result<(), StoreError> {
        let mut more = true;
        if from < self.spilled && self.has_stored() {
            let (start, end) = (self.key(tables.shard, from), until.min(self.spilled));
            tables.scan(Family::Queues, &start, &self.key(tables.shard, end), |_, value| {
                let entry: Entry = format::decode(Family::Queues, value)?;
                more = wanted(&entry);
                out.extend(more.then_some(entry));
                Ok(if more { Scan::Next } else { Scan::Stop })
            })?;
        }
        if more {
            let unspilled = self.unspilled.iter().flat_map(|unspilled| unspilled.from(from));
            out.extend(
                unspilled.take_while(|entry| entry.position < until && wanted(entry)).cloned(),
            );
        }
        Ok(())
    }

    pub(crate) fn read_up_to(
        &self,
        len: usize,
        range: (Position, Position),
        tables: &Tables,
        out: &mut Vec<Entry>,
    ) -> Result<(), StoreError> {
        let mut room = 0..len;
        self.read(range, tables, out, |_| room.next().is_some())
    }

    /// Where the entries begin that were queued at `time` or later.
    pub(crate) fn first_since(
        &self,
        time: Timestamp,
        tables: &Tables,
    ) -> Result<Position, StoreError> {
        let (mut low, mut high) = (self.head.0, self.tail.0);
        while low < high {
            let middle = low.midpoint(high);
            match self.first(Position(middle), tables)? {
                Some(entry) if entry.queued_at < time => low = entry.position.0 + 1,
                _ => high = middle,
            }
        }
        Ok(Position(low))
    }

    /// The first entry at or after `from`.
    pub(crate) fn first(
        &self,
        from: Position,
        tables: &Tables,
    ) -> Result<Option<Entry>, StoreError> {
        // A lookup is cheaper than a scan, and holes are rare.
        if let Some(entry) = self.get(from, tables)? {
            return Ok(Some(entry));
        }
        let (mut found, mut wanted) = (Vec::new(), true);
        self.read((from, self.tail), tables, &mut found, |_| std::mem::take(&mut wanted))?;
        Ok(found.pop())
    }

    pub(crate) fn get(&self, at: Position, tables: &Tables) -> Result<Option<Entry>, StoreError> {
        if at >= self.spilled {
            return Ok(self.unspilled.as_ref().and_then(|unspilled| unspilled.get(at)).cloned());
        }
        if at < self.head || !self.has_stored() {
            return Ok(None);
        }
        tables.load(Family::Queues, &self.key(tables.shard, at))
    }

    /// Moves the mark over the entries that fit `limit`, and copies them to `out`.
    pub(crate) fn hand_out(
        &mut self,
        limit: HandOutLimit,
        tables: &mut Tables,
        out: &mut Vec<Entry>,
    ) -> Result<(), StoreError> {
        if !self.has_waiting() || !limit.admits(self.handed_out, Timestamp(u64::MAX)) {
            return Ok(());
        }
        let (mut head, mut mark, mut handed_out) = (self.head, self.mark, self.handed_out);
        self.read((self.mark, self.tail), tables, out, |entry| {
            if handed_out.len == 0 {
                head = entry.position;
            }
            // A packet id is reused only once the end of its last use is committed.
            let fits =
                limit.admits(handed_out, entry.queued_at) && head.has_ids_up_to(entry.position);
            if fits {
                handed_out.add(entry.size);
                mark = entry.position.next();
            }
            fits
        })?;
        (self.head, self.mark, self.handed_out) = (head, mark, handed_out);
        Ok(())
    }

    /// Like [`Self::hand_out`], for an entry that has just been pushed, if it is all that waits.
    #[inline]
    pub(crate) fn hand_out_only(
        &mut self,
        limit: HandOutLimit,
        now: Timestamp,
    ) -> Option<Position> {
        let last =
            (self.all.len == self.handed_out.len + 1).then_some(Position(self.tail.0 - 1))?;
        let head = if self.handed_out.len == 0 { last } else { self.head };
        let fits = limit.admits(self.handed_out, now) && head.has_ids_up_to(last);
        if fits {
            (self.head, self.mark, self.handed_out) = (head, self.tail, self.all);
        }
        fits.then_some(last)
    }

    /// Moves the mark over `entry`, which is the first that waits.
    pub(crate) fn pass(&mut self, entry: &Entry) {
        self.handed_out.add(entry.size);
        self.mark = entry.position.next();
    }

    /// For a queue whose entries leave in any order. `first` is the first that is handed out.
    pub(crate) fn move_head(&mut self, first: Option<Position>) {
        self.head = first.unwrap_or(self.mark);
    }

    /// Takes back the entries from `unsent` on, which were handed out but never sent. Returns
    /// when the first of them expires.
    pub(crate) fn pull_back(
        &mut self,
        unsent: Position,
        tables: &mut Tables,
    ) -> Result<Option<Timestamp>, StoreError> {
        let unsent = unsent.clamp(self.head, self.mark);
        let mut entries = Vec::new();
        self.read((unsent, self.mark), tables, &mut entries, |_| true)?;
        entries.iter().for_each(|entry| self.handed_out.subtract(entry.size));
        self.mark = unsent;
        // A timer that ran out while its entry was handed out has been deleted.
        let stored = entries.iter().filter(|entry| entry.position < self.spilled);
        for timer in stored.filter_map(|entry| entry.timer(self.owner)) {
            tables.put(Family::Timers, timer.key(tables.shard), Vec::new());
        }
        Ok(entries.iter().filter_map(|entry| entry.expires_at).min())
    }

    /// Records whether a handed-out entry has had its PUBREC.
    pub(crate) fn set_released(
        &mut self,
        at: Position,
        released: bool,
        tables: &mut Tables,
    ) -> Result<(), StoreError> {
        if at >= self.spilled {
            if let Some(entry) = self.unspilled.as_mut().and_then(|unspilled| unspilled.get_mut(at))
            {
                entry.released = released;
            }
        } else if let Some(entry) = self.get(at, tables)? {
            let value = encode(&Entry { released, ..entry });
            tables.put(Family::Queues, self.key(tables.shard, at), value);
        }
        Ok(())
    }

    /// Removes `entry`, which is a copy of one that is in this queue.
    pub(crate) fn remove(&mut self, entry: &Entry, tables: &mut Tables) -> Result<(), StoreError> {
        if entry.position >= self.spilled {
            let removed =
                self.unspilled.as_mut().and_then(|unspilled| unspilled.remove(entry.position));
            removed.into_iter().for_each(|entry| tables.let_go(entry.weight()));
        } else {
            tables.delete(Family::Queues, self.key(tables.shard, entry.position));
            if let Some(timer) = entry.timer(self.owner) {
                tables.delete(Family::Timers, timer.key(tables.shard));
            }
            entry.release_body(tables)?;
        }
        self.all.subtract(entry.size);
        if entry.position < self.mark {
            self.handed_out.subtract(entry.size);
        } else if entry.position == self.mark {
            self.mark = self.mark.next();
        }
        self.close_up();
        Ok(())
    }

    /// Removes the handed-out entries before `until`.
    pub(crate) fn remove_before(
        &mut self,
        until: Position,
        tables: &mut Tables,
    ) -> Result<(), StoreError> {
        let until = until.min(self.mark);
        if self.head < self.spilled {
            let mut stored = Vec::new();
            self.read((self.head, until.min(self.spilled)), tables, &mut stored, |_| true)?;
            stored.iter().try_for_each(|entry| self.remove(entry, tables))?;
        }
        if let Some(unspilled) = &mut self.unspilled {
            unspilled.remove_before(until, |entry| {
                self.all.subtract(entry.size);
                self.handed_out.subtract(entry.size);
                tables.let_go(entry.weight());
            });
        }
        self.head = self.head.max(until);
        self.close_up();
        Ok(())
    }

    /// The oldest entry that has not been handed out. The mark moves up to it.
    pub(crate) fn skip_to_waiting(&mut self, tables: &Tables) -> Result<Option<Entry>, StoreError> {
        let oldest = self.first(self.mark, tables)?;
        self.mark = oldest.as_ref().map_or(self.mark, |oldest| oldest.position);
        Ok(oldest)
    }

    /// Forgets the entries in memory, and returns whether some remain on disk.
    pub(crate) fn abandon(&mut self, tables: &mut Tables) -> bool {
        for entry in self.take_unspilled() {
            self.all.subtract(entry.size);
            tables.let_go(entry.weight());
        }
        (self.mark, self.tail, self.handed_out) = (self.spilled, self.spilled, self.all);
        self.all.len > 0
    }

    pub(crate) fn unspilled(&self) -> impl Iterator<Item = &Entry> {
        self.unspilled.iter().flat_map(|unspilled| unspilled.from(self.spilled))
    }

    fn take_unspilled(&mut self) -> impl Iterator<Item = Entry> + use<> {
        self.unspilled.take().into_iter().flat_map(|unspilled| unspilled.into_entries())
    }

    /// Moves the entries in memory to `batch`, and returns when the first of them expires.
    pub(crate) fn spill(
        &mut self,
        shard: ShardId,
        bodies: &mut Bodies<'_>,
        batch: &mut Vec<Write>,
    ) -> Option<Timestamp> {
        let first_expiry = self.unspilled().filter_map(|entry| entry.expires_at).min();
        for mut entry in self.take_unspilled() {
            bodies.place(&mut entry, batch);
            if let Some(timer) = entry.timer(self.owner) {
                let key = timer.key(shard);
                batch.push(Write::Put { family: Family::Timers, key, value: Bytes::new() });
            }
            let key = self.key(shard, entry.position);
            batch.push(Write::Put { family: Family::Queues, key, value: encode(&entry).into() });
        }
        self.spilled = self.tail;
        first_expiry
    }

    /// Moves the bounds past holes, so that a scan does not wade through deleted keys.
    fn close_up(&mut self) {
        if self.all.len == 0 {
            self.mark = self.tail;
        }
        if self.handed_out.len == 0 {
            self.head = self.mark;
        }
    }

    fn has_stored(&self) -> bool {
        self.all.len > self.unspilled.as_ref().map_or(0, |unspilled| unspilled.len() as u64)
    }

    fn key(&self, shard: ShardId, position: Position) -> Vec<u8> {
        format::key(shard, &[self.owner.0, position.0], &[])
    }
}
