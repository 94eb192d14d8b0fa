//! One reader of a stream: where it stands, and how it is given its next entries.

use keelmq_protocol::{Position, matches};
use serde::{Deserialize, Serialize};

use super::{BYTES_PER_STEP, ENTRIES_PER_STEP, with_properties};
use crate::error::StoreError;
use crate::log::{Amount, Assigner, AssignmentBatch, Member, MemberId};
use crate::message::Message;
use crate::shard::backlog::context::BacklogContext;
use crate::shard::queue::{Entry, HandOutLimit};
use crate::shard::slice::{KEY_UNITS, Slice};
use crate::time::Timestamp;

/// The user property on the first message after a gap. It says how many are missing.
const SKIPPED: &str = "replay-skipped";

/// The fewest and the most entries that are read from the queue at once.
const MIN_PAGE_LEN: u64 = 32;
const MAX_PAGE_LEN: u64 = 256;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Reader {
    pub(super) member: Member,
    /// It wants nothing that was queued before this.
    from: Timestamp,
    /// The next entry to look at, unless its standing says otherwise.
    pub(super) cursor: Position,
    pub(super) assigned: Amount,
    /// What it has missed, and has not been told of.
    pub(super) skipped: u64,
    /// Format 1 has no such field, so this is stored beside the reader.
    #[serde(skip)]
    pub(super) standing: Standing,
    #[serde(skip)]
    pub(super) is_changed: bool,
}

/// What spares a stream from looking at a reader for each message that comes or goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Standing {
    /// Any entry from its cursor on may be for it.
    #[default]
    Behind,
    /// The entry at its cursor is the only one that matches its pattern.
    OneBehind,
    /// It has had all that matches its pattern.
    CaughtUp,
    /// Retention has passed it, so it goes on at the oldest entry. It misses all that is removed and
    /// matches its pattern. That is counted once for all readers of the pattern, and this is where
    /// the count stood when `skipped` was last brought up to date.
    Overtaken { missed_before: u64 },
}

impl Reader {
    pub(super) fn new(member: Member, from: Timestamp, cursor: Position) -> Self {
        let (assigned, standing) = Default::default();
        Self { member, from, cursor, assigned, skipped: 0, standing, is_changed: false }
    }

    pub(super) fn pattern(&self) -> Option<&str> {
        self.member.replay.as_ref().map(|(pattern, _)| &**pattern)
    }

    /// Whether it is connected, has room, and may have something to read.
    pub(super) fn is_ready(&self) -> bool {
        self.standing != Standing::CaughtUp && self.assigned.is_under(self.window())
    }

    /// How far it is from the `end` of a stream of `depth` entries.
    pub(super) fn lag(&self, end: Position, depth: u64) -> u64 {
        match self.standing {
            Standing::Behind | Standing::OneBehind => {
                end.0.saturating_sub(self.cursor.0).min(depth)
            }
            Standing::CaughtUp => 0,
            Standing::Overtaken { .. } => depth,
        }
    }

    /// Assigns what it has room for. It must be ready, and `slice` must not be spent. Returns whether
    /// it has stopped with room to spare.
    pub(super) fn read(
        &mut self,
        member_id: MemberId,
        (seen_by_all, slice): (&mut Amount, &mut Slice),
        cx: &mut BacklogContext<'_>,
    ) -> Result<bool, StoreError> {
        let (window, skipped) = (self.window(), self.skipped);
        let until = match std::mem::take(&mut self.standing) {
            Standing::OneBehind => self.cursor.next(),
            _ => cx.queue.tail,
        };
        let budget = Amount { len: ENTRIES_PER_STEP as u64, bytes: BYTES_PER_STEP };
        let (mut seen, mut page, mut entries) = (Amount::default(), Vec::new(), Vec::new());
        let may_read = |assigned: Amount, seen: Amount, slice: &Slice| {
            assigned.is_under(window) && seen.is_under(budget) && !slice.is_spent()
        };
        while self.cursor < until && may_read(self.assigned, seen, slice) {
            let len = (window.len - self.assigned.len).clamp(MIN_PAGE_LEN, MAX_PAGE_LEN) as usize;
            let from = self.cursor.max(cx.queue.head).min(until);
            cx.queue.read_up_to(len, (from, until), cx.tables, &mut page)?;
            if page.is_empty() {
                self.cursor = until;
            }
            for entry in page.drain(..) {
                if !may_read(self.assigned, seen, slice) {
                    break;
                }
                seen.add(entry.size);
                seen_by_all.add(entry.size);
                slice.spend_on_message(entry.size as usize);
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
        slice.spend(KEY_UNITS);
        if !entries.is_empty() {
            let assigner = Assigner::Stream { skipped };
            cx.outbox.assign(AssignmentBatch { backlog: cx.key, member_id, assigner, entries });
        }
        // In format 1 a reader looks at every entry, and that counts towards the end of a step.
        if self.cursor >= until && !cx.is_format_1 {
            self.standing = Standing::CaughtUp;
        }
        Ok(self.cursor < until && self.assigned.is_under(window))
    }

    pub(super) fn wants(&self, entry: &Entry, message: &Message) -> bool {
        let Member { client_id, terms, replay: Some((pattern, _)), .. } = &self.member else {
            return false;
        };
        let is_own = terms.options.no_local && message.parts().publisher == client_id.as_bytes();
        entry.queued_at >= self.from && !is_own && matches(pattern, message.topic())
    }

    fn window(&self) -> Amount {
        let limit = self.member.connection.map(|it| HandOutLimit::of_window(it.window, false).most);
        limit.unwrap_or_default()
    }

    fn tell_of_gap(&mut self, message: Message) -> Message {
        match std::mem::take(&mut self.skipped) {
            0 => message,
            skipped => with_properties(message.parts(), &[(SKIPPED, &skipped.to_string())]),
        }
    }
}
