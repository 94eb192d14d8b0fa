//! A queue that keeps messages by age and size. Each reader has a position in it, and reading
//! removes nothing. History and live messages are one sequence, so a reader misses and repeats none
//! in between.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::time::Duration;

use keelmq_protocol::{Position, Properties, Property, matches};
use serde::{Deserialize, Serialize};

use super::context::BacklogContext;
use crate::admin::{Extent, Intervention, LISTED_MEMBERS, StreamReport};
use crate::error::StoreError;
use crate::log::{Amount, Assigner, AssignmentBatch, Member, MemberId};
use crate::message::{Message, Parts};
use crate::policy::{Retention, StreamPolicy};
use crate::shard::queue::{Entry, HandOutLimit};
use crate::time::Timestamp;

/// The most entries that one step looks at, so that other work gets its turn.
const ENTRIES_PER_STEP: usize = 4096;

/// The user property on the first message after a gap. It says how many are missing.
const SKIPPED: &str = "replay-skipped";

/// The most entries that are read from the queue at once.
const PAGE_LEN: usize = 256;

/// A reader's step ends once it has read this much, whether or not any of it matched.
const BYTES_PER_STEP: u64 = 4 << 20;

/// The same for all readers together.
const READ_PER_STEP: Amount =
    Amount { len: 4 * ENTRIES_PER_STEP as u64, bytes: 4 * BYTES_PER_STEP };

/// The clock of a reader's node may be ahead, so a start this close to now is taken to mean now.
const CLOCK_SLACK: Duration = Duration::from_secs(1);

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Stream {
    /// What it records.
    pattern: Option<Box<str>>,
    /// The last that was configured.
    pub(crate) retention: Retention,
    is_configured: bool,
    pub(crate) readers: BTreeMap<MemberId, StreamReader>,
    /// The first reader that the last step did not get to.
    next_reader: Option<MemberId>,
    /// No entry was queued before this. `None` if there is none.
    oldest: Option<Timestamp>,
    /// The messages that retention took before a reader had them, summed over all readers.
    pub(crate) skipped: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StreamReader {
    pub(crate) member: Member,
    /// It wants nothing that was queued before this.
    from: Timestamp,
    /// The next entry to look at.
    pub(crate) cursor: Position,
    pub(super) assigned: Amount,
    /// What it has missed, and has not been told of.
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
        cx.push(message);
    }

    /// A reader that is known keeps its position.
    pub(crate) fn join(
        &mut self,
        member_id: MemberId,
        member: Member,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        if let Some(reader) = self.readers.get_mut(&member_id) {
            reader.member = member;
            return Ok(());
        }
        // What is past the limits is no part of the history, even if it has not been removed yet.
        let aged = self.retention.max_age.map(|age| cx.now.before(age));
        let asked = member.replay.as_ref().map(|(_, from)| *from).unwrap_or_default();
        let from = if asked > cx.now.after(CLOCK_SLACK) { asked } else { asked.min(cx.now) };
        let cursor = cx.queue.first_since(from.max(aged.unwrap_or_default()), cx.tables)?;
        let assigned = Amount::default();
        self.readers.insert(member_id, StreamReader { member, from, cursor, assigned, skipped: 0 });
        Ok(())
    }

    pub(crate) fn leave(&mut self, member_id: MemberId) {
        self.readers.remove(&member_id);
    }

    pub(crate) fn resolve(&mut self, member_id: MemberId, freed: Amount) {
        if let Some(StreamReader { assigned, .. }) = self.readers.get_mut(&member_id) {
            assigned.len = assigned.len.saturating_sub(freed.len);
            assigned.bytes = assigned.bytes.saturating_sub(freed.bytes);
        }
    }

    /// Readers go first, so that one who keeps up gets even what is too large to be kept.
    pub(crate) fn step(&mut self, cx: &mut BacklogContext<'_>) -> Result<(), StoreError> {
        let has_more = self.assign(cx)?;
        if self.trim(cx)? || has_more {
            cx.continue_later();
        }
        Ok(())
    }

    /// Gives the readers a turn each. Returns whether another step could get further at once.
    fn assign(&mut self, cx: &mut BacklogContext<'_>) -> Result<bool, StoreError> {
        let first = self.next_reader.take().or(self.readers.keys().next().copied());
        let Some(first) = first else { return Ok(false) };
        let (mut seen, mut has_more) = (Amount::default(), false);
        for member_ids in [(Included(first), Unbounded), (Unbounded, Excluded(first))] {
            for (member_id, reader) in self.readers.range_mut(member_ids) {
                if !cx.outbox.can_assign() || !seen.is_under(READ_PER_STEP) {
                    self.next_reader = Some(*member_id);
                    return Ok(cx.outbox.can_assign());
                }
                has_more |= reader.read(*member_id, &mut seen, cx)?;
            }
        }
        Ok(has_more)
    }

    /// Forgets what is assigned, and counts the readers as away until they join anew.
    pub(super) fn recall(&mut self, cx: &BacklogContext<'_>) {
        self.oldest = Some(Timestamp::default());
        for reader in self.readers.values_mut() {
            (reader.assigned, reader.member.connection) = (Amount::default(), None);
            reader.cursor = reader.cursor.min(cx.queue.tail);
        }
    }

    /// Removes some of what is past the limits, and returns whether more may be.
    fn trim(&mut self, cx: &mut BacklogContext<'_>) -> Result<bool, StoreError> {
        let (now, mut bytes) = (cx.now, cx.queue.all.bytes);
        let max_bytes = self.retention.max_bytes.unwrap_or(u64::MAX);
        if bytes <= max_bytes && !self.is_aged(now) {
            return Ok(false);
        }
        let (mut gone, mut count, mut oldest) = (Vec::new(), 0, None);
        cx.queue.read((cx.queue.mark, cx.queue.tail), cx.tables, &mut gone, |entry| {
            let goes = count < ENTRIES_PER_STEP
                && (bytes > max_bytes || self.has_outlived(entry.queued_at, now));
            (count, bytes) = (count + 1, bytes - u64::from(entry.size));
            oldest = (!goes).then_some(entry.queued_at);
            goes
        })?;
        self.oldest = oldest;
        self.remove(&gone, cx).map(|()| gone.len() == ENTRIES_PER_STEP)
    }

    /// Returns how many it has removed.
    pub(crate) fn purge(
        &mut self,
        until: Position,
        cx: &mut BacklogContext<'_>,
    ) -> Result<u64, StoreError> {
        let (step, mut gone) = (Intervention::PURGE_STEP as usize, Vec::new());
        cx.queue.read_up_to(step, (cx.queue.mark, until), cx.tables, &mut gone)?;
        self.remove(&gone, cx).map(|()| gone.len() as u64)
    }

    /// `oldest` are the first entries of the queue.
    fn remove(&mut self, oldest: &[Entry], cx: &mut BacklogContext<'_>) -> Result<(), StoreError> {
        oldest.iter().try_for_each(|entry| {
            self.skip(entry, cx)?;
            cx.queue.mark = entry.position;
            cx.queue.remove(entry, cx.tables)
        })
    }

    /// Moves the readers that have not reached `entry` past it.
    fn skip(&mut self, entry: &Entry, cx: &mut BacklogContext<'_>) -> Result<(), StoreError> {
        let mut behind =
            self.readers.values_mut().filter(|it| it.cursor <= entry.position).peekable();
        if behind.peek().is_none() {
            return Ok(());
        }
        let message = entry.message(cx.tables)?;
        for reader in behind {
            let missed = u64::from(reader.wants(entry, &message));
            (reader.cursor, reader.skipped) = (entry.position.next(), reader.skipped + missed);
            self.skipped += missed;
        }
        Ok(())
    }

    fn has_outlived(&self, queued_at: Timestamp, now: Timestamp) -> bool {
        self.retention.max_age.is_some_and(|age| queued_at.after(age) < now)
    }

    pub(crate) fn describe(&self, name: &str, extent: Extent) -> StreamReport {
        let lag = |cursor: Position| extent.end.0.saturating_sub(cursor.0).min(extent.depth);
        let listed = self.readers.values().take(LISTED_MEMBERS);
        StreamReport {
            name: name.into(),
            pattern: self.pattern().map(String::from),
            retention: self.retention,
            readers: self.readers.len() as u64,
            listed: listed.map(|it| it.member.describe(it.assigned.len, lag(it.cursor))).collect(),
            skipped: self.skipped,
            extent,
        }
    }
}

impl StreamReader {
    /// Assigns what it has room for. Returns whether it has stopped with room to spare.
    fn read(
        &mut self,
        member_id: MemberId,
        seen_by_all: &mut Amount,
        cx: &mut BacklogContext<'_>,
    ) -> Result<bool, StoreError> {
        let Some(connection) = self.member.connection else { return Ok(false) };
        let window = HandOutLimit::of_window(connection.window, false).most;
        let budget = Amount { len: ENTRIES_PER_STEP as u64, bytes: BYTES_PER_STEP };
        let (mut seen, mut page, mut entries) = (Amount::default(), Vec::new(), Vec::new());
        let (skipped, tail) = (self.skipped, cx.queue.tail);
        while self.cursor < tail && self.assigned.is_under(window) && seen.is_under(budget) {
            let from = self.cursor.max(cx.queue.head);
            cx.queue.read_up_to(PAGE_LEN, (from, tail), cx.tables, &mut page)?;
            if page.is_empty() {
                self.cursor = tail;
            }
            for entry in page.drain(..) {
                if !self.assigned.is_under(window) || !seen.is_under(budget) {
                    break;
                }
                seen.add(entry.size);
                seen_by_all.add(entry.size);
                self.cursor = entry.position.next();
                let message = entry.message(cx.tables)?;
                if self.wants(&entry, &message) && !message.parts().has_expired(cx.now) {
                    let message = self.tell_of_gap(message);
                    let parts = message.parts();
                    self.assigned.add(parts.size() as u32);
                    let grant = self.member.terms.grant_from_backlog(parts.qos, parts.retain);
                    entries.push((entry.position, grant, message));
                }
            }
        }
        if !entries.is_empty() {
            let batch = AssignmentBatch {
                backlog: cx.key,
                member_id,
                assigner: Assigner::Stream { skipped },
                entries,
            };
            cx.outbox.assign(batch);
        }
        Ok(self.cursor < tail && self.assigned.is_under(window))
    }

    fn wants(&self, entry: &Entry, message: &Message) -> bool {
        let Member { client_id, terms, replay: Some((pattern, _)), .. } = &self.member else {
            return false;
        };
        let is_own = terms.options.no_local && message.parts().publisher == client_id.as_bytes();
        entry.queued_at >= self.from && !is_own && matches(pattern, message.topic())
    }

    fn tell_of_gap(&mut self, message: Message) -> Message {
        match std::mem::take(&mut self.skipped) {
            0 => message,
            skipped => with_properties(message.parts(), &[(SKIPPED, &skipped.to_string())]),
        }
    }
}

/// A message with these user properties after its own.
pub(super) fn with_properties(parts: Parts<'_>, added: &[(&str, &str)]) -> Message {
    let added = Properties::build(added.iter().map(|(name, value)| Property::User(name, value)));
    let properties = [parts.properties, added.unwrap_or_default().as_bytes()].concat();
    Message::new(Parts { properties: &properties, ..parts })
}
