//! Which queues are full or large, and where their messages come from.

use crate::admin::{QueueKind, QueueName};
use crate::ids::QueueId;
use crate::log::BacklogKind;
use crate::policy::Overflow;
use crate::route::{QueueSource, ShardPublish};
use crate::shard::queue::Queue;
use crate::shard::session::{Session, ordinary_pattern};
use crate::shard::state::Shard;

/// The sessions and backlogs that would get `publish`, and have no room for it.
pub(crate) fn full_queues(shard: &Shard, publish: &ShardPublish) -> Vec<QueueId> {
    let mut full = Vec::new();
    if publish.to_subscribers {
        let mut matches = Vec::new();
        let recipients = shard
            .subscriptions
            .recipients(&shard.sessions, &publish.message, &mut matches)
            .map(|(id, _)| id);
        full.extend(recipients.filter(|id| publish.denied.binary_search(id).is_err()));
    }
    let size = publish.message.parts().size() as u64;
    full.retain(|id| {
        shard.sessions.get(id).is_some_and(|session| {
            let quota = session.quota(shard.context.quota);
            let drops_instead =
                session.record.bridge.is_some() && quota.overflow != Overflow::Reject;
            let is_full =
                !session.has_room(&quota, size) || are_dead_letters_full(shard, session, size);
            is_full && !drops_instead
        })
    });
    let backlogs = publish.backlogs.iter().filter(|id| publish.denied.binary_search(id).is_err());
    full.extend(backlogs.filter(|id| shard.backlogs.is_full(&shard.context, **id, size)));
    full
}

/// Whether the dead letters of `session`, if it is a bridge's, leave no room for one of `size`.
fn are_dead_letters_full(shard: &Shard, session: &Session, size: u64) -> bool {
    let Some(bridge) = &session.record.bridge else { return false };
    let list = shard.backlogs.bridge_dead_letters(&session.record.client_id);
    list.is_some_and(|list| !list.has_room(&bridge.quota, size))
}

/// The queues of 1 MiB or more, roughly from the largest down, with their bytes.
#[inline]
pub(crate) fn largest_queues(shard: &Shard) -> impl Iterator<Item = (QueueId, u64)> {
    shard.context.queues.largest.ids().filter_map(|id| Some((id, shard.queue(id)?.all.bytes)))
}

/// How much more the queue `id` can come to hold before a cap stops it.
pub(crate) fn bytes_to_cap(shard: &Shard, id: QueueId) -> u64 {
    let Some(&Queue { all: held, .. }) = shard.queue(id) else { return 0 };
    let usual = shard.context.quota;
    let quota = shard.sessions.get(&id).map_or(usual, |session| session.quota(usual));
    let by_count = held.bytes.div_ceil(held.len.max(1)).saturating_mul(quota.max_messages);
    shard
        .backlogs
        .retention_bytes(id)
        .unwrap_or(quota.max_bytes.min(by_count))
        .saturating_sub(held.bytes)
}

pub(crate) fn queue_name(shard: &Shard, id: QueueId) -> Option<QueueName> {
    if let Some(Session { record, .. }) = shard.sessions.get(&id) {
        return Some(QueueName { kind: QueueKind::Session, name: record.client_id.to_string() });
    }
    let (kind, name) = match shard.backlogs.get(&id)?.name.kind() {
        BacklogKind::Group { group, pattern } => {
            (QueueKind::Group, format!("$share/{group}/{pattern}"))
        }
        BacklogKind::Stream(name) => (QueueKind::Stream, name.into()),
        BacklogKind::DeadLetters(of) | BacklogKind::BridgeDeadLetters(of) => {
            (QueueKind::DeadLetters, of.into())
        }
    };
    Some(QueueName { kind, name })
}

/// The ways by which the queue `id` grows.
pub(crate) fn queue_sources(shard: &Shard, id: QueueId) -> Vec<QueueSource> {
    if let Some(session) = shard.sessions.get(&id) {
        let ordinary = session.subscriptions.iter().filter_map(|(filter, terms)| {
            Some((ordinary_pattern(filter)?.into(), terms)).filter(|_| terms.can_queue())
        });
        let (shard, owner) = (shard.context.tables.shard, session.record.principal());
        return vec![QueueSource::Session { shard, owner, subscriptions: ordinary.collect() }];
    }
    let Some(backlog) = shard.backlogs.get(&id) else { return Vec::new() };
    match backlog.name.kind() {
        BacklogKind::DeadLetters(group) => {
            let sources = shard.backlogs.iter().filter(
                |it| matches!(it.name.kind(), BacklogKind::Group { group: of, .. } if of == group),
            );
            sources.flat_map(|source| queue_sources(shard, source.queue.owner)).collect()
        }
        BacklogKind::BridgeDeadLetters(bridge) => {
            shard.sessions.find(bridge).map(|(id, _)| queue_sources(shard, id)).unwrap_or_default()
        }
        BacklogKind::Group { .. } | BacklogKind::Stream(_) => {
            vec![QueueSource::Backlog {
                key: shard.context.key_of(id),
                readers: shard.backlogs.readers(id),
            }]
        }
    }
}
