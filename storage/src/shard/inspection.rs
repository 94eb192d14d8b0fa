//! An operator's questions to a shard. Each does a bounded amount of work, and changes nothing.

use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{Position, QoS, Terms};
use serde::{Deserialize, Serialize};

use super::browse::{Branches, Browse};
use super::listing::{Listing, Stretch};
use super::{BridgeReport, SetAsidePage, Shard};
use crate::ids::SessionId;
use crate::{
    Backlogs, DeadLetter, DelayedId, DelayedReport, Message, Parts, SessionKey, SessionReport,
    StoreError, Timestamp,
};

/// A query reads no further message from disk once it has read this much.
pub(super) const MAX_READ_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Inspection {
    /// With the client id after which the stretch begins.
    List(Listing, Option<Arc<str>>),
    /// Those of the client ids that have a persistent session.
    Sessions(Vec<Arc<str>>),
    Subscriptions(Arc<str>),
    Peek(Peek),
    Retained(Browse),
    Backlogs,
    /// With the name of a group in place of a client id.
    DeadLetters(Peek),
    /// From which on, how many, and how much of each payload.
    Delayed(DelayedId, usize, usize),
    /// With the prefix of their client ids.
    Bridges(String),
    /// A bridge's dead letters.
    SetAside(Peek),
}

/// The answer to the [`Inspection`] of the same name.
#[derive(Debug, Serialize, Deserialize)]
pub enum Finding {
    List(Stretch),
    Sessions(Vec<StoredSession>),
    Subscriptions(Vec<(Box<str>, Terms)>),
    /// With whether there are more.
    Peek(Vec<Queued>, bool),
    Retained(Branches),
    Backlogs(Backlogs),
    DeadLetters(Vec<DeadLetter>, bool),
    /// With the first that is left out.
    Delayed(Vec<DelayedReport>, Option<DelayedId>),
    Bridges(Vec<BridgeReport>),
    SetAside(Option<SetAsidePage>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StoredSession {
    pub client_id: Arc<str>,
    pub key: SessionKey,
    pub report: SessionReport,
    pub queue_end: Position,
    /// `None` while it is connected.
    pub away_for: Option<Duration>,
    /// `None` while it is connected, or if it never expires.
    pub expires_in: Option<Duration>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peek {
    pub client_id: Arc<str>,
    pub from: Position,
    pub limit: usize,
    pub max_payload: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Queued {
    pub position: Position,
    /// That of its delivery.
    pub qos: QoS,
    /// Whether it may have been sent.
    pub is_handed_out: bool,
    pub age: Duration,
    pub excerpt: Excerpt,
}

/// A message whose payload may be cut short.
#[derive(Debug, Serialize, Deserialize)]
pub struct Excerpt {
    pub message: Message,
    pub payload_len: usize,
}

impl Excerpt {
    pub(super) fn of(message: &Message, max_payload: usize) -> Self {
        let parts = message.parts();
        let payload = &parts.payload[..parts.payload.len().min(max_payload)];
        Self { message: Message::new(Parts { payload, ..parts }), payload_len: parts.payload.len() }
    }
}

impl Shard {
    pub(crate) fn inspect(
        &self,
        inspection: Inspection,
        now: Timestamp,
    ) -> Result<Finding, StoreError> {
        Ok(match inspection {
            Inspection::List(listing, from) => Finding::List(self.list(listing, from)?),
            Inspection::Sessions(ids) => {
                let found = ids.into_iter().filter_map(|id| self.describe(id, now).transpose());
                Finding::Sessions(found.collect::<Result<_, _>>()?)
            }
            Inspection::Subscriptions(client_id) => {
                let all = self.find(&client_id).into_iter().flat_map(|(_, it)| &it.subscriptions);
                Finding::Subscriptions(all.map(|it| (it.filter.clone(), it.terms)).collect())
            }
            Inspection::Peek(peek) => {
                let (queued, has_more) =
                    self.peek(self.by_client_id.get(&peek.client_id), &peek, now)?;
                Finding::Peek(queued, has_more)
            }
            Inspection::Retained(browse) => Finding::Retained(self.browse(&browse, now)?),
            Inspection::Backlogs => Finding::Backlogs(self.report_backlogs(now)?),
            Inspection::DeadLetters(peek) => {
                let (letters, has_more) = self.report_dead_letters(&peek, now)?;
                Finding::DeadLetters(letters, has_more)
            }
            Inspection::Delayed(from, limit, max_payload) => {
                let (found, next) = self.report_delayed(from, limit, max_payload)?;
                Finding::Delayed(found, next)
            }
            Inspection::Bridges(prefix) => Finding::Bridges(self.report_bridges(&prefix, now)?),
            Inspection::SetAside(peek) => Finding::SetAside(self.report_set_aside(&peek, now)?),
        })
    }

    fn describe(
        &self,
        client_id: Arc<str>,
        now: Timestamp,
    ) -> Result<Option<StoredSession>, StoreError> {
        let found = self.report(&client_id, now)?.zip(self.find(&client_id));
        Ok(found.map(|(report, (id, session))| StoredSession {
            client_id,
            key: self.key_of(id),
            report,
            queue_end: session.inflight.queue.tail,
            away_for: match session.record.presence {
                super::Presence::Away { since } => Some(now.since(since)),
                super::Presence::Connected { .. } => None,
            },
            expires_in: session.record.expires_at().map(|at| at.since(now)),
        }))
    }

    pub(super) fn peek(
        &self,
        id: Option<&SessionId>,
        peek: &Peek,
        now: Timestamp,
    ) -> Result<(Vec<Queued>, bool), StoreError> {
        let Some(session) = id.and_then(|id| self.sessions.get(id)) else {
            return Ok((Vec::new(), false));
        };
        let (queue, mut entries) = (&session.inflight.queue, Vec::new());
        let (mark, mut len, mut bytes, mut has_more) = (queue.mark, 0, 0, false);
        queue.read(
            (peek.from.max(queue.head), queue.tail),
            &self.tables,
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
                excerpt: Excerpt::of(&entry.peek(&self.tables)?, peek.max_payload),
            })
        });
        Ok((queued.collect::<Result<_, StoreError>>()?, has_more))
    }
}
