//! What a group does when a member reports how its jobs have ended.

use keelmq_protocol::Position;

use super::Group;
use crate::drops::DropCause;
use crate::error::StoreError;
use crate::log::{Amount, MemberId, Outcome};
use crate::shard::backlog::context::BacklogContext;
use crate::shard::queue::Entry;

impl Group {
    pub(crate) fn resolve(
        &mut self,
        member_id: MemberId,
        outcomes: Vec<(Position, Outcome)>,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        let has_delivered = outcomes.iter().any(|(_, outcome)| *outcome == Outcome::Delivered);
        let mut last_try = self.members.get(member_id).and_then(|worker| worker.last_try);
        let mut freed = Amount::default();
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
            last_try.take_if(|it| *it == at);
            if outcome == Outcome::Kept {
                // It has been sent, so the jobs behind it need not wait for its member.
                (job.ordering_key, job.is_begun) = (None, true);
                continue;
            }
            let Some(entry) = cx.queue.get(at, cx.tables)? else { continue };
            freed.add(entry.size);
            job.assignee = None;
            match outcome {
                Outcome::Delivered => self.close(&entry, None, cx)?,
                _ => self.take_back(&entry, member_id, outcome, cx)?,
            }
        }
        self.members.edit(member_id, |worker| {
            worker.assigned.subtract_all(freed);
            worker.last_try = last_try;
            if let Some(declared) = self.declared.as_mut().filter(|_| has_delivered)
                && !std::mem::replace(&mut worker.has_worked, true)
            {
                declared.remember_member(&worker.member, true);
            }
        });
        Ok(())
    }

    /// Has a job that was not delivered wait for another try, or gives it up.
    fn take_back(
        &mut self,
        entry: &Entry,
        member_id: MemberId,
        outcome: Outcome,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        let at = entry.position;
        let is_begun = self.jobs[at].is_begun;
        let mut cause = match outcome {
            Outcome::Dropped(DropCause::NotAuthorized) if !is_begun => {
                self.deny(at, member_id);
                None
            }
            // Another member may take what is too large for this one (MQTT 5, 3.1.2.11.4).
            Outcome::Dropped(DropCause::TooLarge) if !is_begun && !cx.is_format_1 => {
                self.deny(at, member_id);
                let has_dead_letters =
                    self.policy.as_ref().is_some_and(|it| it.dead_letter.is_some());
                let waits = self.has_candidate(&self.jobs[at])
                    || (self.declared.is_some() && !has_dead_letters);
                (!waits).then_some(DropCause::TooLarge)
            }
            Outcome::Dropped(cause) => Some(cause),
            _ => None,
        };
        let was_sent = outcome == Outcome::Unacknowledged
            || matches!(cause, Some(DropCause::Refused | DropCause::SessionEnded));
        let Some(job) = self.jobs.get_mut(at) else { return Ok(()) };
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
            return self.close(entry, cause, cx);
        }
        self.redeliveries += u64::from(was_sent);
        self.waiting.insert(at);
        Ok(())
    }

    fn deny(&mut self, at: Position, member_id: MemberId) {
        let Some(job) = self.jobs.get_mut(at) else { return };
        if job.denied.len() > 2 * self.members.len() {
            job.denied.retain(|known| self.members.get(*known).is_some());
        }
        job.denied.insert(member_id);
        self.refused.entry(at).or_default();
    }
}
