//! Knows a shard's largest queues, so that nobody has to walk the sessions to find them.

use std::collections::BTreeSet;
use std::fmt;

use keelmq_protocol::Terms;
use serde::{Deserialize, Serialize};

use super::Shard;
use super::backlog::{Kind, Name};
use super::subscriptions::ordinary_pattern;
use crate::ids::SessionId;
use crate::{Principal, SessionKey, ShardId};

/// A smaller queue is never called large, and is not ranked.
const MIN_RANKED_BYTES: u64 = 1 << 20;

/// The queues, by the power of two that they have reached. So few changes of size move one.
#[derive(Default)]
pub(super) struct Largest(BTreeSet<(u32, SessionId)>);

/// What an operator knows a queue by.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueName {
    pub kind: QueueKind,
    /// A client id, a `$share/GROUP/FILTER`, or the name of a stream. Dead letters go by their
    /// group or their bridge's client id.
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueKind {
    Session,
    Group,
    Stream,
    DeadLetters,
}

/// One way by which messages get into a queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Inlet {
    /// A session's ordinary subscriptions, as patterns.
    Session { shard: ShardId, owner: Principal, subscriptions: Vec<(Box<str>, Terms)> },
    /// What is routed to a backlog. With `readers`, only what one of those may read.
    Backlog { key: SessionKey, readers: Option<Vec<Principal>> },
}

impl Largest {
    #[inline]
    pub(super) fn resize(&mut self, id: SessionId, from_bytes: u64, to_bytes: u64) {
        if from_bytes | to_bytes >= MIN_RANKED_BYTES {
            self.rank(id, from_bytes, to_bytes);
        }
    }

    fn rank(&mut self, id: SessionId, from_bytes: u64, to_bytes: u64) {
        let rank = |bytes: u64| (bytes >= MIN_RANKED_BYTES).then(|| (bytes.ilog2(), id));
        let (old, new) = (rank(from_bytes), rank(to_bytes));
        if old != new {
            old.iter().for_each(|old| _ = self.0.remove(old));
            self.0.extend(new);
        }
    }
}

impl Shard {
    /// Roughly from the largest down, with their bytes.
    #[inline]
    pub(crate) fn largest_queues(&self) -> impl Iterator<Item = (SessionId, u64)> {
        let ids = self.largest.0.iter().rev().map(|(_, id)| *id);
        ids.filter_map(|id| Some((id, self.sessions.get(&id)?.inflight.queue.all.bytes)))
    }

    /// How much more the queue `id` can come to hold before a cap stops it.
    pub(crate) fn bytes_to_cap(&self, id: SessionId) -> u64 {
        let Some(session) = self.sessions.get(&id) else { return 0 };
        let (held, quota) = (session.inflight.queue.all, session.quota(self.header.quota));
        let by_count = held.bytes.div_ceil(held.len.max(1)).saturating_mul(quota.max_messages);
        self.retention_bytes(id).unwrap_or(quota.max_bytes.min(by_count)).saturating_sub(held.bytes)
    }

    pub(crate) fn queue_name(&self, id: SessionId) -> Option<QueueName> {
        let record = &self.sessions.get(&id)?.record;
        if !record.is_backlog() {
            return Some(QueueName {
                kind: QueueKind::Session,
                name: record.client_id.to_string(),
            });
        }
        let (kind, name) = match Name::of(record).kind() {
            Kind::Group { group, pattern } => {
                (QueueKind::Group, format!("$share/{group}/{pattern}"))
            }
            Kind::Stream(name) => (QueueKind::Stream, name.into()),
            Kind::DeadLetters(of) | Kind::SetAside(of) => (QueueKind::DeadLetters, of.into()),
        };
        Some(QueueName { kind, name })
    }

    /// The ways by which the queue `id` grows.
    pub(crate) fn inlets(&self, id: SessionId) -> Vec<Inlet> {
        let Some(session) = self.sessions.get(&id) else { return Vec::new() };
        if !session.record.is_backlog() {
            let ordinary = session.subscriptions.iter().filter_map(|it| {
                Some((ordinary_pattern(&it.filter)?.into(), it.terms))
                    .filter(|_| it.terms.can_queue())
            });
            let (shard, owner) = (self.id(), session.record.principal());
            return vec![Inlet::Session { shard, owner, subscriptions: ordinary.collect() }];
        }
        match Name::of(&session.record).kind() {
            Kind::DeadLetters(group) => {
                let sources = self.backlogs.iter().filter(
                    |(name, _)| matches!(name.kind(), Kind::Group { group: of, .. } if of == group),
                );
                sources.flat_map(|(_, source)| self.inlets(*source)).collect()
            }
            Kind::SetAside(bridge) => {
                self.by_client_id.get(bridge).map(|it| self.inlets(*it)).unwrap_or_default()
            }
            Kind::Group { .. } | Kind::Stream(_) => {
                vec![Inlet::Backlog { key: self.key_of(id), readers: self.backlog_readers(id) }]
            }
        }
    }
}

impl QueueKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Session => "session",
            Self::Group => "group",
            Self::Stream => "stream",
            Self::DeadLetters => "dead_letters",
        }
    }
}

/// The name is quoted and escaped, since a client may have chosen it.
impl fmt::Display for QueueName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            QueueKind::Session => "the queue of the session",
            QueueKind::Group => "the backlog of",
            QueueKind::Stream => "the stream",
            QueueKind::DeadLetters => "the list of dead letters of",
        };
        write!(f, "{what} {:?}", self.name)
    }
}
