//! The entries of a session's queue that backlogs have assigned to it. They are sent like any
//! other entry, and the backlog is told how each has ended.

use std::collections::{BTreeSet, VecDeque};

use keelmq_protocol::{Position, QoS};
use serde::{Deserialize, Serialize};

use super::context::SessionContext;
use crate::drops::DropCause;
use crate::error::StoreError;
use crate::ids::QueueKey;
use crate::log::{Amount, Assigner, AssignmentBatch, MemberId, Outcome};
use crate::shard::effects::Effects;
use crate::shard::outbox::Outbox;
use crate::shard::queue::Queue;
use crate::shard::slice::{KEY_UNITS, Slice};
use crate::shard::tables::Tables;
use crate::time::Timestamp;

/// In order of position in the session's queue.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Assignments(VecDeque<Assignment>);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Assignment {
    /// In the session's queue.
    position: Position,
    /// The same message's position in the backlog's queue.
    source: Position,
    backlog: QueueKey,
    member_id: MemberId,
    size: u32,
    kind: AssignmentKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum AssignmentKind {
    /// With the start of its acknowledgement timeout and the length in milliseconds, if it has one.
    Job(Option<(Timestamp, u32)>),
    /// A job at QoS 2 that an earlier connection may have begun.
    Kept,
    Replayed,
}

impl Assignments {
    /// Adds a batch to the end of `queue`. It is no larger than a window, so the quota does not
    /// apply.
    pub(crate) fn accept(
        &mut self,
        batch: AssignmentBatch,
        queue: &mut Queue,
        now: Timestamp,
        tables: &mut Tables,
    ) {
        let AssignmentBatch { backlog, member_id, assigner, entries } = batch;
        let kind = AssignmentKind::of(assigner, now);
        for (source, grant, message) in entries {
            let (position, size) = (queue.tail, message.parts().size() as u32);
            self.0.push_back(Assignment { position, source, backlog, member_id, size, kind });
            queue.push(message, grant, now, tables);
        }
    }

    /// Gives back a batch whose member has left, or has a new connection.
    pub(crate) fn decline(batch: AssignmentBatch, now: Timestamp, outbox: &mut Outbox) {
        let AssignmentBatch { backlog, member_id, assigner, entries } = batch;
        let kind = AssignmentKind::of(assigner, now);
        for (source, ..) in entries {
            Assignment { position: source, source, backlog, member_id, size: 0, kind }
                .resolve(Outcome::Unsent, outbox);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    /// When the first job must have been acknowledged.
    pub(crate) fn ack_deadline(&self) -> Option<Timestamp> {
        let deadline = |assignment: &Assignment| match assignment.kind {
            AssignmentKind::Job(Some((since, millis))) => {
                Some(Timestamp(since.0 + u64::from(millis)))
            }
            _ => None,
        };
        self.0.iter().filter_map(deadline).min()
    }

    /// Restarts the acknowledgement timeout of the jobs that wait behind the connection's `window`.
    /// A client that makes progress is not to blame for their wait.
    pub(super) fn restart_unsent_clocks(&mut self, queue: &Queue, window: u16, now: Timestamp) {
        let unsent_from = Position(queue.tail.0 - queue.all.len.saturating_sub(window.into()));
        for assignment in self.0.iter_mut().rev().take_while(|it| it.position >= unsent_from) {
            if let AssignmentKind::Job(Some((since, _))) = &mut assignment.kind {
                *since = now;
            }
        }
    }

    /// Reports the outcome of the entry at `position`, if it is assigned. Returns whether it is a
    /// group's job, in which case the group counts any drop.
    #[inline]
    pub(crate) fn resolve(
        &mut self,
        position: Position,
        outcome: Outcome,
        outbox: &mut Outbox,
    ) -> bool {
        let index = self.0.binary_search_by_key(&position, |assignment| assignment.position).ok();
        let Some(assignment) = index.and_then(|index| self.0.remove(index)) else { return false };
        // A job that is evicted from the session's full queue goes back to its group.
        let is_evicted = outcome == Outcome::Dropped(DropCause::Overflow);
        assignment.resolve(if is_evicted { Outcome::Unsent } else { outcome }, outbox);
        assignment.kind != AssignmentKind::Replayed
    }

    /// Reports the assignments before `head` as delivered.
    #[inline]
    pub(super) fn resolve_delivered(&mut self, head: Position, outbox: &mut Outbox) {
        while let Some(assignment) = self.0.pop_front_if(|assignment| assignment.position < head) {
            assignment.resolve(Outcome::Delivered, outbox);
        }
    }

    /// Gives the jobs of a connection that has ended back to their groups. One that is begun at
    /// QoS 2 stays, and if the session ends too it goes to no other member (MQTT-4.8.2-5). Returns
    /// whether `slice` was enough for all.
    pub(crate) fn return_jobs(
        &mut self,
        queue: &mut Queue,
        is_ending: bool,
        slice: &mut Slice,
        cx: &mut SessionContext<'_, impl Effects>,
    ) -> Result<bool, StoreError> {
        // Removing an entry can move the mark.
        let (unsent_from, mut staying, mut is_done) = (queue.mark, Vec::new(), true);
        while let Some(mut assignment) = self.0.pop_front() {
            if assignment.kind == AssignmentKind::Replayed
                || (assignment.kind == AssignmentKind::Kept && !is_ending)
            {
                staying.push(assignment);
                continue;
            }
            if slice.is_spent() {
                staying.push(assignment);
                is_done = false;
                break;
            }
            slice.spend(KEY_UNITS);
            let Some(entry) = queue.get(assignment.position, cx.tables)? else {
                assignment.resolve(Outcome::Unsent, cx.outbox);
                continue;
            };
            let outcome = match entry.grant.qos {
                _ if assignment.position >= unsent_from => Outcome::Unsent,
                QoS::ExactlyOnce if !is_ending => Outcome::Kept,
                QoS::ExactlyOnce if entry.released => Outcome::Delivered,
                QoS::ExactlyOnce => Outcome::Dropped(DropCause::SessionEnded),
                QoS::AtMostOnce | QoS::AtLeastOnce => Outcome::Unacknowledged,
            };
            assignment.resolve(outcome, cx.outbox);
            if outcome == Outcome::Kept {
                assignment.kind = AssignmentKind::Kept;
                staying.push(assignment);
            } else {
                queue.remove(&entry, cx.tables)?;
            }
        }
        staying.into_iter().rev().for_each(|assignment| self.0.push_front(assignment));
        if is_done {
            // The session may now be away for long.
            self.0.shrink_to_fit();
        }
        Ok(is_done)
    }

    /// Gives back the entries of the memberships `numbers` that are not handed out, because those
    /// are ending. Otherwise each new subscription would add another window to a queue that no
    /// quota limits.
    pub(crate) fn return_unsent(
        &mut self,
        numbers: &BTreeSet<u64>,
        queue: &mut Queue,
        cx: &mut SessionContext<'_, impl Effects>,
    ) -> Result<(), StoreError> {
        let mut unsent = Vec::new();
        self.0.retain(|assignment| {
            let stays =
                !numbers.contains(&assignment.member_id.number) || assignment.position < queue.mark;
            unsent.extend((!stays).then_some(*assignment));
            stays
        });
        // So each backlog gets one report.
        unsent.sort_by_key(|assignment| assignment.member_id.number);
        unsent.iter().try_for_each(|assignment| {
            assignment.resolve(Outcome::Unsent, cx.outbox);
            let entry = queue.get(assignment.position, cx.tables)?;
            entry.map_or(Ok(()), |entry| queue.remove(&entry, cx.tables))
        })
    }
}

impl Assignment {
    #[inline]
    fn resolve(&self, outcome: Outcome, outbox: &mut Outbox) {
        let (freed, outcomes): (&mut Amount, _) = outbox.outcomes_for(self.backlog, self.member_id);
        freed.add(self.size);
        outcomes.extend((self.kind != AssignmentKind::Replayed).then_some((self.source, outcome)));
    }
}

impl AssignmentKind {
    fn of(assigner: Assigner, now: Timestamp) -> Self {
        match assigner {
            Assigner::Group { ack_timeout, .. } => {
                Self::Job(ack_timeout.map(|it| (now, it.as_millis() as u32)))
            }
            Assigner::Stream { .. } => Self::Replayed,
        }
    }
}
