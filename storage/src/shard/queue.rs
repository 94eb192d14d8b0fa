//! A sequence of entries: the recent ones in memory, the rest on disk.
//!
//! ```text
//!  head              mark                               tail
//!   | handed out      | waiting                          |
//!   | on disk                          | fresh           |
//!                                   spilled
//! ```
//!
//! The first row is the shard's state. The second depends on when checkpoints happened, and no
//! result depends on it. Entries that were removed leave holes among the positions.

use keelmq_protocol::{Grant, Position};
use serde::{Deserialize, Serialize};

use super::entry::{Bodies, Body, Entry};
use super::fresh::Fresh;
use super::tables::Tables;
use super::timers::Timer;
use crate::disk::{Family, Scan, Write};
use crate::format::{self, encode};
use crate::ids::SessionId;
use crate::{Message, ShardId, StoreError, Timestamp};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Queue {
    pub(super) owner: SessionId,
    /// No entry lies before this.
    pub(super) head: Position,
    /// The entries before this may have been sent. They neither expire nor are evicted.
    pub(super) mark: Position,
    pub(super) tail: Position,
    pub(super) all: Amount,
    pub(super) handed_out: Amount,
    pub(super) spilled: Position,
    /// `None` until a message comes, since most sessions are idle.
    #[serde(skip)]
    fresh: Option<Box<Fresh>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Amount {
    pub(super) len: u64,
    pub(super) bytes: u64,
}

impl Amount {
    pub(super) fn add(&mut self, entry: &Entry) {
        self.add_size(entry.size);
    }

    pub(super) fn add_size(&mut self, size: u32) {
        self.len += 1;
        self.bytes += u64::from(size);
    }

    pub(super) fn subtract(&mut self, entry: &Entry) {
        self.len = self.len.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(entry.size.into());
    }

    /// Whether this is less than `limit` in both respects.
    pub(super) fn is_under(self, limit: Self) -> bool {
        self.len < limit.len && self.bytes < limit.bytes
    }
}

impl Queue {
    pub(super) fn new(owner: SessionId) -> Self {
        Self { owner, ..Self::default() }
    }

    #[inline]
    pub(super) fn push(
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
        self.all.add(&entry);
        self.tail = self.tail.next();
        self.fresh.get_or_insert_default().push(entry);
        tables.weight += size_of::<Entry>();
        tables.keys += 1;
    }

    pub(super) fn has_waiting(&self) -> bool {
        self.all.len > self.handed_out.len
    }

    /// Copies the entries in `from..until` to `out` for as long as they are `wanted`.
    pub(super) fn read(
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
            let fresh = self.fresh.iter().flat_map(|fresh| fresh.from(from));
            out.extend(fresh.take_while(|entry| entry.position < until && wanted(entry)).cloned());
        }
        Ok(())
    }

    pub(super) fn read_up_to(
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
    pub(super) fn first_since(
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
    pub(super) fn first(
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

    pub(super) fn get(&self, at: Position, tables: &Tables) -> Result<Option<Entry>, StoreError> {
        if at >= self.spilled {
            return Ok(self.fresh.as_ref().and_then(|fresh| fresh.get(at)).cloned());
        }
        if at < self.head || !self.has_stored() {
            return Ok(None);
        }
        tables.load(Family::Queues, &self.key(tables.shard, at))
    }

    /// Moves the mark over the entries that fit `window`, and copies them to `out`.
    pub(super) fn hand_out(
        &mut self,
        window: Amount,
        tables: &mut Tables,
        out: &mut Vec<Entry>,
    ) -> Result<(), StoreError> {
        if !self.has_waiting() || !self.handed_out.is_under(window) {
            return Ok(());
        }
        let (mut head, mut mark, mut handed_out) = (self.head, self.mark, self.handed_out);
        self.read((self.mark, self.tail), tables, out, |entry| {
            if handed_out.len == 0 {
                head = entry.position;
            }
            // A packet id is reused only once the end of its last use is committed.
            let fits = handed_out.is_under(window) && head.has_ids_up_to(entry.position);
            if fits {
                handed_out.add(entry);
                mark = entry.position.next();
            }
            fits
        })?;
        (self.head, self.mark, self.handed_out) = (head, mark, handed_out);
        Ok(())
    }

    /// Like [`Self::hand_out`], for an entry that has just been pushed, if it is all that waits.
    #[inline]
    pub(super) fn hand_out_only(&mut self, window: Amount) -> Option<Position> {
        let last =
            (self.all.len == self.handed_out.len + 1).then_some(Position(self.tail.0 - 1))?;
        let head = if self.handed_out.len == 0 { last } else { self.head };
        let fits = self.handed_out.is_under(window) && head.has_ids_up_to(last);
        if fits {
            (self.head, self.mark, self.handed_out) = (head, self.tail, self.all);
        }
        fits.then_some(last)
    }

    /// Moves the mark over `entry`, which is the first that waits.
    pub(super) fn pass(&mut self, entry: &Entry) {
        self.handed_out.add(entry);
        self.mark = entry.position.next();
    }

    /// For a queue whose entries leave in any order. `first` is the first that is handed out.
    pub(super) fn move_head(&mut self, first: Option<Position>) {
        self.head = first.unwrap_or(self.mark);
    }

    /// Takes back the entries from `unsent` on, which were handed out but never sent. Returns
    /// when the first of them expires.
    pub(super) fn pull_back(
        &mut self,
        unsent: Position,
        tables: &mut Tables,
    ) -> Result<Option<Timestamp>, StoreError> {
        let unsent = unsent.clamp(self.head, self.mark);
        let mut entries = Vec::new();
        self.read((unsent, self.mark), tables, &mut entries, |_| true)?;
        entries.iter().for_each(|entry| self.handed_out.subtract(entry));
        self.mark = unsent;
        // A timer that ran out while its entry was handed out has been deleted.
        let stored = entries.iter().filter(|entry| entry.position < self.spilled);
        for timer in stored.filter_map(|entry| Timer::of_entry(self.owner, entry)) {
            tables.put(Family::Timers, timer.key(tables.shard), Vec::new());
        }
        Ok(entries.iter().filter_map(|entry| entry.expires_at).min())
    }

    /// Records whether a handed-out entry has had its PUBREC.
    pub(super) fn set_released(
        &mut self,
        at: Position,
        released: bool,
        tables: &mut Tables,
    ) -> Result<(), StoreError> {
        if at >= self.spilled {
            if let Some(entry) = self.fresh.as_mut().and_then(|fresh| fresh.get_mut(at)) {
                entry.released = released;
            }
        } else if let Some(entry) = self.get(at, tables)? {
            let value = encode(&Entry { released, ..entry });
            tables.put(Family::Queues, self.key(tables.shard, at), value);
        }
        Ok(())
    }

    /// Removes `entry`, which is a copy of one that is in this queue.
    pub(super) fn remove(&mut self, entry: &Entry, tables: &mut Tables) -> Result<(), StoreError> {
        if entry.position >= self.spilled {
            let removed = self.fresh.as_mut().and_then(|fresh| fresh.remove(entry.position));
            tables.keys -= usize::from(removed.is_some());
        } else {
            tables.delete(Family::Queues, self.key(tables.shard, entry.position));
            if let Some(timer) = Timer::of_entry(self.owner, entry) {
                tables.delete(Family::Timers, timer.key(tables.shard));
            }
            entry.release_body(tables)?;
        }
        self.all.subtract(entry);
        if entry.position < self.mark {
            self.handed_out.subtract(entry);
        } else if entry.position == self.mark {
            self.mark = self.mark.next();
        }
        self.close_up();
        Ok(())
    }

    /// Removes the handed-out entries before `until`.
    pub(super) fn remove_before(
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
        while let Some(entry) = self.fresh.as_mut().and_then(|fresh| fresh.pop_before(until)) {
            self.all.subtract(&entry);
            self.handed_out.subtract(&entry);
            tables.keys -= 1;
        }
        self.head = self.head.max(until);
        self.close_up();
        Ok(())
    }

    /// The oldest entry that has not been handed out. The mark moves up to it.
    pub(super) fn skip_to_waiting(&mut self, tables: &Tables) -> Result<Option<Entry>, StoreError> {
        let oldest = self.first(self.mark, tables)?;
        self.mark = oldest.as_ref().map_or(self.mark, |oldest| oldest.position);
        Ok(oldest)
    }

    /// Forgets the entries in memory, and returns whether some remain on disk.
    pub(super) fn abandon(&mut self) -> bool {
        self.take_fresh().for_each(|entry| self.all.subtract(&entry));
        (self.mark, self.tail, self.handed_out) = (self.spilled, self.spilled, self.all);
        self.all.len > 0
    }

    pub(super) fn fresh(&self) -> impl Iterator<Item = &Entry> {
        self.fresh.iter().flat_map(|fresh| fresh.from(self.spilled))
    }

    fn take_fresh(&mut self) -> impl Iterator<Item = Entry> + use<> {
        self.fresh.take().into_iter().flat_map(|fresh| fresh.into_entries())
    }

    /// Moves the entries in memory to `batch`, and returns when the first of them expires.
    pub(super) fn spill(
        &mut self,
        shard: ShardId,
        bodies: &mut Bodies<'_>,
        batch: &mut Vec<Write>,
    ) -> Option<Timestamp> {
        let first_expiry = self.fresh().filter_map(|entry| entry.expires_at).min();
        for mut entry in self.take_fresh() {
            bodies.place(&mut entry, batch);
            if let Some(timer) = Timer::of_entry(self.owner, &entry) {
                let key = timer.key(shard);
                batch.push(Write::Put { family: Family::Timers, key, value: Vec::new() });
            }
            let key = self.key(shard, entry.position);
            batch.push(Write::Put { family: Family::Queues, key, value: encode(&entry) });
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
        self.all.len > self.fresh.as_ref().map_or(0, |fresh| fresh.len() as u64)
    }

    fn key(&self, shard: ShardId, position: Position) -> Vec<u8> {
        format::key(shard, &[self.owner.0, position.0], &[])
    }
}
