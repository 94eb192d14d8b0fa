//! One message in one queue, and where its body is kept.

use bytes::Bytes;
use foldhash::HashMap;
use keelmq_protocol::{Grant, Position, Stage};
use serde::{Deserialize, Serialize};

use crate::disk::{Family, Write};
use crate::error::StoreError;
use crate::format::{self, encode};
use crate::ids::{QueueId, ShardId};
use crate::log::{Subject, Timer};
use crate::message::Message;
use crate::session::Delivery;
use crate::shard::tables::Tables;
use crate::time::Timestamp;

/// A larger body gets a key of its own, so that dropping its entry does not read it.
const MAX_INLINE_SIZE: u32 = 2048;

/// Follows a body's id in the key of its reference count.
pub(crate) const REFERENCES: &[u8] = &[1];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) position: Position,
    pub(crate) grant: Grant,
    /// The receiver has sent PUBREC.
    pub(crate) released: bool,
    pub(crate) size: u32,
    pub(crate) queued_at: Timestamp,
    pub(crate) expires_at: Option<Timestamp>,
    pub(crate) body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Body {
    Inline(Message),
    Apart { id: u64, shared: bool },
}

impl Entry {
    /// What it takes in memory.
    #[inline]
    pub(super) fn weight(&self) -> usize {
        let Body::Inline(message) = &self.body else { return size_of::<Self>() };
        size_of::<Self>() + message.share_of_memory()
    }

    #[inline]
    pub(crate) fn message(&self, tables: &Tables) -> Result<Message, StoreError> {
        let id = match &self.body {
            Body::Inline(message) => return Ok(message.clone()),
            Body::Apart { id, .. } => *id,
        };
        let stored = tables.get(Family::Messages, &tables.key(&[id], &[]))?;
        stored.and_then(|stored| tables.disk.bodies().decode(&stored)).ok_or_else(|| {
            StoreError::inconsistent(Family::Messages, "a queued message is missing")
        })
    }

    pub(crate) fn delivery(
        self,
        stage: Stage,
        tables: &mut Tables,
    ) -> Result<Delivery, StoreError> {
        let message = match self.body {
            Body::Inline(message) => message,
            Body::Apart { .. } => self.message(tables)?,
        };
        Ok(Delivery { position: self.position, stage, grant: self.grant, message })
    }

    /// Gives up this entry's reference to its body, and deletes the body with the last one.
    pub(super) fn release_body(&self, tables: &mut Tables) -> Result<(), StoreError> {
        let Body::Apart { id, shared } = self.body else { return Ok(()) };
        if shared {
            let key = tables.key(&[id], REFERENCES);
            if let Some(references @ 2..) = tables.load::<u64>(Family::Messages, &key)? {
                tables.put(Family::Messages, key, encode(&(references - 1)));
                return Ok(());
            }
            tables.delete(Family::Messages, key);
        }
        tables.delete(Family::Messages, tables.key(&[id], &[]));
        Ok(())
    }

    /// The timer that expires this entry of the queue `owner`, if it ever expires.
    pub(crate) fn timer(&self, owner: QueueId) -> Option<Timer> {
        self.expires_at.map(|at| Timer { at, subject: Subject::Entry(owner, self.position) })
    }
}

/// Writes each body once during a checkpoint, however many queues hold it.
pub(crate) struct Bodies<'a> {
    shard: ShardId,
    next_id: &'a mut u64,
    /// By the address of the message: how many entries hold it, and its id once it is written.
    seen: HashMap<usize, (u64, Option<u64>)>,
}

impl<'a> Bodies<'a> {
    /// `entries` are all those that will be passed to [`Self::place`].
    pub(crate) fn count<'e>(
        shard: ShardId,
        next_id: &'a mut u64,
        entries: impl Iterator<Item = &'e Entry>,
    ) -> Self {
        let mut seen: HashMap<usize, (u64, Option<u64>)> = HashMap::default();
        for entry in entries {
            if let Body::Inline(message) = &entry.body {
                seen.entry(message.address()).or_default().0 += 1;
            }
        }
        Self { shard, next_id, seen }
    }

    /// Moves the body out of `entry` and into `batch` if it is large or shared.
    pub(crate) fn place(&mut self, entry: &mut Entry, batch: &mut Vec<Write>) {
        let Body::Inline(message) = &entry.body else { return };
        let Some((references, id)) = self.seen.get_mut(&message.address()) else { return };
        let shared = *references > 1;
        // A message with an id may be in other shards too, and the disk then keeps it once.
        if !shared && entry.size <= MAX_INLINE_SIZE && message.holders() == 1 {
            return;
        }
        let id = *id.get_or_insert_with(|| {
            *self.next_id += 1;
            let mut put = |rest: &[u8], value: Bytes| {
                let key = format::key(self.shard, &[*self.next_id], rest);
                batch.push(Write::Put { family: Family::Messages, key, value });
            };
            put(&[], message.to_bytes());
            if shared {
                put(REFERENCES, encode(references).into());
            }
            *self.next_id
        });
        entry.body = Body::Apart { id, shared };
    }
}
