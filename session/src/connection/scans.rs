//! The subscriptions that have yet to get all their retained messages.
//!
//! A scan passes over a shard that is down, and comes back to it when it has a leader again.

use std::collections::VecDeque;

use foldhash::HashMap;
use keelmq_protocol::Position;
use keelmq_storage::ids::ShardSet;
use keelmq_storage::session::RetainedCursor;

use crate::outbound::Outbound;

/// The next page is read once the peer's backlog is under this.
const LOW_WATER_BYTES: usize = 128 << 10;

/// At most this many pages are sent before the connection reads again, which is also how it
/// notices a peer that has gone.
const MAX_PAGES_IN_A_ROW: u8 = 16;

#[derive(Default)]
pub(crate) struct RetainedScans {
    /// `None` if there are none.
    unfinished: Option<Box<Unfinished>>,
    /// Where the last page ends in the stored queue.
    pub(super) enqueued_until: Position,
}

#[derive(Default)]
struct Unfinished {
    /// The filters that can go on, each once, in the order of subscribing.
    order: VecDeque<Box<str>>,
    /// The others, which have only shards left that were down.
    postponed: Vec<Box<str>>,
    /// All those shards.
    awaited: ShardSet,
    scans: HashMap<Box<str>, Scan>,
    pages_since_input: u8,
    /// Whether there has been a flush since the last filter was added.
    is_flushed: bool,
}

#[derive(Default)]
struct Scan {
    cursor: RetainedCursor,
    /// The shards that an earlier pass has read.
    done: ShardSet,
    /// Those that this pass has found down.
    missed: ShardSet,
}

impl RetainedScans {
    /// Whether the next page is to be read now.
    #[inline]
    pub(super) fn is_ready(&self, outbound: &Outbound) -> bool {
        let is_due =
            |it: &Unfinished| it.pages_since_input < MAX_PAGES_IN_A_ROW && !it.order.is_empty();
        // A page in the stored queue that has not reached the window counts as backlog too.
        self.unfinished.as_deref().is_some_and(is_due)
            && outbound.backlog_bytes() < LOW_WATER_BYTES.min(outbound.max_bytes() / 2)
            && (outbound.window.end() >= self.enqueued_until || outbound.window.is_empty())
    }

    /// Whether nothing is left to read, at least while the same shards are down.
    pub(crate) fn is_empty(&self) -> bool {
        self.unfinished.as_ref().is_none_or(|it| it.order.is_empty())
    }

    /// Where another connection would have to go on.
    pub(crate) fn cursor(&self, filter: &str) -> Option<RetainedCursor> {
        let scan = self.unfinished.as_ref()?.scans.get(filter)?;
        RetainedCursor::first_in(scan.missed).or_else(|| Some(scan.cursor.clone()))
    }

    pub(crate) fn set(&mut self, filter: &str, cursor: RetainedCursor) {
        let all = self.unfinished.get_or_insert_default();
        all.is_flushed = false;
        let was_postponed = all.postponed.extract_if(.., |it| **it == *filter).count() > 0;
        let scan = Scan { cursor, ..Scan::default() };
        if all.scans.insert(filter.into(), scan).is_none() || was_postponed {
            all.order.push_back(filter.into());
        }
    }

    pub(super) fn keep_only(&mut self, is_kept: impl Fn(&str) -> bool) {
        let Some(all) = &mut self.unfinished else { return };
        all.order.retain(|filter| is_kept(filter));
        all.postponed.retain(|filter| is_kept(filter));
        all.scans.retain(|filter, _| is_kept(filter));
        self.unfinished.take_if(|all| all.scans.is_empty());
    }

    /// Takes the postponed scans up again, if a shard that they wait for is no longer `down`.
    #[inline]
    pub(super) fn resume_postponed(&mut self, down: impl FnOnce() -> ShardSet) {
        if let Some(all) = &mut self.unfinished
            && !all.awaited.without(down()).is_empty()
        {
            all.order.extend(all.postponed.drain(..));
            all.awaited = ShardSet::default();
            all.is_flushed = false;
        }
    }

    /// The peer's input has had its turn. Returns whether a page was waiting for that.
    #[inline]
    pub(crate) fn on_input(&mut self) -> bool {
        let pages = self.unfinished.as_mut().map(|it| std::mem::take(&mut it.pages_since_input));
        pages >= Some(MAX_PAGES_IN_A_ROW)
    }

    /// Whether a flush has to come before the next page. It then counts as done.
    pub(super) fn take_flush(&mut self) -> bool {
        self.unfinished.as_mut().is_some_and(|it| !std::mem::replace(&mut it.is_flushed, true))
    }

    /// The next filter, where it goes on, and the shards that it has read already.
    pub(super) fn first(&self) -> Option<(Box<str>, RetainedCursor, ShardSet)> {
        let all = self.unfinished.as_ref()?;
        let filter = all.order.front()?;
        let Scan { cursor, done, .. } = &all.scans[filter];
        Some((filter.clone(), cursor.clone(), *done))
    }

    /// `next` is `None` after the first filter's last page, which has passed over `skipped`. Returns
    /// that filter's [`Self::cursor`].
    pub(super) fn advance_first(
        &mut self,
        next: Option<RetainedCursor>,
        skipped: ShardSet,
    ) -> Option<RetainedCursor> {
        let all = self.unfinished.as_mut()?;
        let filter = all.order.pop_front()?;
        let scan = all.scans.get_mut(&filter)?;
        all.pages_since_input += 1;
        scan.missed.extend(skipped.without(scan.done));
        match (next, RetainedCursor::first_in(scan.missed)) {
            (Some(cursor), _) => {
                scan.cursor = cursor;
                all.order.push_front(filter.clone());
            }
            (None, Some(cursor)) => {
                all.postponed.push(filter.clone());
                all.awaited.extend(scan.missed);
                *scan =
                    Scan { cursor, done: ShardSet::ALL.without(scan.missed), ..Scan::default() };
            }
            (None, None) => _ = all.scans.remove(&filter),
        }
        self.unfinished.take_if(|all| all.scans.is_empty());
        self.cursor(&filter)
    }
}
