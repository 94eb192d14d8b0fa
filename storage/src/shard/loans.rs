//! The entries of a session's queue that backlogs have lent it. They are sent like any other, and
//! their lenders hear how each has ended.

use std::collections::{BTreeMap, VecDeque};

use keelmq_protocol::{Position, QoS};
use serde::{Deserialize, Serialize};

use super::backlog::{Lender, Lot, Outcome, Seat};
use super::queue::Amount;
use super::seats::Place;
use super::session::{Context, Presence, Session};
use super::{Effects, Outbox, Shard};
use crate::ids::SessionId;
use crate::{DropCause, SessionKey, StoreError, Timestamp};

/// The state of a session that takes, or has taken, from a backlog.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Borrower {
    /// By filter.
    pub(super) places: BTreeMap<Box<str>, Place>,
    pub(super) last_seat: u64,
    /// In order of position.
    loans: VecDeque<Loan>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Loan {
    /// In the session's queue, and in the backlog's.
    position: Position,
    source: Position,
    backlog: SessionKey,
    seat: Seat,
    size: u32,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    /// With when its time to be acknowledged began, and how many milliseconds that is.
    Job(Option<(Timestamp, u32)>),
    /// A job at QoS 2 that an earlier connection may have begun.
    Kept,
    Replayed,
}

impl Shard {
    /// Queues a lot. It is no larger than a window, and so is exempt from the quota.
    pub(super) fn borrow(
        &mut self,
        lot: Lot,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let Lot { backlog, seat, lender, entries } = lot;
        let (id, now) = (seat.session.id, self.header.now);
        let (kind, skipped) = match lender {
            Lender::Group { ack_timeout, .. } => {
                (Kind::Job(ack_timeout.map(|it| (now, it.as_millis() as u32))), 0)
            }
            Lender::Stream { skipped } => (Kind::Replayed, skipped),
        };
        let loan = |position, source, size| Loan { position, source, backlog, seat, size, kind };
        if !self.sessions.get(&id).is_some_and(|session| session.takes(seat, lender)) {
            for (source, ..) in entries {
                loan(source, source, 0).settle(Outcome::Unsent, &mut self.header.outbox);
            }
            return Ok(());
        }
        self.timed.extend(matches!(kind, Kind::Job(Some(_))).then_some(id));
        self.edit(id, effects, |session, cx| {
            session.inflight.drops.add(DropCause::Retention, skipped);
            cx.drops.add(DropCause::Retention, skipped);
            let loans = &mut session.inflight.borrower.get_or_insert_default().loans;
            for (source, grant, message) in entries {
                loans.push_back(loan(
                    session.inflight.queue.tail,
                    source,
                    message.parts().size() as u32,
                ));
                session.inflight.queue.push(message, grant, now, cx.tables);
            }
            session.hand_out(cx)
        })
    }

    /// Gives back what a subscription that is ending has borrowed and not handed out. Otherwise
    /// each new seat would add another window to a queue that no quota limits.
    pub(super) fn return_unsent(
        &mut self,
        id: SessionId,
        filter: &str,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let borrower = self.sessions.get(&id).and_then(|it| it.inflight.borrower.as_ref());
        let Some(seat) = borrower.and_then(|it| Some(it.places.get(filter)?.number)) else {
            return Ok(());
        };
        self.edit(id, effects, |session, cx| {
            let Some(borrower) = &mut session.inflight.borrower else { return Ok(()) };
            let (queue, mut unsent) = (&mut session.inflight.queue, Vec::new());
            borrower.loans.retain(|loan| {
                let stays = loan.seat.number != seat || loan.position < queue.mark;
                unsent.extend((!stays).then_some(*loan));
                stays
            });
            unsent.iter().try_for_each(|loan| {
                loan.settle(Outcome::Unsent, cx.outbox);
                let entry = queue.get(loan.position, cx.tables)?;
                entry.map_or(Ok(()), |entry| queue.remove(&entry, cx.tables))
            })
        })
    }

    /// The sessions that have held a job for longer than its group allows.
    pub(super) fn overdue(&mut self, now: Timestamp) -> Vec<SessionId> {
        let deadline = |id: &SessionId| self.sessions.get(id)?.ack_deadline();
        self.timed.retain(|id| deadline(id).is_some());
        self.timed.iter().copied().filter(|id| deadline(id).is_some_and(|at| at < now)).collect()
    }
}

impl Session {
    fn takes(&self, seat: Seat, lender: Lender) -> bool {
        let mut places = self.inflight.borrower.iter().flat_map(|it| it.places.values());
        places.any(|place| place.number == seat.number)
            && match lender {
                Lender::Group { epoch, .. } => {
                    self.record.holder().is_some() && self.record.epoch == epoch
                }
                Lender::Stream { .. } => true,
            }
    }

    /// Whether a backlog waits to hear from it.
    pub(super) fn has_loans(&self) -> bool {
        self.inflight.borrower.as_ref().is_some_and(|it| !it.loans.is_empty())
    }

    pub(super) fn ack_deadline(&self) -> Option<Timestamp> {
        let deadline = |loan: &Loan| match loan.kind {
            Kind::Job(Some((since, millis))) => Some(Timestamp(since.0 + u64::from(millis))),
            _ => None,
        };
        self.inflight.borrower.as_ref()?.loans.iter().filter_map(deadline).min()
    }

    /// A job's time does not run while it waits for the window of a client that is getting on.
    pub(super) fn restart_unsent_clocks(&mut self, now: Timestamp) {
        let (Some(borrower), Presence::Connected { window, .. }) =
            (&mut self.inflight.borrower, self.record.presence)
        else {
            return;
        };
        let queue = &self.inflight.queue;
        let unsent_from = Position(queue.tail.0 - queue.all.len.saturating_sub(window.into()));
        for loan in borrower.loans.iter_mut().rev().take_while(|it| it.position >= unsent_from) {
            if let Kind::Job(Some((since, _))) = &mut loan.kind {
                *since = now;
            }
        }
    }

    /// Settles the entry at `position`, if it is lent. Returns whether a group accounts for it.
    #[inline]
    pub(super) fn settle(
        &mut self,
        position: Position,
        outcome: Outcome,
        outbox: &mut Outbox,
    ) -> bool {
        let Some(Borrower { loans, .. }) = self.inflight.borrower.as_deref_mut() else {
            return false;
        };
        let index = loans.binary_search_by_key(&position, |loan| loan.position).ok();
        let Some(loan) = index.and_then(|index| loans.remove(index)) else { return false };
        // One that the session's own queue has no room for goes back, unless it is begun.
        let is_evicted = outcome == Outcome::Dropped(DropCause::Overflow);
        loan.settle(if is_evicted { Outcome::Unsent } else { outcome }, outbox);
        loan.kind != Kind::Replayed
    }

    /// Settles the loans that have left the queue at its head.
    #[inline]
    pub(super) fn settle_delivered(&mut self, outbox: &mut Outbox) {
        let Some(borrower) = &mut self.inflight.borrower else { return };
        let head = self.inflight.queue.head;
        while let Some(loan) = borrower.loans.pop_front_if(|loan| loan.position < head) {
            loan.settle(Outcome::Delivered, outbox);
        }
    }

    /// Gives the jobs of a connection that has ended back to their groups. One that is begun at
    /// QoS 2 stays, and if the session ends too it goes to no other member (MQTT-4.8.2-5).
    pub(super) fn return_jobs(
        &mut self,
        is_ending: bool,
        cx: &mut Context<'_, impl Effects>,
    ) -> Result<(), StoreError> {
        let Some(borrower) = &mut self.inflight.borrower else { return Ok(()) };
        let queue = &mut self.inflight.queue;
        // Removing an entry can move the mark.
        let unsent_from = queue.mark;
        for mut loan in std::mem::take(&mut borrower.loans) {
            if loan.kind == Kind::Replayed || (loan.kind == Kind::Kept && !is_ending) {
                borrower.loans.push_back(loan);
                continue;
            }
            let Some(entry) = queue.get(loan.position, cx.tables)? else {
                loan.settle(Outcome::Unsent, cx.outbox);
                continue;
            };
            let outcome = match entry.grant.qos {
                _ if loan.position >= unsent_from => Outcome::Unsent,
                QoS::ExactlyOnce if !is_ending => Outcome::Kept,
                QoS::ExactlyOnce if entry.released => Outcome::Delivered,
                QoS::ExactlyOnce => Outcome::Dropped(DropCause::SessionEnded),
                QoS::AtMostOnce | QoS::AtLeastOnce => Outcome::Unacknowledged,
            };
            loan.settle(outcome, cx.outbox);
            if outcome == Outcome::Kept {
                loan.kind = Kind::Kept;
                borrower.loans.push_back(loan);
            } else {
                queue.remove(&entry, cx.tables)?;
            }
        }
        Ok(())
    }
}

impl Borrower {
    pub(super) fn forget_loans(&mut self) {
        self.loans.clear();
    }
}

impl Loan {
    #[inline]
    fn settle(&self, outcome: Outcome, outbox: &mut Outbox) {
        let (freed, outcomes): (&mut Amount, _) = outbox.settlement(self.backlog, self.seat);
        freed.add_size(self.size);
        outcomes.extend((self.kind != Kind::Replayed).then_some((self.source, outcome)));
    }
}
