//! The subscriptions that have yet to get all their retained messages.

use std::collections::VecDeque;

use foldhash::HashMap;
use keelmq_protocol::Position;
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
    /// Each filter once, in the order of subscribing.
    order: VecDeque<Box<str>>,
    cursors: HashMap<Box<str>, RetainedCursor>,
    pages_since_input: u8,
    /// Whether there has been a flush since the last filter was added.
    is_flushed: bool,
}

impl RetainedScans {
    /// Whether the next page is to be read now.
    #[inline]
    pub(super) fn is_ready(&self, outbound: &Outbound) -> bool {
        // A page in the stored queue that has not reached the window counts as backlog too.
        self.unfinished.as_ref().is_some_and(|it| it.pages_since_input < MAX_PAGES_IN_A_ROW)
            && outbound.backlog_bytes() < LOW_WATER_BYTES.min(outbound.max_bytes() / 2)
            && (outbound.window.end() >= self.enqueued_until || outbound.window.is_empty())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.unfinished.is_none()
    }

    pub(crate) fn cursor(&self, filter: &str) -> Option<&RetainedCursor> {
        self.unfinished.as_ref()?.cursors.get(filter)
    }

    pub(crate) fn set(&mut self, filter: &str, cursor: RetainedCursor) {
        let scans = self.unfinished.get_or_insert_default();
        scans.is_flushed = false;
        if scans.cursors.insert(filter.into(), cursor).is_none() {
            scans.order.push_back(filter.into());
        }
    }

    pub(super) fn keep_only(&mut self, is_kept: impl Fn(&str) -> bool) {
        let Some(scans) = &mut self.unfinished else { return };
        scans.order.retain(|filter| is_kept(filter));
        scans.cursors.retain(|filter, _| is_kept(filter));
        self.unfinished.take_if(|scans| scans.order.is_empty());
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

    pub(super) fn first(&self) -> Option<(Box<str>, RetainedCursor)> {
        let scans = self.unfinished.as_ref()?;
        let filter = scans.order.front()?;
        Some((filter.clone(), scans.cursors[filter].clone()))
    }

    /// `next` is `None` after the first filter's last page.
    pub(super) fn advance_first(&mut self, next: Option<RetainedCursor>) {
        let Some(scans) = &mut self.unfinished else { return };
        let Some(filter) = scans.order.pop_front() else { return };
        scans.pages_since_input += 1;
        match next {
            Some(cursor) => {
                scans.cursors.insert(filter.clone(), cursor);
                scans.order.push_front(filter);
            }
            None if scans.order.is_empty() => self.unfinished = None,
            None => _ = scans.cursors.remove(&filter),
        }
    }
}
