//! The work queue of a shared subscription (MQTT-4.8.2).
//!
//! An entry stays in the queue until its member has finished with it. Those before the queue's mark
//! are its jobs: each is either assigned, or waits because it came back or its member has no room.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelmq_protocol::{Position, QoS};
use serde::{Deserialize, Serialize};

use super::context::{BacklogContext, Failure};
use super::declared::Declared;
use super::job::{Job, KeyOwners, Worker};
use super::jobs::Jobs;
use super::round::AssignmentRound;
use crate::admin::{Extent, GroupReport, Intervention, LISTED_MEMBERS};
use crate::drops::DropCause;
use crate::error::StoreError;
use crate::identity::Identity;
use crate::log::{Amount, BacklogName, Member, MemberId, Outcome};
use crate::message::Message;
use crate::policy::{Dispatch, Overflow, QueuePolicy};
use crate::shard::queue::Entry;

/// The most jobs that are passed over in search of one that some member can take.
const LOOKAHEAD: usize = 1024;

/// A message evicts about this much beyond its own size. So a backlog shrinks to a lowered quota
/// in steps, and its dead letters are never all in memory.
const EVICTION_STEP_BYTES: u64 = 4 << 20;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Group {
    pub(crate) policy: Option<QueuePolicy>,
    pub(super) workers: BTreeMap<MemberId, Worker>,
    jobs: Jobs,
    /// The jobs that are not assigned.
    waiting: BTreeSet<Position>,

    pub(super) key_owners: KeyOwners,
    /// A counter that orders joins and assignments.
    pub(super) turn: u64,
    pub(crate) redeliveries: u64,
    pub(crate) dead_lettered: u64,
    /// It has forgotten its members and waits for them to join again, so it must not end yet.
    is_recalled: bool,
    /// Set by a `[[queues]]` section. It stays if the section is removed, in case that was a
    /// mistake.
    declared: Option<Declared>,
}

impl Group {
    pub(crate) fn dispatch(&self) -> Dispatch {
        self.policy.as_ref().map(|policy| policy.dispatch).unwrap_or_default()
    }

    /// Whether its messages pass through the queue. Clean members alone take turns without one.
    pub(crate) fn stores(&self) -> bool {
        let needs_queue = |Worker { member, .. }: &Worker| {
            self.policy.is_some()
                || (member.is_persistent && member.terms.options.qos > QoS::AtMostOnce)
        };
        let collects =
            self.policy.is_some() && self.declared.as_ref().is_some_and(Declared::collects);
        collects || self.is_recalled || self.workers.values().any(needs_queue)
    }

    /// Whether a config's `filter` names this backlog.
    pub(crate) fn is_named(&self) -> bool {
        self.declared.as_ref().is_some_and(|it| it.is_named)
    }

    /// The group stores a message only if one of these clients may read it. `None` if it stores all
    /// that matches.
    pub(crate) fn readers(&self) -> Option<impl Iterator<Item = (&Arc<str>, &Identity)>> {
        let known = self.declared.iter().flat_map(Declared::known);
        let members = self.workers.values().map(|it| (&it.member.client_id, &it.member.identity));
        let mut all = members.chain(known.map(|it| (&it.client_id, &it.identity))).peekable();
        (!self.is_named() && all.peek().is_some()).then_some(all)
    }

    /// Follows a new declaration, once `policy` is set. The ACLs may have changed along with it.
    /// `filters` are those that the configs name for its group.
    pub(crate) fn declare(&mut self, pattern: &str, filters: &[&str]) {
        if self.policy.is_some() || self.declared.is_some() {
            let declared = self.declared.get_or_insert_default();
            declared.is_named = filters.contains(&pattern);
            declared.remembers |=
                declared.is_named || (self.policy.is_some() && filters.is_empty());
            self.jobs.iter_mut().for_each(|job| job.denied.clear());
        }
    }

    pub(crate) fn delete(&mut self) {
        if self.workers.is_empty() && !self.is_named() {
            (self.declared, self.is_recalled) = (None, false);
        }
    }

    /// The jobs that wait because none of the present members can take them.
    pub(crate) fn blocked(&self) -> impl Iterator<Item = Position> {
        let is_blocked = |at: &Position| !self.has_candidate(&self.jobs[*at]);
        self.waiting.iter().copied().filter(|_| !self.workers.is_empty()).filter(is_blocked)
    }

    fn has_candidate(&self, job: &Job) -> bool {
        self.workers.keys().any(|member_id| !job.denied.contains(member_id))
    }

    /// Whether `job` has one delivery left. A member gets only one such job at a time: if a poison
    /// message crashes the member, every job that it holds loses a delivery too.
    pub(super) fn is_last_try(&self, job: &Job) -> bool {
        let limit = self.policy.as_ref().and_then(|policy| policy.max_deliveries);
        job.deliveries > 0 && limit.is_some_and(|limit| job.deliveries >= limit - 1)
    }

    /// Whether nothing keeps the group, so that it ends and drops the `depth` messages that it
    /// holds.
    pub(super) fn is_unused(&self, depth: u64) -> bool {
        let is_kept = self.declared.as_ref().is_some_and(|it| depth > 0 || it.collects());
        self.workers.is_empty() && !self.is_recalled && !is_kept
    }

    pub(super) fn assigned(&self) -> u64 {
        (self.jobs.len() - self.waiting.len()) as u64
    }

    pub(crate) fn join(&mut self, member_id: MemberId, member: Member) {
        (self.turn, self.is_recalled) = (self.turn + 1, false);
        let old = self.workers.remove(&member_id);
        let assigned = old.as_ref().map(|old| old.assigned).unwrap_or_default();
        let last_try = old.as_ref().and_then(|old| old.last_try);
        let same_connection = old.filter(|old| old.member.connection == member.connection);
        // A new connection may have other rights, and take larger packets.
        if same_connection.is_none() && self.declared.is_some() {
            for at in &self.waiting {
                if let Some(job) = self.jobs.get_mut(*at) {
                    job.denied.retain(|it| *it != member_id);
                }
            }
        }
        let since = same_connection.map_or(self.turn, |old| old.since);
        self.workers
            .insert(member_id, Worker { member, assigned, since, last_turn: self.turn, last_try });
    }

    /// The member's jobs stay assigned until it reports on them, since it completes what it has
    /// begun.
    pub(crate) fn leave(&mut self, member_id: MemberId) {
        if let Some((worker, declared)) =
            self.workers.remove(&member_id).zip(self.declared.as_mut())
        {
            declared.on_left(member_id, &worker.member);
        }
    }

    pub(super) fn admit(
        &mut self,
        message: &Message,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        let (quota, size) = (cx.quota, message.parts().size() as u64);
        let has_room = |held: Amount| quota.admits(held.len, held.bytes, size);
        let evicts = quota.overflow == Overflow::DropOldest && has_room(cx.queue.handed_out);
        if evicts {
            let least = cx.queue.all.bytes.saturating_sub(size + EVICTION_STEP_BYTES);
            while !has_room(cx.queue.all)
                && cx.queue.all.bytes >= least
                && let Some(oldest) = cx.queue.skip_to_waiting(cx.tables)?
            {
                self.fail(&oldest, DropCause::Overflow, 0, cx)?;
            }
        }
        if evicts || has_room(cx.queue.all) || quota.overflow == Overflow::Reject {
            cx.push(message.clone());
        } else {
            let dead_letter =
                self.wants_dead_letter(DropCause::Overflow, cx).then(|| message.clone());
            self.report(dead_letter, DropCause::Overflow, 0, cx);
        }
        Ok(())
    }

    pub(crate) fn expire(
        &mut self,
        at: Position,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        let is_assigned = self.jobs.get(at).is_some_and(|job| job.assignee.is_some());
        match cx.queue.get(at, cx.tables)?.filter(|_| !is_assigned) {
            Some(entry) => self.close(&entry, Some(DropCause::Expired), cx),
            None => Ok(()),
        }
    }

    pub(crate) fn resolve(
        &mut self,
        member_id: MemberId,
        outcomes: Vec<(Position, Outcome)>,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        if let Some((declared, worker)) = self.declared.as_mut().zip(self.workers.get(&member_id))
            && outcomes.iter().any(|(_, outcome)| *outcome == Outcome::Delivered)
        {
            declared.on_job_done(member_id, &worker.member);
        }
        for (at, outcome) in outcomes {
            let Some(job) = self.jobs.get_mut(at).filter(|job| job.assignee == Some(member_id))
            else {
                continue;
            };
            if let Some(ordering_key) = job.ordering_key
                && let Some((_, count)) = self.key_owners.get_mut(&ordering_key)
            {
                *count -= 1;
                if *count == 0 {
                    self.key_owners.remove(&ordering_key);
                }
            }
            self.workers.entry(member_id).and_modify(|it| _ = it.last_try.take_if(|it| *it == at));
            if outcome == Outcome::Kept {
                // It has been sent, so the jobs behind it need not wait for its member.
                (job.ordering_key, job.is_begun) = (None, true);
                continue;
            }
            let Some(entry) = cx.queue.get(at, cx.tables)? else { continue };
            self.workers.entry(member_id).and_modify(|worker| worker.assigned.subtract(entry.size));
            job.assignee = None;
            let mut cause = match outcome {
                Outcome::Delivered => {
                    self.close(&entry, None, cx)?;
                    continue;
                }
                Outcome::Dropped(DropCause::NotAuthorized) if !job.is_begun => {
                    job.deny(member_id, &self.workers);
                    None
                }
                // Another member may take what is too large for this one (MQTT 5, 3.1.2.11.4).
                Outcome::Dropped(DropCause::TooLarge) if !job.is_begun && !cx.is_format_1 => {
                    job.deny(member_id, &self.workers);
                    let has_others = self.workers.keys().any(|it| !job.denied.contains(it));
                    let has_dead_letters =
                        self.policy.as_ref().is_some_and(|it| it.dead_letter.is_some());
                    let waits = has_others || (self.declared.is_some() && !has_dead_letters);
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
            // Its timer was ignored while it was assigned.
            if entry.expires_at.is_some_and(|at| at < cx.now) {
                cause.get_or_insert(DropCause::Expired);
            }
            if cause.is_some() {
                self.close(&entry, cause, cx)?;
            } else {
                self.redeliveries += u64::from(was_sent);
                self.waiting.insert(at);
            }
        }
        Ok(())
    }

    /// Assigns the jobs that wait, and then new ones, while any member has room.
    pub(crate) fn step(&mut self, cx: &mut BacklogContext<'_>) -> Result<(), StoreError> {
        cx.queue.move_head(self.jobs.first());
        if self.waiting.is_empty() && !cx.queue.has_waiting() {
            return Ok(());
        }
        let mut round = AssignmentRound::new(
            self.dispatch(),
            &self.workers,
            self.turn,
            cx.outbox.bytes_to_assign(),
        );
        let mut from = Position::default();
        while let Some(&at) = self.waiting.range(from..).next().filter(|_| round.has_room()) {
            from = at.next();
            self.offer(at, &mut round, cx)?;
        }
        if round.has_room() && self.waiting.len() >= LOOKAHEAD && cx.queue.has_waiting() {
            self.list_blocked(cx)?;
        }
        let mut page = Vec::with_capacity(round.page_len());
        while round.has_room() && self.waiting.len() < LOOKAHEAD && cx.queue.has_waiting() {
            let wanted = (cx.queue.mark, cx.queue.tail);
            cx.queue.read_up_to(round.page_len(), wanted, cx.tables, &mut page)?;
            if page.is_empty() {
                break;
            }
            for entry in page.drain(..) {
                if !round.has_room() {
                    break;
                }
                self.open(entry, &mut round, cx)?;
            }
        }
        let ack_timeout = self.policy.as_ref().and_then(|policy| policy.ack_timeout);
        self.turn = round.finish(&mut self.workers, ack_timeout, cx);
        Ok(())
    }

    pub(crate) fn purge(
        &mut self,
        until: Position,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        let (step, mut entries) = (Intervention::PURGE_STEP as usize, Vec::new());
        for at in self.waiting.range(..until).take(step) {
            entries.extend(cx.queue.get(*at, cx.tables)?);
        }
        let (mark, room) = (cx.queue.mark, step - entries.len());
        cx.queue.read_up_to(room, (mark, until), cx.tables, &mut entries)?;
        entries.iter().try_for_each(|entry| {
            cx.queue.mark = cx.queue.mark.max(entry.position);
            self.close(entry, Some(DropCause::Purged), cx)
        })
    }

    /// Takes back all that is assigned, and forgets the members.
    pub(super) fn recall(&mut self, cx: &mut BacklogContext<'_>) -> Result<(), StoreError> {
        let Self { redeliveries, dead_lettered, .. } = *self;
        let is_recalled = cx.queue.all.len > 0;
        Vec::from_iter(self.workers.keys().copied())
            .into_iter()
            .for_each(|member_id| self.leave(member_id));
        let declared = self.declared.take();
        *self = Self { redeliveries, dead_lettered, is_recalled, declared, ..Self::default() };
        cx.queue.pull_back(Position::default(), cx.tables).map(drop)
    }

    /// Moves some of the jobs that no member can take to the dead letters, so that later ones get
    /// their turn. This needs a member that has done a job before. Otherwise a client that may read
    /// nothing could move the whole backlog there by subscribing.
    fn list_blocked(&mut self, cx: &mut BacklogContext<'_>) -> Result<(), StoreError> {
        let Some(declared) = &self.declared else { return Ok(()) };
        let blocked = Vec::from_iter(self.blocked().take(LOOKAHEAD / 4));
        let has_worked = |it: &Worker| declared.has_worked(&it.member.identity);
        if blocked.is_empty() || !self.workers.values().any(has_worked) {
            return Ok(());
        }
        let least = cx.queue.all.bytes.saturating_sub(EVICTION_STEP_BYTES);
        for at in blocked {
            if cx.queue.all.bytes < least {
                cx.continue_later();
                break;
            }
            if let Some(entry) = cx.queue.get(at, cx.tables)? {
                self.close(&entry, Some(DropCause::Blocked), cx)?;
            }
        }
        Ok(())
    }

    /// Makes a job of the next entry of the queue.
    fn open(
        &mut self,
        entry: Entry,
        round: &mut AssignmentRound,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        cx.queue.pass(&entry);
        let (at, message) = (entry.position, entry.message(cx.tables)?);
        let ordering_key = match self.dispatch() {
            Dispatch::Spread => None,
            Dispatch::Sticky => Some(xxhash_rust::xxh3::xxh3_64(message.parts().topic)),
            Dispatch::Single => Some(0),
        };
        let mut job = Job { ordering_key, ..Job::default() };
        match round.choose(&job, false, &self.key_owners) {
            Some(candidate) => {
                round.assign(candidate, &mut job, &entry, message, &mut self.key_owners)
            }
            None => _ = self.waiting.insert(at),
        }
        self.jobs.push(at, job);
        Ok(())
    }

    /// Assigns a job that waits, if it can.
    fn offer(
        &mut self,
        at: Position,
        round: &mut AssignmentRound,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        let job = &self.jobs[at];
        let is_last_try = self.is_last_try(job);
        // In a declared queue it waits for a member that can take it.
        let is_unreadable = self.declared.is_none() && !self.has_candidate(job);
        // Later jobs of its ordering key do not wait for a member that may never come.
        let is_passed = !cx.is_format_1 && round.is_denied_to_all(job);
        let candidate = if is_unreadable || is_passed {
            None
        } else {
            round.choose(job, is_last_try, &self.key_owners)
        };
        if candidate.is_none() && !is_unreadable {
            return Ok(());
        }
        let Some(entry) = cx.queue.get(at, cx.tables)? else { return Ok(()) };
        let (Some(candidate), Some(job)) = (candidate, self.jobs.get_mut(at)) else {
            return self.close(&entry, Some(DropCause::NotAuthorized), cx);
        };
        self.waiting.remove(&at);
        round.assign(candidate, job, &entry, entry.message(cx.tables)?, &mut self.key_owners);
        if is_last_try {
            round.set_last_try(candidate, at);
        }
        Ok(())
    }

    /// Removes an entry that is not assigned. Without a `cause` it was delivered.
    fn close(
        &mut self,
        entry: &Entry,
        cause: Option<DropCause>,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        let deliveries = self.jobs.remove(entry.position).map_or(0, |job| job.deliveries);
        let Some(cause) = cause else { return cx.queue.remove(entry, cx.tables) };
        self.waiting.remove(&entry.position);
        self.fail(entry, cause, deliveries, cx)
    }

    fn fail(
        &mut self,
        entry: &Entry,
        cause: DropCause,
        deliveries: u32,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        let dead_letter = self.wants_dead_letter(cause, cx).then(|| entry.message(cx.tables));
        self.report(dead_letter.transpose()?, cause, deliveries, cx);
        cx.queue.remove(entry, cx.tables)
    }

    fn wants_dead_letter(&self, cause: DropCause, cx: &BacklogContext<'_>) -> bool {
        // No policy has asked for these drops, so a declared queue always keeps a dead letter.
        if self.declared.is_some() && matches!(cause, DropCause::SessionEnded | DropCause::Blocked)
        {
            return true;
        }
        self.policy.as_ref().is_some_and(|policy| policy.dead_letter.is_some())
            && match cause {
                // A dead letter would reveal a message that the members may not read, or keep a
                // purged one.
                DropCause::NotAuthorized | DropCause::Purged => false,
                // Nothing else would bound the outbox while one of its targets is down.
                DropCause::Overflow => !cx.outbox.is_congested(),
                _ => true,
            }
    }

    fn report(
        &mut self,
        dead_letter: Option<Message>,
        cause: DropCause,
        deliveries: u32,
        cx: &mut BacklogContext<'_>,
    ) {
        // A dead letter does not get one of its own, so that dead letters cannot loop.
        let dead_letter =
            dead_letter.filter(|message| !BacklogName::is_backlog_name(message.parts().publisher));
        self.dead_lettered += u64::from(dead_letter.is_some());
        cx.failures.push(Failure { cause, deliveries, dead_letter });
    }

    pub(crate) fn describe(&self, group: &str, pattern: &str, extent: Extent) -> GroupReport {
        let listed = self.workers.values().take(LISTED_MEMBERS);
        GroupReport {
            group: group.into(),
            pattern: pattern.into(),
            extent,
            dispatch: self.dispatch(),
            stores: self.stores(),
            is_declared: self.policy.is_some(),
            is_named: self.is_named(),
            members: self.workers.len() as u64,
            connected: self.workers.values().filter_map(|it| it.member.connection).count() as u64,
            listed: listed.map(|it| it.member.describe(it.assigned.len, 0)).collect(),
            inflight: self.assigned(),
            blocked: self.blocked().count() as u64,
            redeliveries: self.redeliveries,
            dead_lettered: self.dead_lettered,
        }
    }
}
