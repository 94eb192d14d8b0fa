//! Subscribing and unsubscribing, and the retained messages that a new subscription gets.

use super::membership::{join_backlogs, leave_backlogs};
use crate::error::StoreError;
use crate::ids::QueueId;
use crate::session::{Replay, RetainedBatch, Subscription};
use crate::shard::effects::Effects;
use crate::shard::session::{save_subscription, units_of};
use crate::shard::slice::Slice;
use crate::shard::state::Shard;

pub(crate) fn subscribe(
    shard: &mut Shard,
    id: QueueId,
    subscription: Subscription,
    replay: Option<Replay>,
    effects: &mut impl Effects,
) {
    // So a client cannot leave filters behind faster than they are removed.
    let slice = Slice::new(2 * units_of(&subscription.filter), shard.context.is_format_1);
    shard.subscriptions.remove_ended(&mut shard.context, slice, effects);
    join_backlogs(shard, id, &subscription.filter, subscription.terms, replay);
    // A clean session's connection holds its subscriptions.
    if let Some(session) = shard.sessions.get_mut(&id).filter(|it| it.record.persistent) {
        save_subscription(&mut shard.context.tables, id, &subscription);
        shard.subscriptions.add(&mut shard.context, session, subscription, effects);
    }
}

pub(super) fn unsubscribe(
    shard: &mut Shard,
    id: QueueId,
    filters: &[Box<str>],
    effects: &mut impl Effects,
) -> Result<(), StoreError> {
    leave_backlogs(shard, id, filters, effects)?;
    if let Some(session) = shard.sessions.get_mut(&id) {
        for filter in filters {
            shard.subscriptions.remove(&mut shard.context, session, filter, effects);
        }
    }
    Ok(())
}

/// Queues a page of retained messages, and stores where the next page begins.
pub(crate) fn enqueue_retained(
    shard: &mut Shard,
    id: QueueId,
    page: RetainedBatch,
    effects: &mut impl Effects,
) -> Result<(), StoreError> {
    let Some(session) = shard.sessions.get_mut(&id) else { return Ok(()) };
    let Some(subscription) = session.subscriptions.set_retained(&page.filter, page.next.clone())
    else {
        return Ok(());
    };
    save_subscription(&mut shard.context.tables, id, &subscription);
    shard.edit_session(id, effects, |session, cx| session.enqueue_retained(page, cx))
}
