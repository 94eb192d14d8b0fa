//! A bridge's dead letters: the messages that one of its two sides does not take.
//!
//! They are listed as a group's are, in the shard of the bridge's session. So one command moves a
//! message from the queue to the list, or back, and it is never in neither place.

use keelmq_protocol::{Grant, Position, QoS};

use crate::admin::Intervention;
use crate::bridge::{RejectedIncoming, Rejection, Resend};
use crate::drops::DropCause;
use crate::error::StoreError;
use crate::format::encode;
use crate::ids::QueueId;
use crate::log::{BacklogKind, BacklogName, OutboxEntry};
use crate::message::{Message, Parts};
use crate::policy::Overflow;
use crate::shard::backlog::BridgeDeadLetterHeader;
use crate::shard::effects::Effects;
use crate::shard::state::Shard;

pub(super) fn dead_letter_outgoing(
    shard: &mut Shard,
    id: QueueId,
    at: Position,
    rejection: Rejection,
    effects: &mut impl Effects,
) -> Result<(), StoreError> {
    let mut taken = None;
    shard.edit_session(id, effects, |session, cx| {
        let Some(entry) = session.inflight.queue.get(at, cx.tables)? else { return Ok(()) };
        taken = Some((entry.message(cx.tables)?, entry.grant.clone()));
        session.remove_entry(&entry, rejection.reason.drop_cause(), cx)
    })?;
    let Some((message, grant)) = taken else { return Ok(()) };
    list_rejected(shard, id, &message, rejection, Some(grant), effects)
}

pub(super) fn dead_letter_incoming(
    shard: &mut Shard,
    id: QueueId,
    RejectedIncoming { message, rejection, packet_id }: RejectedIncoming,
    effects: &mut impl Effects,
) -> Result<(), StoreError> {
    let mut is_new = false;
    shard.edit_session(id, effects, |session, cx| {
        is_new = packet_id.is_none_or(|it| session.inflight.received.insert(it));
        if let Some(cause) = rejection.reason.drop_cause().filter(|_| is_new) {
            session.count_drop(cause, cx);
        }
        Ok(())
    })?;
    if is_new { list_rejected(shard, id, &message, rejection, None, effects) } else { Ok(()) }
}

/// The list is held to the bridge's quota, apart from the queue.
fn list_rejected(
    shard: &mut Shard,
    id: QueueId,
    message: &Message,
    rejection: Rejection,
    grant: Option<Grant>,
    effects: &mut impl Effects,
) -> Result<(), StoreError> {
    let Some(session) = shard.sessions.get(&id) else { return Ok(()) };
    let (client_id, quota) = (session.record.client_id.clone(), session.quota(shard.context.quota));
    let header = encode(&BridgeDeadLetterHeader {
        rejection,
        grant,
        expires_at: message.parts().expires_at,
    });
    let size = Parts { publisher: &header, ..message.parts() }.size() as u64;
    let has_room = |shard: &Shard| {
        let list = shard.backlogs.bridge_dead_letters(&client_id);
        list.map_or(quota.admits(0, 0, size), |list| list.has_room(&quota, size))
    };
    let evicts = quota.overflow == Overflow::DropOldest && quota.admits(0, 0, size);
    let mut dropped = 0;
    // A list that is far over a lowered cap shrinks in steps.
    while evicts
        && !has_room(shard)
        && dropped < Intervention::PURGE_STEP
        && drop_oldest_dead_letter(shard, &client_id)?
    {
        dropped += 1;
    }
    // Under `reject` nothing is dropped: a full list has the next publishers refused.
    if has_room(shard) || quota.overflow == Overflow::Reject {
        shard.backlogs.add_dead_letter(
            &mut shard.context,
            &BacklogName::bridge_dead_letters(&client_id),
            &header,
            message.parts(),
        )?;
    } else {
        dropped += 1;
    }
    shard.edit_session(id, effects, |session, cx| {
        (0..dropped).for_each(|_| session.count_drop(DropCause::Overflow, cx));
        Ok(())
    })
}

/// Returns whether there was one.
fn drop_oldest_dead_letter(shard: &mut Shard, client_id: &str) -> Result<bool, StoreError> {
    let Some(list) = shard.backlogs.bridge_dead_letters(client_id) else { return Ok(false) };
    let queue = &list.queue;
    let Some(oldest) = queue.first(queue.head, &shard.context.tables)? else { return Ok(false) };
    shard.backlogs.remove_dead_letter(&mut shard.context, queue.owner, &oldest).map(|()| true)
}

/// A dead letter stays listed if there is no room for it.
pub(super) fn resend(
    shard: &mut Shard,
    list: QueueId,
    resend: Resend,
    effects: &mut impl Effects,
) -> Result<(), StoreError> {
    let at = match resend {
        Resend::Outgoing(at) | Resend::Outdated(at) | Resend::Incoming(at, _) => at,
        Resend::Current(value) => return queue_current(shard, list, value, effects),
    };
    let Some(backlog) = shard.backlogs.get(&list) else { return Ok(()) };
    let name = backlog.name.clone();
    let BacklogKind::BridgeDeadLetters(client_id) = name.kind() else { return Ok(()) };
    let Some(entry) = backlog.queue.get(at, &shard.context.tables)? else { return Ok(()) };
    let listed = entry.message(&shard.context.tables)?;
    let (header, parts) = BridgeDeadLetterHeader::split(&listed)?;
    let Some((id, bridge)) = shard.sessions.find(client_id) else { return Ok(()) };
    let has_room = bridge.has_room(&bridge.quota(shard.context.quota), parts.size() as u64);
    match (resend, header.grant) {
        _ if parts.has_expired(shard.context.now) => {
            shard.edit_session(id, effects, |session, cx| {
                session.count_drop(DropCause::Expired, cx);
                Ok(())
            })?
        }
        (Resend::Outgoing(_), Some(grant)) if has_room => {
            let message = Message::new(parts);
            shard.edit_session(id, effects, |session, cx| session.enqueue(&message, grant, cx))?;
        }
        (Resend::Outdated(_), Some(grant)) if has_room => {
            let message = Message::new(Parts { retain: false, ..parts });
            let grant = Grant { retain: false, ..grant };
            shard.edit_session(id, effects, |session, cx| session.enqueue(&message, grant, cx))?;
        }
        (Resend::Incoming(_, topic), None) if !shard.context.outbox.is_congested() => {
            // As its publisher, the bridge does not carry it back.
            let (topic, publisher) = (topic.as_bytes(), client_id.as_bytes());
            let message = Message::new(Parts { topic, publisher, ..parts });
            shard.context.outbox.post(OutboxEntry { message, targets: None, author: None });
        }
        _ => return Ok(()),
    }
    shard.backlogs.remove_dead_letter(&mut shard.context, list, &entry)
}

/// Like a page of retained messages, it is exempt from the quota.
fn queue_current(
    shard: &mut Shard,
    id: QueueId,
    value: Message,
    effects: &mut impl Effects,
) -> Result<(), StoreError> {
    let (qos, subscription_ids) = (QoS::AtLeastOnce, Default::default());
    let grant = Grant { qos, retain: true, subscription_ids, is_from_backlog: false };
    shard.edit_session(id, effects, |session, cx| {
        session.inflight.queue.push(value, grant, cx.now, cx.tables);
        session.hand_out(cx)
    })
}
