//! What a worker does around each turn of a connection.

use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};
use std::time::Duration;

use keelmq_storage::ids::ConnectionId;

use super::Worker;
use crate::budget::{Account, Pool, Usage};
use crate::time::{Uptime, earliest};

impl Worker {
    #[inline]
    pub(crate) fn begin_turn(&mut self, id: Option<ConnectionId>) {
        id.into_iter().for_each(|id| self.clients.begin_turn(id, &self.now));
    }

    /// Charges the running connection with `usage`, and with what its client `id` holds.
    #[inline]
    pub(crate) fn settle(
        &mut self,
        account: &mut Account,
        pool: Pool,
        usage: Usage,
        id: Option<ConnectionId>,
        waker: &Waker,
    ) {
        let storing = Usage::storing(id.map_or(0, |id| self.excess_storing_bytes(id)));
        let (budget, now) = (self.shared.budgets.of(pool), self.now.uptime);
        let Some(id) = id else {
            account.settle(budget, usage, |_| {}, waker, now);
            return;
        };
        let outbound = &mut self.clients.own(id).outbound;
        let usage = usage + storing + outbound.usage();
        let share = account.settle(budget, usage, |large| outbound.list_large(large), waker, now);
        outbound.set_max_bytes(share.min(self.settings.max_send_buffer));
    }

    /// `waker` is given if the connection waits to be woken. Returns when it needs a turn for the
    /// worker's sake.
    #[inline]
    pub(crate) fn finish_turn(
        &mut self,
        id: Option<ConnectionId>,
        waker: Option<&Waker>,
    ) -> Option<Uptime> {
        if let Some(client) = id.map(|id| self.clients.own(id)) {
            client.rest();
            waker.into_iter().for_each(|waker| client.park(waker));
        }
        self.pacer.front = None;
        self.review_backlog();
        self.come_back_at.take()
    }

    /// Gives the running connection another turn, even if nothing wakes it.
    pub(crate) fn come_back_after(&mut self, time: Duration) {
        self.come_back_at = earliest([self.come_back_at, Some(self.now.uptime + time)]);
    }

    pub(super) fn pending_for<T>(&mut self, time: Duration) -> Poll<T> {
        self.come_back_after(time);
        Poll::Pending
    }

    /// Whether no connection may read before those with copies to write have had their turn.
    #[inline]
    pub(crate) fn is_overfull(&self) -> bool {
        self.clients.copies.are_overfull()
    }

    /// Sees that what waits for a slice, or for its turn in a line, gets it.
    #[inline]
    pub(super) fn review_backlog(&mut self) {
        let copies = &mut self.clients.copies;
        copies.end_run();
        if copies.has_due() {
            self.requests.wake();
        }
        if copies.are_backed_up() != self.is_backed_up {
            self.is_backed_up = !self.is_backed_up;
            match self.is_backed_up {
                true => self.shared.backed_up_workers.fetch_add(1, Ordering::Relaxed),
                false => self.shared.backed_up_workers.fetch_sub(1, Ordering::Relaxed),
            };
        }
        self.call_next();
    }
}
