//! The work queue of a shared subscription (MQTT-4.8.2).
//!
//! An entry stays in the queue until its member has finished with it. Those before the queue's mark
//! are its jobs: each is either assigned, or waits because it came back or its member has no room.
//!
//! `round` assigns jobs to `members`, `outcomes` takes their reports, and `drops` gives jobs up.

mod declared;
mod drops;
mod job;
mod jobs;
mod members;
mod outcomes;
mod round;
mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelmq_protocol::Position;

use self::declared::Declared;
use self::job::{Job, KeyOwners};
use self::jobs::Jobs;
use self::members::Members;
use self::round::Round;
pub(super) use self::stored::StoredGroup;
use super::context::BacklogContext;
use crate::admin::{Extent, GroupReport, LISTED_MEMBERS};
use crate::error::StoreError;
use crate::identity::Identity;
use crate::log::{Member, MemberId};
use crate::policy::{Dispatch, QueuePolicy};
use crate::shard::slice::Slice;

/// The most jobs that are passed over in search of one that some member can take.
const LOOKAHEAD: usize = 1024;

#[derive(Debug, Default)]
pub(crate) struct Group {
    pub(crate) policy: Option<QueuePolicy>,
    members: Members,
    jobs: Jobs,
    /// The jobs that are not assigned.
    waiting: BTreeSet<Position>,
    /// The jobs that have been denied to some member. Each is known to be denied to all that have
    /// been connected since the turn beside it, which saves looking at those again.
    refused: BTreeMap<Position, u64>,
    key_owners: KeyOwners,
    /// A counter that orders joins and assignments.
    turn: u64,
    redeliveries: u64,
    dead_lettered: u64,
    /// It has forgotten its members and waits for them to join again, so it must not end yet.
    is_recalled: bool,
    /// Set by a `[[queues]]` section. It stays if the section is removed, in case that was a
    /// mistake.
    declared: Option<Declared>,
    /// How much more it may evict for messages that it has taken already.
    bytes_to_evict: u64,
}

impl Group {
    pub(crate) fn dispatch(&self) -> Dispatch {
        self.policy.as_ref().map(|policy| policy.dispatch).unwrap_or_default()
    }

    pub(crate) fn member_count(&self) -> usize {
        self.members.len()
    }

    /// Whether its messages pass through the queue. Clean members alone take turns without one.
    pub(crate) fn stores(&self) -> bool {
        let is_wanted =
            !self.members.is_empty() || self.declared.as_ref().is_some_and(Declared::collects);
        (self.policy.is_some() && is_wanted) || self.is_recalled || self.members.has_keeper()
    }

    /// Whether a config's `filter` names this backlog.
    pub(crate) fn is_named(&self) -> bool {
        self.declared.as_ref().is_some_and(|it| it.is_named)
    }

    /// The group stores a message only if one of these clients may read it. `None` if it stores all
    /// that matches.
    pub(crate) fn readers(&self) -> Option<impl Iterator<Item = (&Arc<str>, &Identity)>> {
        let known = self.declared.iter().flat_map(Declared::known);
        let members =
            self.members.iter().map(|(_, it)| (&it.member.client_id, &it.member.identity));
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
            for at in std::mem::take(&mut self.refused).into_keys() {
                self.jobs.get_mut(at).into_iter().for_each(|job| job.denied.clear());
            }
        }
    }

    pub(crate) fn delete(&mut self) {
        if self.members.is_empty() && !self.is_named() {
            (self.declared, self.is_recalled) = (None, false);
        }
    }

    /// The jobs that wait because none of the present members can take them.
    fn blocked(&self) -> impl Iterator<Item = Position> {
        let is_blocked =
            |at: &Position| self.waiting.contains(at) && !self.has_candidate(&self.jobs[*at]);
        self.refused.keys().copied().filter(|_| !self.members.is_empty()).filter(is_blocked)
    }

    fn has_candidate(&self, job: &Job) -> bool {
        job.denied.len() < self.members.len()
            || self.members.iter().any(|(member_id, _)| !job.denied.contains(&member_id))
    }

    /// Whether none of the connected members, of which there is at least one, can take a job.
    fn is_denied_to_connected(&mut self, at: Position) -> bool {
        let Some(known_until) = self.refused.get_mut(&at) else { return false };
        for (since, member_id) in self.members.connected_since(*known_until) {
            if !self.jobs[at].denied.contains(&member_id) {
                return false;
            }
            *known_until = since;
        }
        true
    }

    /// Whether `job` has one delivery left. A member gets only one such job at a time: if a poison
    /// message crashes the member, every job that it holds loses a delivery too.
    fn is_last_try(&self, job: &Job) -> bool {
        let limit = self.policy.as_ref().and_then(|policy| policy.max_deliveries);
        job.deliveries > 0 && limit.is_some_and(|limit| job.deliveries >= limit - 1)
    }

    /// Whether nothing keeps the group, so that it ends and drops the `depth` messages that it
    /// holds.
    pub(super) fn is_unused(&self, depth: u64) -> bool {
        let is_kept = self.declared.as_ref().is_some_and(|it| depth > 0 || it.collects());
        self.members.is_empty() && !self.is_recalled && !is_kept
    }

    pub(super) fn assigned(&self) -> u64 {
        (self.jobs.len() - self.waiting.len()) as u64
    }

    pub(crate) fn join(&mut self, member_id: MemberId, member: Member) {
        (self.turn, self.is_recalled) = (self.turn + 1, false);
        // A new connection may have other rights, and take larger packets.
        if self.members.join(member_id, member, self.turn) && self.declared.is_some() {
            for at in self.refused.keys().filter(|at| self.waiting.contains(at)) {
                if self.jobs[*at].denied.contains(&member_id) {
                    self.jobs
                        .get_mut(*at)
                        .into_iter()
                        .for_each(|it| _ = it.denied.remove(&member_id));
                }
            }
        }
    }

    /// The member's jobs stay assigned until it reports on them, since it completes what it has
    /// begun.
    pub(crate) fn leave(&mut self, member_id: MemberId) {
        if let Some((worker, declared)) = self.members.remove(member_id).zip(self.declared.as_mut())
        {
            declared.remember_member(&worker.member, worker.has_worked);
        }
    }

    /// Assigns what it can. Returns whether `slice` was too little for that.
    pub(super) fn step(
        &mut self,
        slice: &mut Slice,
        cx: &mut BacklogContext<'_>,
    ) -> Result<bool, StoreError> {
        cx.queue.move_head(self.jobs.first());
        // Each gets a slice, so that evicting cannot keep the members from their jobs.
        let mut for_evicting = *slice;
        let must_evict = self.evict_more(&mut for_evicting, cx)?;
        let has_jobs = !self.waiting.is_empty() || cx.queue.has_waiting();
        let has_more = has_jobs && Round::new(self, slice, cx).run()?;
        *slice = for_evicting.min(*slice);
        Ok(has_more || must_evict)
    }

    /// Takes back all that is assigned, and forgets the members.
    pub(super) fn recall(&mut self, cx: &mut BacklogContext<'_>) -> Result<(), StoreError> {
        self.clear();
        (self.policy, self.turn, self.is_recalled) = (None, 0, cx.queue.all.len > 0);
        cx.queue.pull_back(Position::default(), cx.tables).map(drop)
    }

    /// Removes all members and jobs.
    pub(super) fn clear(&mut self) {
        let member_ids = Vec::from_iter(self.members.iter().map(|(member_id, _)| member_id));
        member_ids.into_iter().for_each(|member_id| self.leave(member_id));
        self.jobs.clear();
        (self.waiting, self.refused, self.key_owners) = Default::default();
    }

    pub(crate) fn describe(&self, group: &str, pattern: &str, extent: Extent) -> GroupReport {
        let listed = self.members.iter().take(LISTED_MEMBERS);
        GroupReport {
            group: group.into(),
            pattern: pattern.into(),
            extent,
            dispatch: self.dispatch(),
            stores: self.stores(),
            is_declared: self.policy.is_some(),
            is_named: self.is_named(),
            members: self.members.len() as u64,
            connected: self.members.connected() as u64,
            listed: listed.map(|(_, it)| it.member.describe(it.assigned.len, 0)).collect(),
            inflight: self.assigned(),
            blocked: self.blocked().count() as u64,
            redeliveries: self.redeliveries,
            dead_lettered: self.dead_lettered,
        }
    }
}
