//! A queue that keeps messages by age and size. Each reader has a position in it, and reading
//! removes nothing. History and live messages are one sequence, so there is no seam between them.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::time::Duration;

use keelmq_protocol::{Position, Properties, Property, matches};
use serde::{Deserialize, Serialize};

use super::{ENTRIES_PER_STEP, Lender, Lot, Member, Retention, Scope, Seat, StreamPolicy};
use crate::shard::entry::Entry;
use crate::shard::queue::Amount;
use crate::shard::session::hand_out_limit;
use crate::{Intervention, Message, Parts, StoreError, Timestamp};

/// The user property on the first message after a gap. It says how many are missing.
const SKIPPED: &str = "replay-skipped";

/// The most entries that are read from the queue at once.
const PAGE_LEN: usize = 256;

/// A reader's step ends once it has read this much, whether or not any of it matched.
const BYTES_PER_STEP: u64 = 4 << 20;

/// The same for all readers together.
const READ_PER_STEP: Amount =
    Amount { len: 4 * ENTRIES_PER_STEP as u64, bytes: 4 * BYTES_PER_STEP };

/// A start that is no further ahead means now, by the clock of the reader's node.
const CLOCK_SLACK: Duration = Duration::from_secs(1);

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Stream {
    /// What it records.
    pattern: Option<Box<str>>,
    /// The last that was configured.
    pub(super) retention: Retention,
    is_configured: bool,
    pub(super) readers: BTreeMap<Seat, Reader>,
    /// The first reader that the last step did not get to.
    next_reader: Option<Seat>,
    /// No entry was queued before this. `None` if there is none.
    oldest: Option<Timestamp>,
    /// The messages that retention took before a reader had them, summed over all readers.
    pub(super) skipped: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Reader {
    pub(super) member: Member,
    /// It wants nothing that was queued before this.
    from: Timestamp,
    /// The next entry to look at.
    pub(super) cursor: Position,
    pub(super) lent: Amount,
    /// What it has missed, and has not been told of.
    skipped: u64,
}

impl Stream {
    pub(super) fn configure(&mut self, policy: Option<&StreamPolicy>) {
        self.pattern = policy.map(|policy| policy.pattern.as_str().into());
        self.keep(policy.map(|policy| policy.retention));
    }

    pub(super) fn keep(&mut self, retention: Option<Retention>) {
        self.retention = retention.unwrap_or(self.retention);
        self.is_configured = retention.is_some();
    }

    pub(super) fn pattern(&self) -> Option<&str> {
        self.pattern.as_deref()
    }

    pub(super) fn is_deserted(&self) -> bool {
        !self.is_configured && self.readers.is_empty()
    }

    pub(super) fn is_followed(&self) -> bool {
        self.readers.values().any(|reader| reader.member.attendance.is_some())
    }

    pub(super) fn is_aged(&self, now: Timestamp) -> bool {
        self.oldest.is_some_and(|oldest| self.has_outlived(oldest, now))
    }

    pub(super) fn admit(&mut self, message: Message, scope: &mut Scope<'_>) {
        self.oldest.get_or_insert(scope.now);
        scope.push(message);
    }

    /// A reader that is known keeps its position.
    pub(super) fn join(
        &mut self,
        seat: Seat,
        member: Member,
        scope: &mut Scope<'_>,
    ) -> Result<(), StoreError> {
        if let Some(reader) = self.readers.get_mut(&seat) {
            reader.member = member;
            return Ok(());
        }
        // What is past the limits is no part of the history, even if it has not been removed yet.
        let aged = self.retention.max_age.map(|age| scope.now.before(age));
        let asked = member.replay.as_ref().map(|(_, from)| *from).unwrap_or_default();
        let from = if asked > scope.now.after(CLOCK_SLACK) { asked } else { asked.min(scope.now) };
        let cursor = scope.queue.first_since(from.max(aged.unwrap_or_default()), scope.tables)?;
        let lent = Amount::default();
        self.readers.insert(seat, Reader { member, from, cursor, lent, skipped: 0 });
        Ok(())
    }

    pub(super) fn leave(&mut self, seat: Seat) {
        self.readers.remove(&seat);
    }

    pub(super) fn settle(&mut self, seat: Seat, freed: Amount) {
        if let Some(Reader { lent, .. }) = self.readers.get_mut(&seat) {
            lent.len = lent.len.saturating_sub(freed.len);
            lent.bytes = lent.bytes.saturating_sub(freed.bytes);
        }
    }

    /// Readers go first, so that one who keeps up gets even what is too large to be kept.
    pub(super) fn step(&mut self, scope: &mut Scope<'_>) -> Result<(), StoreError> {
        let has_more = self.lend(scope)?;
        if self.trim(scope)? || has_more {
            scope.go_on();
        }
        Ok(())
    }

    /// Gives the readers a turn each. Returns whether another step could get further at once.
    fn lend(&mut self, scope: &mut Scope<'_>) -> Result<bool, StoreError> {
        let first = self.next_reader.take().or(self.readers.keys().next().copied());
        let Some(first) = first else { return Ok(false) };
        let (mut seen, mut has_more) = (Amount::default(), false);
        for seats in [(Included(first), Unbounded), (Unbounded, Excluded(first))] {
            for (seat, reader) in self.readers.range_mut(seats) {
                if !scope.outbox.can_lend() || !seen.is_under(READ_PER_STEP) {
                    self.next_reader = Some(*seat);
                    return Ok(scope.outbox.can_lend());
                }
                has_more |= reader.read(*seat, &mut seen, scope)?;
            }
        }
        Ok(has_more)
    }

    /// Forgets what is lent, and counts the readers as away until they join anew.
    pub(super) fn recall(&mut self, scope: &Scope<'_>) {
        self.oldest = Some(Timestamp::default());
        for reader in self.readers.values_mut() {
            (reader.lent, reader.member.attendance) = (Amount::default(), None);
            reader.cursor = reader.cursor.min(scope.queue.tail);
        }
    }

    /// Removes some of what is past the limits, and returns whether more may be.
    fn trim(&mut self, scope: &mut Scope<'_>) -> Result<bool, StoreError> {
        let (now, mut bytes) = (scope.now, scope.queue.all.bytes);
        let max_bytes = self.retention.max_bytes.unwrap_or(u64::MAX);
        if bytes <= max_bytes && !self.is_aged(now) {
            return Ok(false);
        }
        let (mut gone, mut count, mut oldest) = (Vec::new(), 0, None);
        scope.queue.read(
            (scope.queue.mark, scope.queue.tail),
            scope.tables,
            &mut gone,
            |entry| {
                let goes = count < ENTRIES_PER_STEP
                    && (bytes > max_bytes || self.has_outlived(entry.queued_at, now));
                (count, bytes) = (count + 1, bytes - u64::from(entry.size));
                oldest = (!goes).then_some(entry.queued_at);
                goes
            },
        )?;
        self.oldest = oldest;
        self.remove(&gone, scope).map(|()| gone.len() == ENTRIES_PER_STEP)
    }

    /// Returns how many it has removed.
    pub(super) fn purge(
        &mut self,
        until: Position,
        scope: &mut Scope<'_>,
    ) -> Result<u64, StoreError> {
        let (step, mut gone) = (Intervention::PURGE_STEP as usize, Vec::new());
        scope.queue.read_up_to(step, (scope.queue.mark, until), scope.tables, &mut gone)?;
        self.remove(&gone, scope).map(|()| gone.len() as u64)
    }

    /// `oldest` are the first entries of the queue.
    fn remove(&mut self, oldest: &[Entry], scope: &mut Scope<'_>) -> Result<(), StoreError> {
        oldest.iter().try_for_each(|entry| {
            self.skip(entry, scope)?;
            scope.queue.mark = entry.position;
            scope.queue.remove(entry, scope.tables)
        })
    }

    /// Moves the readers that have not reached `entry` past it.
    fn skip(&mut self, entry: &Entry, scope: &mut Scope<'_>) -> Result<(), StoreError> {
        let mut behind =
            self.readers.values_mut().filter(|it| it.cursor <= entry.position).peekable();
        if behind.peek().is_none() {
            return Ok(());
        }
        let message = entry.message(scope.tables)?;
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
}

impl Reader {
    /// Lends what it has room for. Returns whether it has stopped with room to spare.
    fn read(
        &mut self,
        seat: Seat,
        seen_by_all: &mut Amount,
        scope: &mut Scope<'_>,
    ) -> Result<bool, StoreError> {
        let Some(attendance) = self.member.attendance else { return Ok(false) };
        let window = hand_out_limit(attendance.window);
        let budget = Amount { len: ENTRIES_PER_STEP as u64, bytes: BYTES_PER_STEP };
        let (mut seen, mut page, mut entries) = (Amount::default(), Vec::new(), Vec::new());
        let (skipped, tail) = (self.skipped, scope.queue.tail);
        while self.cursor < tail && self.lent.is_under(window) && seen.is_under(budget) {
            let from = self.cursor.max(scope.queue.head);
            scope.queue.read_up_to(PAGE_LEN, (from, tail), scope.tables, &mut page)?;
            if page.is_empty() {
                self.cursor = tail;
            }
            for entry in page.drain(..) {
                if !self.lent.is_under(window) || !seen.is_under(budget) {
                    break;
                }
                seen.add(&entry);
                seen_by_all.add(&entry);
                self.cursor = entry.position.next();
                let message = entry.message(scope.tables)?;
                if self.wants(&entry, &message) && !message.parts().has_expired(scope.now) {
                    let message = self.tell_of_gap(message);
                    let parts = message.parts();
                    self.lent.add_size(parts.size() as u32);
                    let grant = self.member.terms.grant_apart(parts.qos, parts.retain);
                    entries.push((entry.position, grant, message));
                }
            }
        }
        if !entries.is_empty() {
            let lot = Lot { backlog: scope.key, seat, lender: Lender::Stream { skipped }, entries };
            scope.outbox.lend(lot);
        }
        Ok(self.cursor < tail && self.lent.is_under(window))
    }

    fn wants(&self, entry: &Entry, message: &Message) -> bool {
        let Member { client_id, terms, replay: Some((pattern, _)), .. } = &self.member else {
            return false;
        };
        let is_own = terms.options.no_local && message.parts().origin == client_id.as_bytes();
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
