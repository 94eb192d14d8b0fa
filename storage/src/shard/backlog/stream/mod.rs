//! A queue that keeps messages by age and size. Each reader has a position in it, and reading
//! removes nothing. History and live messages are one sequence, so a reader misses and repeats none
//! in between.

mod reader;
mod readers;
mod stored;

use std::ops::Bound::{Excluded, Included, Unbounded};
use std::time::Duration;

use keelmq_protocol::{Position, Properties, Property};

use self::reader::{Reader, Standing};
use self::readers::Readers;
pub(super) use self::stored::StoredStream;
use super::context::BacklogContext;
use crate::admin::{Extent, Intervention, LISTED_MEMBERS, StreamReport};
use crate::error::StoreError;
use crate::log::{Amount, Member, MemberId};
use crate::message::{Message, Parts};
use crate::policy::{Retention, StreamPolicy};
use crate::shard::queue::Entry;
use crate::shard::slice::Slice;
use crate::time::Timestamp;

/// The most entries that one step looks at, so that other work gets its turn.
const ENTRIES_PER_STEP: usize = 4096;

/// A reader's step ends once it has read this much, whether or not any of it matched.
const BYTES_PER_STEP: u64 = 4 << 20;

/// The same for all readers together.
const READ_PER_STEP: Amount =
    Amount { len: 4 * ENTRIES_PER_STEP as u64, bytes: 4 * BYTES_PER_STEP };

/// The clock of a reader's node may be ahead, so a start this close to now is taken to mean now.
const CLOCK_SLACK: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Stream {
    /// What it records.
    pattern: Option<Box<str>>,
    /// The last that was configured.
    pub(crate) retention: Retention,
    is_configured: bool,
    readers: Readers,
    /// The first reader that the last step did not get to.
    next_reader: Option<MemberId>,
    /// No entry was queued before this. `None` if there is none.
    oldest: Option<Timestamp>,
    /// The messages that retention took before a reader had them, summed over all readers.
    skipped: u64,
}

impl Stream {
    pub(super) fn configure(&mut self, policy: Option<&StreamPolicy>) {
        self.pattern = policy.map(|policy| policy.pattern.as_str().into());
        self.keep(policy.map(|policy| policy.retention));
    }

    pub(crate) fn keep(&mut self, retention: Option<Retention>) {
        self.retention = retention.unwrap_or(self.retention);
        self.is_configured = retention.is_some();
    }

    pub(crate) fn pattern(&self) -> Option<&str> {
        self.pattern.as_deref()
    }

    pub(super) fn is_unused(&self) -> bool {
        !self.is_configured && self.readers.is_empty()
    }

    pub(super) fn is_aged(&self, now: Timestamp) -> bool {
        self.oldest.is_some_and(|oldest| self.has_outlived(oldest, now))
    }

    pub(super) fn admit(&mut self, message: Message, cx: &mut BacklogContext<'_>) {
        self.oldest.get_or_insert(cx.now);
        self.readers.on_added(cx.queue.tail, &message);
        cx.push(message);
    }

    /// A reader that is known keeps its position.
    pub(crate) fn join(
        &mut self,
        member_id: MemberId,
        member: Member,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        if let Some(mut reader) = self.readers.remove(member_id) {
            reader.member = member;
            // The count for its pattern would include what it publishes itself.
            if reader.member.terms.options.no_local
                && matches!(reader.standing, Standing::Overtaken { .. })
            {
                reader.standing = Standing::Behind;
            }
            self.readers.insert(member_id, reader, true);
            return Ok(());
        }
        // What is past the limits is no part of the history, even if it has not been removed yet.
        let aged = self.retention.max_age.map(|age| cx.now.before(age));
        let asked = member.replay.as_ref().map(|(_, from)| *from).unwrap_or_default();
        let from = if asked > cx.now.after(CLOCK_SLACK) { asked } else { asked.min(cx.now) };
        let cursor = cx.queue.first_since(from.max(aged.unwrap_or_default()), cx.tables)?;
        self.readers.insert(member_id, Reader::new(member, from, cursor), true);
        Ok(())
    }

    pub(crate) fn leave(&mut self, member_id: MemberId) {
        self.readers.remove(member_id);
    }

    pub(crate) fn resolve(&mut self, member_id: MemberId, freed: Amount) {
        self.readers.edit(member_id, |reader| reader.assigned.subtract_all(freed));
    }

    /// Readers go first, so that one who keeps up gets even what is too large to be kept. Returns
    /// whether another step could get further.
    pub(super) fn step(
        &mut self,
        slice: &mut Slice,
        cx: &mut BacklogContext<'_>,
    ) -> Result<bool, StoreError> {
        let has_more = self.assign(slice, cx)? | self.trim(slice, cx)?;
        if has_more && cx.is_format_1 {
            cx.continue_later();
            return Ok(false);
        }
        Ok(has_more)
    }

    /// Gives the readers a turn each. Returns whether another step could get further at once.
    fn assign(
        &mut self,
        slice: &mut Slice,
        cx: &mut BacklogContext<'_>,
    ) -> Result<bool, StoreError> {
        let first = self.next_reader.take().or(self.readers.iter().next().map(|(id, _)| id));
        let Some(first) = first else { return Ok(false) };
        let (mut seen, mut has_more) = (Amount::default(), false);
        for mut range in [(Included(first), Unbounded), (Unbounded, Excluded(first))] {
            while let Some((member_id, is_ready)) = self.readers.next_in(range, cx.is_format_1) {
                if !cx.outbox.can_assign() || !seen.is_under(READ_PER_STEP) || slice.is_spent() {
                    self.next_reader = Some(member_id);
                    return Ok(cx.outbox.can_assign());
                }
                range.0 = Excluded(member_id);
                if is_ready {
                    let read = |it: &mut Reader| it.read(member_id, (&mut seen, &mut *slice), cx);
                    has_more |= self.readers.edit(member_id, read).transpose()? == Some(true);
                }
            }
        }
        Ok(has_more)
    }

    /// Forgets what is assigned, and counts the readers as away until they join anew.
    pub(super) fn recall(&mut self, cx: &BacklogContext<'_>) {
        self.oldest = Some(Timestamp::default());
        for member_id in self.member_ids() {
            self.readers.edit(member_id, |reader| {
                (reader.assigned, reader.member.connection) = (Amount::default(), None);
                reader.cursor = reader.cursor.min(cx.queue.tail);
            });
        }
    }

    /// Removes all readers.
    pub(super) fn clear(&mut self) {
        self.member_ids().into_iter().for_each(|member_id| self.leave(member_id));
    }

    fn member_ids(&self) -> Vec<MemberId> {
        self.readers.iter().map(|(member_id, _)| member_id).collect()
    }

    /// Removes some of what is past the limits, and returns whether more may be. This has to keep up
    /// with what is added, so it goes ahead even if `slice` is spent.
    fn trim(&mut self, slice: &mut Slice, cx: &mut BacklogContext<'_>) -> Result<bool, StoreError> {
        let (now, mut bytes) = (cx.now, cx.queue.all.bytes);
        let max_bytes = self.retention.max_bytes.unwrap_or(u64::MAX);
        if bytes <= max_bytes && !self.is_aged(now) {
            return Ok(false);
        }
        let budget = Amount { len: ENTRIES_PER_STEP as u64, bytes: BYTES_PER_STEP };
        let (mut gone, mut spent, mut oldest) = (Vec::new(), Amount::default(), None);
        cx.queue.read((cx.queue.mark, cx.queue.tail), cx.tables, &mut gone, |entry| {
            let goes = spent.is_under(budget)
                && (bytes > max_bytes || self.has_outlived(entry.queued_at, now));
            if goes {
                let bytes_read = self.bytes_read_to_remove(entry, cx);
                spent.add(bytes_read);
                slice.spend_on_message(bytes_read as usize);
            }
            bytes -= u64::from(entry.size);
            oldest = (!goes).then_some(entry.queued_at);
            goes
        })?;
        self.oldest = oldest;
        self.remove(&gone, cx).map(|()| !spent.is_under(budget))
    }

    /// Returns how many it has removed.
    pub(crate) fn purge(
        &mut self,
        until: Position,
        cx: &mut BacklogContext<'_>,
    ) -> Result<u64, StoreError> {
        let budget = Amount { len: Intervention::PURGE_STEP, bytes: BYTES_PER_STEP };
        let (mut gone, mut spent) = (Vec::new(), Amount::default());
        cx.queue.read((cx.queue.mark, until), cx.tables, &mut gone, |entry| {
            let goes = spent.is_under(budget);
            spent.add(self.bytes_read_to_remove(entry, cx));
            goes
        })?;
        self.remove(&gone, cx).map(|()| gone.len() as u64)
    }

    /// A message is read only to see who misses it. Format 1 does not count that.
    fn bytes_read_to_remove(&self, entry: &Entry, cx: &BacklogContext<'_>) -> u32 {
        if !cx.is_format_1 && self.readers.is_any_before(entry.position) { entry.size } else { 0 }
    }

    /// `oldest` are the first entries of the queue.
    fn remove(&mut self, oldest: &[Entry], cx: &mut BacklogContext<'_>) -> Result<(), StoreError> {
        oldest.iter().try_for_each(|entry| {
            if self.readers.is_any_before(entry.position) {
                self.skipped += self.readers.on_removed(entry, &entry.message(cx.tables)?);
            }
            cx.queue.mark = entry.position;
            cx.queue.remove(entry, cx.tables)
        })
    }

    fn has_outlived(&self, queued_at: Timestamp, now: Timestamp) -> bool {
        self.retention.max_age.is_some_and(|age| queued_at.after(age) < now)
    }

    pub(crate) fn describe(&self, name: &str, extent: Extent) -> StreamReport {
        let describe =
            |it: &Reader| it.member.describe(it.assigned.len, it.lag(extent.end, extent.depth));
        let listed = self.readers.iter().take(LISTED_MEMBERS);
        StreamReport {
            name: name.into(),
            pattern: self.pattern().map(String::from),
            retention: self.retention,
            readers: self.readers.len() as u64,
            listed: listed.map(|(_, reader)| describe(reader)).collect(),
            skipped: self.skipped,
            extent,
        }
    }
}

/// A message with these user properties after its own.
pub(super) fn with_properties(parts: Parts<'_>, added: &[(&str, &str)]) -> Message {
    let added = Properties::build(added.iter().map(|(name, value)| Property::User(name, value)));
    let properties = [parts.properties, added.unwrap_or_default().as_bytes()].concat();
    Message::new(Parts { properties: &properties, ..parts })
}
