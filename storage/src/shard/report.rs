//! What a shard tells an operator.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Shard;
use super::queue::Amount;
use super::session::{Presence, Record};
use crate::{Drops, LargeQueue, StoreError, Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionReport {
    pub user: Option<String>,
    pub connected: bool,
    pub subscriptions: usize,
    /// The messages that the session is owed, those in flight included.
    pub queued: u64,
    pub queued_bytes: u64,
    /// Those of them that may have been sent.
    pub inflight: u64,
    pub drops: Drops,
    pub oldest_age: Option<Duration>,
}

/// Sums over persistent sessions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub sessions: u64,
    pub sessions_away: u64,
    /// Sessions that have expired since the broker started.
    pub expired: u64,
    pub subscriptions: u64,
    pub queued: u64,
    pub queued_bytes: u64,
    pub retained: u64,
    pub drops: Drops,
    /// Groups and streams are among these too.
    pub large_queues: Vec<LargeQueue>,
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.sessions += other.sessions;
        self.sessions_away += other.sessions_away;
        self.expired += other.expired;
        self.subscriptions += other.subscriptions;
        self.queued += other.queued;
        self.queued_bytes += other.queued_bytes;
        self.retained += other.retained;
        self.drops.add_all(&other.drops);
        self.large_queues.extend_from_slice(&other.large_queues);
    }

    /// Adds a record to the sums if `sign` is 1, and takes it out if `sign` is -1.
    pub(super) fn count_record(&mut self, record: &Record, sign: i64) {
        if record.persistent {
            self.sessions = self.sessions.wrapping_add_signed(sign);
            if let Presence::Away { .. } = record.presence {
                self.sessions_away = self.sessions_away.wrapping_add_signed(sign);
            }
        }
    }

    pub(super) fn count_queue(&mut self, queue: Amount, sign: i64) {
        self.queued = self.queued.wrapping_add_signed(sign * queue.len as i64);
        self.queued_bytes = self.queued_bytes.wrapping_add_signed(sign * queue.bytes as i64);
    }
}

impl Shard {
    /// Forgets what a replay has counted, which happened before this start.
    pub(crate) fn reset_statistics(&mut self) {
        self.totals.expired = 0;
    }

    pub(crate) fn totals(&self) -> Totals {
        let (retained, drops) = (self.header.retained, self.header.drops.clone());
        Totals { retained, drops, ..self.totals.clone() }
    }

    /// `None` unless `client_id` has a persistent session.
    pub(crate) fn report(
        &self,
        client_id: &str,
        now: Timestamp,
    ) -> Result<Option<SessionReport>, StoreError> {
        let found = self.find(client_id).filter(|(_, session)| session.record.persistent);
        let Some((_, session)) = found else { return Ok(None) };
        let queue = &session.inflight.queue;
        let oldest = queue.first(queue.head, &self.tables)?;
        Ok(Some(SessionReport {
            user: session.record.identity.user.as_deref().map(String::from),
            connected: matches!(session.record.presence, Presence::Connected { .. }),
            subscriptions: session.subscriptions.len(),
            queued: queue.all.len,
            queued_bytes: queue.all.bytes,
            inflight: queue.handed_out.len,
            drops: session.inflight.drops.clone(),
            oldest_age: oldest.map(|entry| now.since(entry.queued_at)),
        }))
    }
}
