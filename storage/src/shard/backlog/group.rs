//! The work queue of a shared subscription (MQTT-4.8.2).
//!
//! An entry stays in the queue until its member has settled it. Those before the queue's mark are
//! its jobs: each is either lent, or waits because it came back or its member has no room.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelmq_protocol::{Position, QoS};
use serde::{Deserialize, Serialize};

use super::dead::Failure;
use super::declared::Declared;
use super::round::Round;
use super::{Dispatch, Member, Name, Outcome, QueuePolicy, Scope, Seat};
use crate::ids::Epoch;
use crate::shard::entry::Entry;
use crate::shard::queue::Amount;
use crate::{DropCause, Identity, Intervention, Message, Overflow, StoreError};

/// The most jobs that are passed over in search of one that some member can take.
const LOOKAHEAD: usize = 1024;

/// A message evicts about this much beyond its own size. So a backlog shrinks to a lowered quota
/// in steps, and its dead letters are never all in memory.
const EVICTION_STEP_BYTES: u64 = 4 << 20;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Group {
    pub(super) policy: Option<QueuePolicy>,
    pub(super) workers: BTreeMap<Seat, Worker>,
    jobs: BTreeMap<Position, Job>,
    /// The jobs that are not lent.
    waiting: BTreeSet<Position>,
    /// For each lane with lent jobs, the one connection that has them, and how many they are.
    pub(super) lanes: BTreeMap<Lane, ((Seat, Epoch), u32)>,
    /// Counts joins and loans, to say which came first.
    pub(super) turn: u64,
    pub(super) redeliveries: u64,
    pub(super) dead_lettered: u64,
    /// Its members have been told to join anew, so it must not end for want of them.
    is_recalled: bool,
    /// Set by a `[[queues]]` section. It stays if the section goes, which may be a slip.
    declared: Option<Declared>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Worker {
    pub(super) member: Member,
    pub(super) lent: Amount,
    /// The turns at which it connected, and at which it was last lent a job.
    pub(super) since: u64,
    pub(super) last_turn: u64,
    /// The one job that it holds for the last of several times.
    pub(super) on_trial: Option<Position>,
}

/// The jobs of one lane are done in order.
pub(super) type Lane = u64;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) lane: Option<Lane>,
    pub(super) holder: Option<Seat>,
    /// How often it may have been sent.
    pub(super) deliveries: u32,
    /// Its holder may have begun it at QoS 2, so it goes to no other (MQTT-4.8.2-5).
    pub(super) is_begun: bool,
    /// The members that may not read it, or for which it is too large.
    pub(super) barred: Vec<Seat>,
}

impl Job {
    fn pass_over(&mut self, seat: Seat, workers: &BTreeMap<Seat, Worker>) {
        self.barred.retain(|known| workers.contains_key(known));
        self.barred.push(seat);
    }
}

impl Group {
    pub(super) fn dispatch(&self) -> Dispatch {
        self.policy.as_ref().map(|policy| policy.dispatch).unwrap_or_default()
    }

    /// Whether its messages pass through the queue. Clean members alone take turns without one.
    pub(super) fn stores(&self) -> bool {
        let is_owed = |Worker { member, .. }: &Worker| {
            self.policy.is_some()
                || (member.is_persistent && member.terms.options.qos > QoS::AtMostOnce)
        };
        let collects =
            self.policy.is_some() && self.declared.as_ref().is_some_and(Declared::collects);
        collects || self.is_recalled || self.workers.values().any(is_owed)
    }

    /// Whether a config's `filter` names this backlog.
    pub(super) fn is_named(&self) -> bool {
        self.declared.as_ref().is_some_and(|it| it.is_named)
    }

    /// It takes what one of these may read. `None` if it takes all that matches.
    pub(super) fn readers(&self) -> Option<impl Iterator<Item = (&Arc<str>, &Identity)>> {
        let known = self.declared.iter().flat_map(Declared::known);
        let members = self.workers.values().map(|it| (&it.member.client_id, &it.member.identity));
        let mut all = members.chain(known.map(|it| (&it.client_id, &it.identity))).peekable();
        (!self.is_named() && all.peek().is_some()).then_some(all)
    }

    /// Follows a new declaration, once `policy` is set. The ACLs may have changed along with it.
    /// `filters` are those that the configs name for its group.
    pub(super) fn declare(&mut self, pattern: &str, filters: &[&str]) {
        if self.policy.is_some() || self.declared.is_some() {
            let declared = self.declared.get_or_insert_default();
            declared.is_named = filters.contains(&pattern);
            declared.remembers |=
                declared.is_named || (self.policy.is_some() && filters.is_empty());
            self.jobs.values_mut().for_each(|job| job.barred.clear());
        }
    }

    pub(super) fn delete(&mut self) {
        if self.workers.is_empty() && !self.is_named() {
            (self.declared, self.is_recalled) = (None, false);
        }
    }

    /// The jobs that wait because none of the present members can take them.
    pub(super) fn blocked(&self) -> impl Iterator<Item = Position> {
        let is_blocked = |at: &Position| !self.may_find_taker(&self.jobs[at]);
        self.waiting.iter().copied().filter(|_| !self.workers.is_empty()).filter(is_blocked)
    }

    fn may_find_taker(&self, job: &Job) -> bool {
        self.workers.keys().any(|seat| !job.barred.contains(seat))
    }

    /// A poison message takes with it all that its member holds. So that those are not given up
    /// along with it, a member gets one job at a time of those that have come back for a last try.
    pub(super) fn is_on_trial(&self, job: &Job) -> bool {
        let limit = self.policy.as_ref().and_then(|policy| policy.max_deliveries);
        job.deliveries > 0 && limit.is_some_and(|limit| job.deliveries >= limit - 1)
    }

    /// Whether it ends, with the `depth` messages that it holds.
    pub(super) fn is_deserted(&self, depth: u64) -> bool {
        let is_kept = self.declared.as_ref().is_some_and(|it| depth > 0 || it.collects());
        self.workers.is_empty() && !self.is_recalled && !is_kept
    }

    pub(super) fn lent(&self) -> u64 {
        (self.jobs.len() - self.waiting.len()) as u64
    }

    pub(super) fn join(&mut self, seat: Seat, member: Member) {
        (self.turn, self.is_recalled) = (self.turn + 1, false);
        let old = self.workers.remove(&seat);
        let lent = old.as_ref().map(|old| old.lent).unwrap_or_default();
        let on_trial = old.as_ref().and_then(|old| old.on_trial);
        let same_connection = old.filter(|old| old.member.attendance == member.attendance);
        // A new connection may have other rights, and take larger packets.
        if same_connection.is_none() && self.declared.is_some() {
            for at in &self.waiting {
                self.jobs.entry(*at).and_modify(|job| job.barred.retain(|it| *it != seat));
            }
        }
        let since = same_connection.map_or(self.turn, |old| old.since);
        self.workers.insert(seat, Worker { member, lent, since, last_turn: self.turn, on_trial });
    }

    /// What the member holds is settled later, since it completes what it has begun.
    pub(super) fn leave(&mut self, seat: Seat) {
        if let Some((worker, declared)) = self.workers.remove(&seat).zip(self.declared.as_mut()) {
            declared.on_left(seat, &worker.member);
        }
    }

    pub(super) fn admit(
        &mut self,
        message: &Message,
        scope: &mut Scope<'_>,
    ) -> Result<(), StoreError> {
        let (quota, size) = (scope.quota, message.parts().size() as u64);
        let has_room = |held: Amount| quota.admits(held.len, held.bytes, size);
        let evicts = quota.overflow == Overflow::DropOldest && has_room(scope.queue.handed_out);
        if evicts {
            let least = scope.queue.all.bytes.saturating_sub(size + EVICTION_STEP_BYTES);
            while !has_room(scope.queue.all)
                && scope.queue.all.bytes >= least
                && let Some(oldest) = scope.queue.skip_to_waiting(scope.tables)?
            {
                self.fail(&oldest, DropCause::Overflow, 0, scope)?;
            }
        }
        if evicts || has_room(scope.queue.all) || quota.overflow == Overflow::Reject {
            scope.push(message.clone());
        } else {
            let letter = self.wants_letter(DropCause::Overflow, scope).then(|| message.clone());
            self.report(letter, DropCause::Overflow, 0, scope);
        }
        Ok(())
    }

    pub(super) fn expire(&mut self, at: Position, scope: &mut Scope<'_>) -> Result<(), StoreError> {
        let is_lent = self.jobs.get(&at).is_some_and(|job| job.holder.is_some());
        match scope.queue.get(at, scope.tables)?.filter(|_| !is_lent) {
            Some(entry) => self.close(&entry, Some(DropCause::Expired), scope),
            None => Ok(()),
        }
    }

    pub(super) fn settle(
        &mut self,
        seat: Seat,
        outcomes: Vec<(Position, Outcome)>,
        scope: &mut Scope<'_>,
    ) -> Result<(), StoreError> {
        if let Some((declared, worker)) = self.declared.as_mut().zip(self.workers.get(&seat))
            && outcomes.iter().any(|(_, outcome)| *outcome == Outcome::Delivered)
        {
            declared.on_job_done(seat, &worker.member);
        }
        for (at, outcome) in outcomes {
            let Some(job) = self.jobs.get_mut(&at).filter(|job| job.holder == Some(seat)) else {
                continue;
            };
            if let Some(lane) = job.lane
                && let Some((_, count)) = self.lanes.get_mut(&lane)
            {
                *count -= 1;
                if *count == 0 {
                    self.lanes.remove(&lane);
                }
            }
            self.workers.entry(seat).and_modify(|it| _ = it.on_trial.take_if(|it| *it == at));
            if outcome == Outcome::Kept {
                // It has been sent, so the jobs behind it need not wait for its member.
                (job.lane, job.is_begun) = (None, true);
                continue;
            }
            let Some(entry) = scope.queue.get(at, scope.tables)? else { continue };
            self.workers.entry(seat).and_modify(|worker| worker.lent.subtract(&entry));
            job.holder = None;
            let mut cause = match outcome {
                Outcome::Delivered => {
                    self.close(&entry, None, scope)?;
                    continue;
                }
                Outcome::Dropped(DropCause::NotAuthorized) if !job.is_begun => {
                    job.pass_over(seat, &self.workers);
                    None
                }
                // Another member may take what is too large for this one (MQTT 5, 3.1.2.11.4).
                Outcome::Dropped(DropCause::TooLarge) if !job.is_begun && !scope.is_format_1 => {
                    job.pass_over(seat, &self.workers);
                    let has_others = self.workers.keys().any(|it| !job.barred.contains(it));
                    let has_letters =
                        self.policy.as_ref().is_some_and(|it| it.dead_letter.is_some());
                    let waits = has_others || (self.declared.is_some() && !has_letters);
                    (!waits).then_some(DropCause::TooLarge)
                }
                Outcome::Dropped(cause) => Some(cause),
                Outcome::Unsent | Outcome::Unacknowledged | Outcome::Kept => None,
            };
            let was_sent = outcome == Outcome::Unacknowledged
                || matches!(cause, Some(DropCause::Refused | DropCause::SessionEnded));
            job.deliveries = job.deliveries.saturating_add(was_sent.into());
            let limit = self.policy.as_ref().and_then(|policy| policy.max_deliveries);
            if limit.is_some_and(|limit| job.deliveries >= limit) {
                cause.get_or_insert(DropCause::MaxDeliveries);
            }
            // Its timer was ignored while it was lent.
            if entry.expires_at.is_some_and(|at| at < scope.now) {
                cause.get_or_insert(DropCause::Expired);
            }
            if cause.is_some() {
                self.close(&entry, cause, scope)?;
            } else {
                self.redeliveries += u64::from(was_sent);
                self.waiting.insert(at);
            }
        }
        Ok(())
    }

    /// Lends the jobs that wait, and then new ones, while any member has room.
    pub(super) fn step(&mut self, scope: &mut Scope<'_>) -> Result<(), StoreError> {
        scope.queue.move_head(self.jobs.keys().next().copied());
        if self.waiting.is_empty() && !scope.queue.has_waiting() {
            return Ok(());
        }
        let mut round = Round::new(self, scope.outbox.bytes_to_lend());
        let mut from = Position::default();
        while let Some(&at) = self.waiting.range(from..).next().filter(|_| round.has_room()) {
            from = at.next();
            self.offer(at, &mut round, scope)?;
        }
        if round.has_room() && self.waiting.len() >= LOOKAHEAD && scope.queue.has_waiting() {
            self.list_blocked(scope)?;
        }
        let mut page = Vec::new();
        while round.has_room() && self.waiting.len() < LOOKAHEAD && scope.queue.has_waiting() {
            let wanted = (scope.queue.mark, scope.queue.tail);
            scope.queue.read_up_to(round.page_len(), wanted, scope.tables, &mut page)?;
            if page.is_empty() {
                break;
            }
            for entry in page.drain(..) {
                if !round.has_room() {
                    break;
                }
                self.open(entry, &mut round, scope)?;
            }
        }
        round.finish(self, scope);
        Ok(())
    }

    pub(super) fn purge(
        &mut self,
        until: Position,
        scope: &mut Scope<'_>,
    ) -> Result<(), StoreError> {
        let (step, mut entries) = (Intervention::PURGE_STEP as usize, Vec::new());
        for at in self.waiting.range(..until).take(step) {
            entries.extend(scope.queue.get(*at, scope.tables)?);
        }
        let (mark, room) = (scope.queue.mark, step - entries.len());
        scope.queue.read_up_to(room, (mark, until), scope.tables, &mut entries)?;
        entries.iter().try_for_each(|entry| {
            scope.queue.mark = scope.queue.mark.max(entry.position);
            self.close(entry, Some(DropCause::Purged), scope)
        })
    }

    /// Takes back all that is lent, and forgets the members.
    pub(super) fn recall(&mut self, scope: &mut Scope<'_>) -> Result<(), StoreError> {
        let Self { redeliveries, dead_lettered, .. } = *self;
        let is_recalled = scope.queue.all.len > 0;
        Vec::from_iter(self.workers.keys().copied()).into_iter().for_each(|seat| self.leave(seat));
        let declared = self.declared.take();
        *self = Self { redeliveries, dead_lettered, is_recalled, declared, ..Self::default() };
        scope.queue.pull_back(Position::default(), scope.tables).map(drop)
    }

    /// Moves some of the jobs that no member can take to the dead letters, so that later ones get
    /// their turn. Not for strangers alone, who would move the whole backlog there.
    fn list_blocked(&mut self, scope: &mut Scope<'_>) -> Result<(), StoreError> {
        let Some(declared) = &self.declared else { return Ok(()) };
        let blocked = Vec::from_iter(self.blocked().take(LOOKAHEAD / 4));
        let has_worked = |it: &Worker| declared.has_worked(&it.member.identity);
        if blocked.is_empty() || !self.workers.values().any(has_worked) {
            return Ok(());
        }
        let least = scope.queue.all.bytes.saturating_sub(EVICTION_STEP_BYTES);
        for at in blocked {
            if scope.queue.all.bytes < least {
                scope.go_on();
                break;
            }
            if let Some(entry) = scope.queue.get(at, scope.tables)? {
                self.close(&entry, Some(DropCause::Blocked), scope)?;
            }
        }
        Ok(())
    }

    /// Makes a job of the next entry of the queue.
    fn open(
        &mut self,
        entry: Entry,
        round: &mut Round,
        scope: &mut Scope<'_>,
    ) -> Result<(), StoreError> {
        scope.queue.pass(&entry);
        let (at, message) = (entry.position, entry.message(scope.tables)?);
        let lane = match self.dispatch() {
            Dispatch::Spread => None,
            Dispatch::Sticky => Some(xxhash_rust::xxh3::xxh3_64(message.parts().topic)),
            Dispatch::Single => Some(0),
        };
        let mut job = Job { lane, ..Job::default() };
        match round.choose(&job, self) {
            Some(taker) => round.lend(taker, &mut job, &entry, message, &mut self.lanes),
            None => _ = self.waiting.insert(at),
        }
        self.jobs.insert(at, job);
        Ok(())
    }

    /// Lends a job that waits, if it can.
    fn offer(
        &mut self,
        at: Position,
        round: &mut Round,
        scope: &mut Scope<'_>,
    ) -> Result<(), StoreError> {
        let job = &self.jobs[&at];
        let is_on_trial = self.is_on_trial(job);
        // In a declared queue it waits for a member that can take it.
        let is_unreadable = self.declared.is_none() && !self.may_find_taker(job);
        // Later jobs of its lane do not wait for a member that may never come.
        let is_passed = !scope.is_format_1 && round.is_barred_for_all(job);
        let taker = if is_unreadable || is_passed { None } else { round.choose(job, self) };
        if taker.is_none() && !is_unreadable {
            return Ok(());
        }
        let Some(entry) = scope.queue.get(at, scope.tables)? else { return Ok(()) };
        let (Some(taker), Some(job)) = (taker, self.jobs.get_mut(&at)) else {
            return self.close(&entry, Some(DropCause::NotAuthorized), scope);
        };
        self.waiting.remove(&at);
        round.lend(taker, job, &entry, entry.message(scope.tables)?, &mut self.lanes);
        if is_on_trial {
            round.try_on(taker, at);
        }
        Ok(())
    }

    /// Removes an entry that is not lent. Without a `cause` it was delivered.
    fn close(
        &mut self,
        entry: &Entry,
        cause: Option<DropCause>,
        scope: &mut Scope<'_>,
    ) -> Result<(), StoreError> {
        let deliveries = self.jobs.remove(&entry.position).map_or(0, |job| job.deliveries);
        let Some(cause) = cause else { return scope.queue.remove(entry, scope.tables) };
        self.waiting.remove(&entry.position);
        self.fail(entry, cause, deliveries, scope)
    }

    fn fail(
        &mut self,
        entry: &Entry,
        cause: DropCause,
        deliveries: u32,
        scope: &mut Scope<'_>,
    ) -> Result<(), StoreError> {
        let letter = self.wants_letter(cause, scope).then(|| entry.message(scope.tables));
        self.report(letter.transpose()?, cause, deliveries, scope);
        scope.queue.remove(entry, scope.tables)
    }

    fn wants_letter(&self, cause: DropCause, scope: &Scope<'_>) -> bool {
        // Nobody has asked for these to go, so a declared queue lists them in any case.
        if self.declared.is_some() && matches!(cause, DropCause::SessionEnded | DropCause::Blocked)
        {
            return true;
        }
        self.policy.as_ref().is_some_and(|policy| policy.dead_letter.is_some())
            && match cause {
                // Another topic must not show what its own may not, or what is meant to be gone.
                DropCause::NotAuthorized | DropCause::Purged => false,
                // Nothing else would bound the outbox while one of its targets is down.
                DropCause::Overflow => !scope.outbox.is_congested(),
                _ => true,
            }
    }

    fn report(
        &mut self,
        letter: Option<Message>,
        cause: DropCause,
        deliveries: u32,
        scope: &mut Scope<'_>,
    ) {
        // A dead letter does not get one of its own, so they cannot go round.
        let letter = letter.filter(|message| !Name::is_one(message.parts().origin));
        self.dead_lettered += u64::from(letter.is_some());
        scope.failures.push(Failure { cause, deliveries, letter });
    }
}
