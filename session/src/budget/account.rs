//! One connection's side of a budget.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use keelmq_storage::message::Message;

use super::{Budget, Usage};
use crate::time::Uptime;

/// This much is a part of what any connection costs, and not of a budget. Nearly all stay below it.
pub(crate) const FREE_BYTES: usize = 2 << 10;

/// A connection that waits for room asks again after this time, which looks for stalled peers.
pub(crate) const RETRY_PERIOD: Duration = Duration::from_millis(500);

/// From this size on, a message counts once, however many connections hold it.
const LARGE_MESSAGE_BYTES: usize = 16 << 10;

/// What a connection holds is counted again once this part of it may have changed.
const RECOUNT_FRACTION: usize = 8;

/// It takes no lock while the connection holds no more than [`FREE_BYTES`].
#[derive(Default)]
pub struct Account(Option<Box<Open>>);

struct Open {
    budget: Arc<Budget>,
    key: usize,
    reservation: Reservation,
    /// What the entry is charged with.
    counted_bytes: usize,
    /// What the peer has sent or read since the last report, and since the last count.
    unreported_bytes: usize,
    uncounted_bytes: usize,
    is_evicted: bool,
}

/// The room for the packet that is being read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reservation {
    None,
    Asked,
    Granted,
    /// The packet is handled. It stays reserved until what has become of it is counted.
    Used,
}

/// The address and the size of each large message that a connection holds.
#[derive(Default)]
pub struct LargeMessages(Vec<(usize, usize)>);

impl Account {
    /// Reports what the connection holds, and returns how far its send buffer may grow.
    #[inline]
    pub fn settle(
        &mut self,
        budget: &Arc<Budget>,
        usage: Usage,
        list_large: impl FnOnce(&mut LargeMessages),
        waker: &Waker,
        now: Uptime,
    ) -> usize {
        let is_free = usage.total_bytes() <= FREE_BYTES && !budget.lists_everyone;
        if is_free && self.0.as_ref().is_none_or(|open| open.may_close()) {
            self.0 = None;
            return usize::MAX;
        }
        self.open_in(budget, waker, now).report(usage, list_large, waker, now)
    }

    /// Whether the rest of a packet of `bytes` may be read. If not, `waker` is woken once it may.
    pub(crate) fn reserve(
        &mut self,
        budget: &Arc<Budget>,
        bytes: usize,
        waker: &Waker,
        now: Uptime,
    ) -> bool {
        let Open { budget, key, reservation, .. } = self.open_in(budget, waker, now);
        let is_granted = budget.edit(|ledger| {
            // It is running, and needs no waking if it gets its room at once.
            ledger.entries[*key].waker = Waker::noop().clone();
            if *reservation != Reservation::Asked {
                ledger.ask(*key, bytes, now);
            }
            ledger.grant_waiting();
            ledger.sweep(now);
            let entry = &mut ledger.entries[*key];
            entry.waker = waker.clone();
            entry.reserved_bytes > 0
        });
        *reservation = if is_granted { Reservation::Granted } else { Reservation::Asked };
        is_granted
    }

    #[inline]
    pub(crate) fn has_reservation(&self) -> bool {
        self.0.as_ref().is_some_and(|open| open.reservation == Reservation::Granted)
    }

    #[inline]
    pub(crate) fn end_reservation(&mut self) {
        if let Some(open) = self.0.as_mut().filter(|it| it.reservation != Reservation::None) {
            open.reservation = Reservation::Used;
        }
    }

    /// The peer has sent or read this much.
    #[inline]
    pub(crate) fn on_progress(&mut self, bytes: usize) {
        if let Some(open) = &mut self.0 {
            open.unreported_bytes += bytes;
        }
    }

    /// True once, when the connection has been chosen to make room.
    #[inline]
    pub(crate) fn take_eviction(&mut self) -> bool {
        let Some(open) = self.0.as_mut().filter(|open| !open.is_evicted) else { return false };
        open.is_evicted = open.budget.edit(|ledger| ledger.entries[open.key].is_evicted);
        open.is_evicted
    }

    /// Ready if the connection is chosen to make room, and has not been told before.
    pub fn poll_eviction(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(Open { budget, key, .. }) = self.0.as_deref() {
            budget.edit(|ledger| ledger.entries[*key].waker.clone_from(cx.waker()));
        }
        if self.take_eviction() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// A client moves to another budget when it has logged in.
    fn open_in(&mut self, budget: &Arc<Budget>, waker: &Waker, now: Uptime) -> &mut Open {
        self.0.take_if(|open| !Arc::ptr_eq(&open.budget, budget));
        self.0.get_or_insert_with(|| {
            Box::new(Open {
                budget: budget.clone(),
                key: budget.edit(|ledger| ledger.open(waker, now)),
                reservation: Reservation::None,
                counted_bytes: 0,
                unreported_bytes: 0,
                uncounted_bytes: 0,
                is_evicted: false,
            })
        })
    }
}

impl Open {
    fn may_close(&self) -> bool {
        matches!(self.reservation, Reservation::None | Reservation::Used)
    }

    fn report(
        &mut self,
        usage: Usage,
        list_large: impl FnOnce(&mut LargeMessages),
        waker: &Waker,
        now: Uptime,
    ) -> usize {
        let moved_bytes = std::mem::take(&mut self.unreported_bytes);
        self.uncounted_bytes += moved_bytes;
        let changed_bytes = self.uncounted_bytes + usage.total_bytes().abs_diff(self.counted_bytes);
        let large = (changed_bytes > self.counted_bytes / RECOUNT_FRACTION).then(|| {
            (self.counted_bytes, self.uncounted_bytes) = (usage.total_bytes(), 0);
            let mut large = LargeMessages::default();
            list_large(&mut large);
            large
        });
        self.budget.edit(|ledger| {
            if self.reservation == Reservation::Used {
                self.reservation = Reservation::None;
                ledger.end_reservation(self.key);
            }
            large.into_iter().for_each(|large| ledger.charge(self.key, usage, large));
            let entry = &mut ledger.entries[self.key];
            entry.progress.record(moved_bytes, usage.due_bytes, now);
            entry.is_reader = usage.is_reader;
            entry.waker.clone_from(waker);
            if entry.is_evicted && !self.is_evicted {
                waker.wake_by_ref();
            }
            ledger.sweep(now);
            ledger.share_bytes()
        })
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.budget.edit(|ledger| ledger.close(self.key));
    }
}

impl LargeMessages {
    /// A message that is not large is left out.
    pub(crate) fn add(&mut self, message: &Message) {
        let bytes = message.as_stored().len();
        self.0.extend((bytes >= LARGE_MESSAGE_BYTES).then_some((message.address(), bytes)));
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, usize)> {
        self.0.iter().copied()
    }

    pub(super) fn bytes(&self) -> usize {
        self.iter().map(|(_, bytes)| bytes).sum()
    }
}
