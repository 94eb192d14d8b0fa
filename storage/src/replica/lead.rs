//! What only a shard's leader does: it tells the desks what has happened, forwards the outbox, and
//! proposes what is due by the clock. None of this is stored, so the next leader starts afresh.

use std::collections::{BTreeMap, VecDeque};

use super::pressure::Pressure;
use super::{Audience, Notice, Replica};
use crate::desk::{Haste, Waiter};
use crate::ids::{Holder, SessionId};
use crate::shard::{Command, Effects, Item, Outbox, Parcel, Stamp, TIMERS_PER_COMMAND, Welcome};
use crate::{
    Cut, Delivery, Desk, Host, Members, Origin, Reader, RouteChange, ShardId, StoreError, Targets,
    Timestamp,
};

#[derive(Default)]
pub(super) struct Lead {
    /// The batches of the entry that is being applied.
    accepted: Vec<(Origin, u64)>,
    /// Applied batches, after the last parcel that each of them waits for.
    unsettled: VecDeque<(u64, Origin, u64)>,
    /// The connections that wait for a session, by the connection that holds it.
    waiting: BTreeMap<Holder, Vec<Holder>>,
    /// The last will that has been routed, and the last parcel that has been forwarded.
    routed: u64,
    forwarded: u64,
    /// The last parcel forwarded to each shard, by index.
    forwarded_to: Vec<u64>,
    /// The runs of parcels that are on their way, and whether they have arrived.
    under_way: VecDeque<(Chore, bool)>,
    /// The parcels up to this one are in all their targets.
    confirmed: u64,
    /// Whether a command for the clock is on its way.
    is_ticking: bool,
    has_more_timers: bool,
    pub(super) pressure: Pressure,
    /// How many messages have met a full queue since the last round, and the last such queue.
    overflowed: Option<(u64, SessionId)>,
}

/// Something that a leader has proposed and waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    Tick,
    Forward { after: u64, last: u64 },
}

impl Replica {
    /// Begins to lead. All that earlier leaders committed must have been applied.
    pub fn lead(&mut self) {
        self.lead = Some(Lead::default());
        self.snapshots.get_or_insert_default();
    }

    pub fn resign(&mut self) {
        (self.lead, self.snapshots) = (None, None);
    }

    /// Takes up the connections of a desk where the previous leader left off.
    pub fn resume(
        &mut self,
        origin: Origin,
        readers: Vec<Reader>,
        audience: &mut impl Audience,
    ) -> Result<(), StoreError> {
        let Some(lead) = &mut self.lead else { return Ok(()) };
        if self.snapshots.as_ref().is_some_and(|all| !all.is_empty()) {
            audience.tell(origin, Notice::Cut(self.shard.last_cut()));
        }
        let applied = self.shard.last_batch(origin);
        audience.tell(origin, Notice::Resumed(applied));
        audience.tell(origin, Notice::Refuse(lead.pressure.closed.clone()));
        for Reader { tenure, next } in readers {
            let Some(deliveries) = self.shard.handed_out(tenure, next)? else {
                audience.tell(origin, Notice::Deposed(tenure.connection));
                continue;
            };
            for delivery in deliveries {
                audience.tell(origin, Notice::Deliver(tenure.connection, delivery));
            }
        }
        // A desk that has not resumed is told nothing, so it has missed these.
        for holder in lead.waiting.keys().filter(|holder| holder.origin == origin) {
            audience.tell(origin, Notice::Evict(holder.connection));
        }
        lead.accepted.push((origin, applied));
        lead.acknowledge(self.shard.outbox(), audience);
        Ok(())
    }

    /// Proposes what is due by the clock. `is_round` about once a second.
    pub fn keep_time(
        &mut self,
        desk: &mut Desk,
        now: Timestamp,
        is_round: bool,
    ) -> Result<(), StoreError> {
        if is_round {
            self.drop_idle_snapshots(now);
        }
        let (Some(lead), id) = (&mut self.lead, self.shard.id()) else { return Ok(()) };
        if is_round {
            if let Some((count, last)) = lead.overflowed.take() {
                self.shard
                    .queue_name(last)
                    .into_iter()
                    .for_each(|it| desk.overflows.add(count, it));
            }
            desk.overflows.write(now);
        }
        lead.has_more_timers |= is_round;
        if lead.is_ticking {
            return Ok(());
        }
        let mut due = Vec::new();
        if lead.has_more_timers {
            due = self.shard.due_timers(now)?;
            lead.has_more_timers =
                due.len() == TIMERS_PER_COMMAND && !self.shard.outbox().is_congested();
            due.extend(self.shard.due_limits(now));
        }
        if !due.is_empty() || self.shard.deadline().is_some_and(|at| at <= now) {
            lead.is_ticking = true;
            desk.propose_then(id, Command::Tick(due), Waiter::Chore(id, Chore::Tick));
        }
        Ok(())
    }

    /// When [`Self::keep_time`] has to be called, apart from its rounds.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.lead.as_ref().filter(|lead| !lead.is_ticking).and_then(|_| self.shard.deadline())
    }

    /// The latest origins that any desk has told the shard of. Its parcels may name those.
    pub fn members(&self) -> &Members {
        self.shard.members()
    }

    /// Proposes the new parcels of the outbox to their targets.
    pub fn forward(&mut self, desk: &mut Desk, host: &mut impl Host) {
        let (Some(lead), origin) = (&mut self.lead, self.shard.id()) else { return };
        let outbox = self.shard.outbox();
        if outbox.last() <= lead.forwarded {
            return;
        }
        // A will goes on only once its targets are in the log. Otherwise the next leader could
        // pick a second member of a shared subscription.
        for (number, item) in outbox.after(lead.routed) {
            let Some(will) = item.unrouted() else { continue };
            let targets = Box::new(route_will(will, desk.origin(), host));
            let retains = targets.retain;
            desk.propose(origin, Command::Routed(*number, targets), Haste::Now);
            if retains {
                desk.note_retained(origin);
            }
        }
        lead.routed = outbox.last();

        let ready = || outbox.after(lead.forwarded).take_while(|(_, it)| it.unrouted().is_none());
        let Some((last, _)) = ready().last() else { return };
        let chore = Chore::Forward { after: lead.forwarded, last: *last };
        let part = desk.begin(Waiter::Chore(origin, chore));
        for (number, item) in ready() {
            let stamp = |target: ShardId| {
                if lead.forwarded_to.len() <= target.index() {
                    lead.forwarded_to.resize(target.index() + 1, 0);
                }
                let after = std::mem::replace(&mut lead.forwarded_to[target.index()], *number);
                Stamp { origin, number: *number, after }
            };
            match item {
                Item::Parcel(Parcel { message, targets, .. }) => {
                    let mut targets = targets.clone().unwrap_or_default();
                    targets.relays.iter_mut().for_each(|it| it.parcel = Some((origin, *number)));
                    desk.forward(message, targets, part, stamp);
                }
                Item::Notes(to, notes) => desk.forward_notes(*to, notes.clone(), part, stamp),
            }
        }
        lead.forwarded = *last;
        lead.under_way.push_back((chore, false));
        desk.finish(part, host);
    }

    /// Takes an [`crate::Errand::Done`]. Returns what the desks are to be told.
    pub fn on_done(&mut self, chore: Chore, desk: &mut Desk) -> Vec<(Origin, Notice)> {
        let Some(lead) = &mut self.lead else { return Vec::new() };
        lead.is_ticking &= chore != Chore::Tick;
        if let Some((_, has_arrived)) = lead.under_way.iter_mut().find(|(it, _)| *it == chore) {
            *has_arrived = true;
        }
        let before = lead.confirmed;
        while let Some((Chore::Forward { last, .. }, _)) =
            lead.under_way.pop_front_if(|(_, has_arrived)| *has_arrived)
        {
            lead.confirmed = last;
        }
        if lead.confirmed > before {
            let outbox = self.shard.outbox();
            let is_awaited = outbox.is_congested() || !outbox.can_lend();
            let haste = if is_awaited { Haste::Now } else { Haste::Linger };
            desk.propose(self.shard.id(), Command::Forwarded(lead.confirmed), haste);
        }
        let confirmed = lead.confirmed.max(self.shard.outbox().confirmed());
        let settled = std::iter::from_fn(|| lead.unsettled.pop_front_if(|it| it.0 <= confirmed));
        settled.map(|(_, origin, batch)| (origin, Notice::Settled(batch))).collect()
    }
}

fn route_will(will: &Parcel, here: Origin, host: &mut impl Host) -> Targets {
    let Parcel { message, author, .. } = will;
    let is_allowed = author.as_ref().is_none_or(|it| host.allows_will(it, message.topic()));
    if is_allowed { host.publish_will(message, here) } else { Targets::default() }
}

impl Lead {
    /// Answers the batches that have just been applied.
    pub(super) fn acknowledge(&mut self, outbox: &Outbox, audience: &mut impl Audience) {
        // The previous leader's last confirmation may arrive in this one's time.
        let confirmed = self.confirmed.max(outbox.confirmed());
        while let Some((_, origin, batch)) = self.unsettled.pop_front_if(|it| it.0 <= confirmed) {
            audience.tell(origin, Notice::Settled(batch));
        }
        for (origin, batch) in self.accepted.drain(..) {
            if outbox.last() <= confirmed {
                audience.tell(origin, Notice::Settled(batch));
            } else {
                audience.tell(origin, Notice::Applied(batch));
                self.unsettled.push_back((outbox.last(), origin, batch));
            }
        }
    }
}

/// Turns the effects of a leader's commands into notices.
pub(super) struct Voice<'a, A> {
    pub(super) lead: &'a mut Lead,
    pub(super) audience: &'a mut A,
}

impl<A: Audience> Effects for Voice<'_, A> {
    fn accepted(&mut self, origin: Origin, batch: u64) {
        self.lead.accepted.push((origin, batch));
    }

    #[inline]
    fn deliver(&mut self, to: Holder, delivery: Delivery) {
        self.audience.tell(to.origin, Notice::Deliver(to.connection, delivery));
    }

    fn connected(&mut self, to: Holder, welcome: Welcome) {
        self.audience.tell(to.origin, Notice::Connected(to.connection, Box::new(welcome)));
    }

    fn contested(&mut self, holder: Holder, by: Holder) {
        self.lead.waiting.entry(holder).or_default().push(by);
        self.audience.tell(holder.origin, Notice::Evict(holder.connection));
    }

    fn vacated(&mut self, holder: Holder) {
        for next in self.lead.waiting.remove(&holder).unwrap_or_default() {
            self.audience.tell(next.origin, Notice::Retry(next.connection));
        }
    }

    fn deposed(&mut self, holder: Holder) {
        self.audience.tell(holder.origin, Notice::Deposed(holder.connection));
    }

    fn cut(&mut self, cut: Cut) {
        self.audience.tell_all(|| Notice::Cut(cut));
    }

    fn overdue(&mut self, holder: Holder) {
        self.audience.tell(holder.origin, Notice::Overdue(holder.connection));
    }

    fn overflowed(&mut self, queue: SessionId, count: u64) {
        if count > 0 {
            let earlier = self.lead.overflowed.map_or(0, |(count, _)| count);
            self.lead.overflowed = Some((earlier + count, queue));
        }
    }

    fn route(&mut self, change: RouteChange<'_>) {
        self.audience.route(change);
    }
}
