//! Reports on backlogs, and on the messages in a queue.

use crate::admin::{
    BacklogsReport, BridgeDeadLetter, BridgeDeadLetters, DeadLetter, Excerpt, MAX_READ_BYTES, Peek,
    Queued,
};
use crate::error::StoreError;
use crate::log::{BacklogKind, BacklogName};
use crate::message::{Message, Parts};
use crate::shard::backlog::{BridgeDeadLetterHeader, GroupDeadLetterHeader, Role};
use crate::shard::queue::Queue;
use crate::shard::state::Shard;
use crate::time::Timestamp;

pub(super) fn peek_queue(
    shard: &Shard,
    queue: Option<&Queue>,
    peek: &Peek,
    now: Timestamp,
) -> Result<(Vec<Queued>, bool), StoreError> {
    let Some(queue) = queue else {
        return Ok((Vec::new(), false));
    };
    let mut entries = Vec::new();
    let (mark, mut len, mut bytes, mut has_more) = (queue.mark, 0, 0, false);
    queue.read(
        (peek.from.max(queue.head), queue.tail),
        &shard.context.tables,
        &mut entries,
        |entry| {
            has_more = len >= peek.limit || bytes >= MAX_READ_BYTES;
            (len, bytes) = (len + 1, bytes + entry.size as usize);
            !has_more
        },
    )?;
    let queued = entries.into_iter().map(|entry| {
        Ok(Queued {
            position: entry.position,
            qos: entry.grant.qos,
            is_handed_out: entry.position < mark,
            age: now.since(entry.queued_at),
            excerpt: Excerpt::of(&entry.message(&shard.context.tables)?, peek.max_payload),
        })
    });
    Ok((queued.collect::<Result<_, StoreError>>()?, has_more))
}

pub(super) fn report_backlogs(shard: &Shard, now: Timestamp) -> Result<BacklogsReport, StoreError> {
    let mut all = BacklogsReport { delayed: shard.delayed.len, ..BacklogsReport::default() };
    for backlog in shard.backlogs.iter() {
        let extent = backlog.extent(&shard.context, now)?;
        match (backlog.role(), backlog.name.kind()) {
            (Some(Role::Group(it)), BacklogKind::Group { group, pattern }) => {
                all.groups.push(it.describe(group, pattern, extent));
            }
            (Some(Role::Stream(it)), BacklogKind::Stream(name)) => {
                all.streams.push(it.describe(name, extent))
            }
            (_, BacklogKind::DeadLetters(group)) => all.dead_letters.push((group.into(), extent)),
            _ => {}
        }
    }
    Ok(all)
}

pub(super) fn report_dead_letters(
    shard: &Shard,
    peek: &Peek,
    now: Timestamp,
) -> Result<(Vec<DeadLetter>, bool), StoreError> {
    let list = shard.backlogs.find(&BacklogName::dead_letters(&peek.client_id));
    let (listed, has_more) = peek_queue(shard, list.map(|it| &it.queue), peek, now)?;
    let letters = listed.into_iter().map(|mut queued| {
        let message = &mut queued.excerpt.message;
        let GroupDeadLetterHeader { cause, deliveries, .. } = GroupDeadLetterHeader::of(message)?;
        *message = Message::new(Parts { publisher: &[], ..message.parts() });
        Ok(DeadLetter { cause, deliveries, queued })
    });
    Ok((letters.collect::<Result<_, StoreError>>()?, has_more))
}

pub(super) fn report_bridge_dead_letters(
    shard: &Shard,
    peek: &Peek,
    now: Timestamp,
) -> Result<Option<BridgeDeadLetters>, StoreError> {
    let Some(list) = shard.backlogs.bridge_dead_letters(&peek.client_id) else { return Ok(None) };
    let Some((bridge, _)) = shard.sessions.find(&peek.client_id) else { return Ok(None) };
    let (listed, has_more) = peek_queue(shard, Some(&list.queue), peek, now)?;
    let letters = listed.into_iter().map(|mut queued| {
        let (BridgeDeadLetterHeader { rejection, grant, .. }, parts) =
            BridgeDeadLetterHeader::split(&queued.excerpt.message)?;
        queued.excerpt.message = Message::new(parts);
        Ok(BridgeDeadLetter { rejection, is_incoming: grant.is_none(), queued })
    });
    let letters = letters.collect::<Result<_, StoreError>>()?;
    let queue = &list.queue;
    let (list, len, end) = (shard.context.key_of(queue.owner), queue.all.len, queue.tail);
    Ok(Some(BridgeDeadLetters {
        list,
        bridge: shard.context.key_of(bridge),
        len,
        end,
        letters,
        has_more,
    }))
}
