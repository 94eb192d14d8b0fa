//! What happens when a timer runs out.

use crate::disk::Family;
use crate::drops::DropCause;
use crate::error::StoreError;
use crate::log::{Subject, Timer};
use crate::shard::effects::Effects;
use crate::shard::state::Shard;
use crate::time::Timestamp;

pub(super) fn expire_timer(
    shard: &mut Shard,
    timer: Timer,
    effects: &mut impl Effects,
) -> Result<(), StoreError> {
    let in_backlog = matches!(timer.subject, Subject::Entry(id, _)
            if shard.backlogs.get(&id).is_some());
    match timer.subject {
        // It may become a dead letter, so it waits until there is room for that.
        _ if in_backlog && shard.context.outbox.is_congested() => return Ok(()),
        Subject::Entry(..) => {
            shard.context.tables.delete(Family::Timers, timer.key(shard.context.tables.shard));
        }
        Subject::Retained(_) | Subject::Retention(_) | Subject::Acknowledgement(_) => {}
    }
    match timer.subject {
        Subject::Retention(id) => shard.backlogs.schedule_step(&mut shard.context, id),
        Subject::Acknowledgement(id) => {
            if let Some(session) = shard.sessions.get(&id)
                && session.ack_deadline().is_some_and(|at| at < timer.at)
                && let Some(holder) = session.record.holder()
            {
                effects.overdue(holder);
            }
            Ok(())
        }
        Subject::Entry(id, position) if in_backlog => {
            shard.backlogs.expire(&mut shard.context, id, position)
        }
        Subject::Retained(topic) => shard.retained.expire(&mut shard.context, topic, timer.at),
        Subject::Entry(id, position) => shard.edit_session(id, effects, |session, cx| {
            if position >= session.inflight.queue.mark {
                session.remove(position, Some(DropCause::Expired), cx)?;
            }
            Ok(())
        }),
    }
}

/// The limits of groups and streams that have been passed by `now`.
pub(crate) fn due_limits(shard: &mut Shard, now: Timestamp) -> Vec<Timer> {
    let overdue = shard.sessions.overdue(now).into_iter().map(Subject::Acknowledgement);
    let subjects = overdue.chain(shard.backlogs.aged(now).map(Subject::Retention));
    subjects.map(|subject| Timer { at: now, subject }).collect()
}
