//! Carries out what an operator has asked for.

use super::bridge::resend;
use super::chores::{Demand, catch_up};
use crate::admin::Intervention;
use crate::drops::DropCause;
use crate::error::StoreError;
use crate::ids::QueueId;
use crate::shard::effects::Effects;
use crate::shard::state::Shard;

pub(super) fn intervene(
    shard: &mut Shard,
    id: QueueId,
    intervention: Intervention,
    effects: &mut impl Effects,
) -> Result<(), StoreError> {
    let is_backlog = shard.backlogs.get(&id).is_some();
    match intervention {
        Intervention::Retry(from, until) => {
            shard.backlogs.unlist(&mut shard.context, id, (from, until), true)
        }
        Intervention::Discard(at) => {
            shard.backlogs.unlist(&mut shard.context, id, (at, at.next()), false)
        }
        Intervention::Resend(dead_letters) => dead_letters
            .into_iter()
            .try_for_each(|dead_letter| resend(shard, id, dead_letter, effects)),
        Intervention::Purge(until) if is_backlog => {
            shard.backlogs.purge(&mut shard.context, id, until)
        }
        Intervention::Purge(until) => shard.edit_session(id, effects, |session, cx| {
            let (queue, mut entries, mut seen) = (&session.inflight.queue, Vec::new(), 0);
            queue.read((queue.mark, until), cx.tables, &mut entries, |_| {
                seen += 1;
                seen <= Intervention::PURGE_STEP
            })?;
            for entry in entries {
                // As in an eviction, the mark passes over the holes before it.
                session.inflight.queue.mark = entry.position;
                session.remove_entry(&entry, Some(DropCause::Purged), cx)?;
            }
            Ok(())
        }),
        Intervention::Erase => {
            shard.edit_record(id, |record, tables| record.will.set(id, None, tables));
            intervene(shard, id, Intervention::End, effects)
        }
        Intervention::End if is_backlog => {
            shard.backlogs.end(&mut shard.context, id);
            Ok(())
        }
        Intervention::End => {
            let session = shard.sessions.get(&id);
            if let Some(list) =
                session.and_then(|it| shard.backlogs.bridge_dead_letters(&it.record.client_id))
            {
                shard.backlogs.end(&mut shard.context, list.queue.owner);
            }
            shard.edit_record(id, |record, _| record.expiry_secs = 0);
            catch_up(shard, id, Demand::Awaited, effects).map(drop)
        }
    }
}
