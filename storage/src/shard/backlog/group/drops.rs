//! How a group gives up on messages: at its quota, by their expiry, for an operator, and when no
//! member can take them.

use keelmq_protocol::Position;

use super::members::Worker;
use super::{Group, LOOKAHEAD};
use crate::admin::Intervention;
use crate::drops::DropCause;
use crate::error::StoreError;
use crate::log::{Amount, BacklogName};
use crate::message::Message;
use crate::policy::Overflow;
use crate::shard::backlog::context::{BacklogContext, Failure};
use crate::shard::queue::Entry;
use crate::shard::slice::{EVICTION_UNITS, KEY_UNITS, Slice};

/// A message evicts about this much beyond its own size. So a backlog shrinks to a lowered quota
/// in steps, and its dead letters are never all in memory.
const EVICTION_STEP_BYTES: u64 = 4 << 20;

impl Group {
    pub(crate) fn admit(
        &mut self,
        message: &Message,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        let (quota, size) = (cx.quota, message.parts().size() as u64);
        let has_room = |held: Amount| quota.admits(held.len, held.bytes, size);
        let evicts = quota.overflow == Overflow::DropOldest && has_room(cx.queue.handed_out);
        if evicts {
            let least = cx.queue.all.bytes.saturating_sub(size + EVICTION_STEP_BYTES);
            let mut slice = Slice::new(EVICTION_UNITS, cx.is_format_1);
            while !has_room(cx.queue.all) && cx.queue.all.bytes >= least {
                if slice.is_spent() {
                    self.bytes_to_evict += cx.queue.all.bytes - least;
                    break;
                }
                let Some(oldest) = cx.queue.skip_to_waiting(cx.tables)? else { break };
                slice.spend(KEY_UNITS);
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

    /// Goes on with what [`Self::admit`] has left. Returns whether `slice` was too little for that.
    pub(super) fn evict_more(
        &mut self,
        slice: &mut Slice,
        cx: &mut BacklogContext<'_>,
    ) -> Result<bool, StoreError> {
        // The latest message stays.
        while self.bytes_to_evict > 0
            && cx.quota.evicts_from(cx.queue.all.len, cx.queue.all.bytes)
            && cx.queue.all.len > cx.queue.handed_out.len + 1
        {
            if slice.is_spent() {
                return Ok(true);
            }
            let Some(oldest) = cx.queue.skip_to_waiting(cx.tables)? else { break };
            slice.spend(KEY_UNITS);
            slice.spend_on_message(oldest.size as usize);
            self.bytes_to_evict = self.bytes_to_evict.saturating_sub(oldest.size.into());
            self.fail(&oldest, DropCause::Overflow, 0, cx)?;
        }
        self.bytes_to_evict = 0;
        Ok(false)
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

    /// Moves some of the jobs that no member can take to the dead letters, so that later ones get
    /// their turn. This needs a member that has done a job before. Otherwise a client that may read
    /// nothing could move the whole backlog there by subscribing.
    pub(super) fn list_blocked(&mut self, cx: &mut BacklogContext<'_>) -> Result<(), StoreError> {
        let Some(declared) = &self.declared else { return Ok(()) };
        let blocked = Vec::from_iter(self.blocked().take(LOOKAHEAD / 4));
        let has_worked = |it: &Worker| declared.has_worked(&it.member.identity);
        if blocked.is_empty() || !self.members.iter().any(|(_, worker)| has_worked(worker)) {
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

    /// Removes an entry that is not assigned. Without a `cause` it was delivered.
    pub(super) fn close(
        &mut self,
        entry: &Entry,
        cause: Option<DropCause>,
        cx: &mut BacklogContext<'_>,
    ) -> Result<(), StoreError> {
        let deliveries = self.jobs.remove(entry.position).map_or(0, |job| job.deliveries);
        self.refused.remove(&entry.position);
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
}
