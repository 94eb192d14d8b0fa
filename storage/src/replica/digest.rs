//! Sums up what a shard holds, so that its replicas can be compared.
//!
//! Replicas checkpoint at different times, so their stored bytes differ: a message lies in its
//! queue entry on one, and under a key of its own on another. The digest covers what is the same
//! on all of them: sessions, subscriptions, the bounds and entries of queues, retained and delayed
//! messages, and the outbox.

use std::collections::BTreeSet;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::disk::{DiskError, Family, Scan, Snapshot, key_after};
use crate::error::StoreError;
use crate::format::{self, decode, encode, with_added_fields};
use crate::ids::{QueueId, ShardId};
use crate::shard::{Body, Entry, Layers, Shard, StoredInflight};

const FAMILIES: [Family; 6] = [
    Family::Sessions,
    Family::Inflight,
    Family::Queues,
    Family::Retained,
    Family::Delayed,
    Family::Outbox,
];

/// What reading a key costs beyond its bytes.
const KEY_COST_BYTES: usize = 64;

/// Reads a snapshot of a shard, a little at a time.
pub struct DigestReader {
    shard: ShardId,
    keys: Box<dyn Snapshot>,
    /// The checkpoints that the disk may not have had yet.
    layers: Layers,
    /// Each replica deletes the entries of ended sessions in its own time.
    abandoned: BTreeSet<QueueId>,
    /// The first key that has not been read: an index into [`FAMILIES`], and the key there.
    next: (usize, Vec<u8>),
    digest: u64,
}

impl DigestReader {
    /// All of the shard's changes must be in a checkpoint.
    pub(super) fn new(shard: &Shard) -> Result<Self, StoreError> {
        let tables = &shard.context.tables;
        Ok(Self {
            shard: shard.id(),
            keys: tables.disk.snapshot()?,
            layers: tables.layers.clone(),
            abandoned: shard.context.queues.abandoned.iter().map(|it| it.owner).collect(),
            next: (0, tables.key(&[], &[])),
            digest: 0,
        })
    }

    /// Reads about `budget_bytes`, and lowers that. Returns the digest once all has been read.
    pub fn read(&mut self, budget_bytes: &mut usize) -> Result<Option<u64>, StoreError> {
        while let Some(&family) = FAMILIES.get(self.next.0) {
            if *budget_bytes == 0 {
                return Ok(None);
            }
            let (mut digest, mut failure) = (self.digest, None);
            let mut next = (self.next.0 + 1, format::key(self.shard, &[], &[]));
            self.scan(family, (&self.next.1, &format::end_of(self.shard)), &mut |key, value| {
                if *budget_bytes == 0 {
                    next = (self.next.0, key.to_vec());
                    return Scan::Stop;
                }
                let mut bytes = KEY_COST_BYTES;
                let mut add = |part: &[u8]| {
                    (digest, bytes) = (xxh3_64_with_seed(part, digest), bytes + part.len());
                };
                failure = self.show(family, key, value, &mut add).err();
                *budget_bytes = budget_bytes.saturating_sub(bytes);
                if failure.is_some() { Scan::Stop } else { Scan::Next }
            })?;
            failure.map_or(Ok(()), Err)?;
            (self.next, self.digest) = (next, digest);
        }
        Ok(Some(self.digest))
    }

    /// Shows `add` the parts of a key and its value that all replicas share.
    fn show(
        &self,
        family: Family,
        key: &[u8],
        value: &[u8],
        add: &mut impl FnMut(&[u8]),
    ) -> Result<(), StoreError> {
        match family {
            Family::Inflight => {
                let StoredInflight { queue, received, .. } =
                    decode(family, &with_added_fields(value))?;
                add(&encode(&(queue.mark, queue.tail, queue.all, received)));
            }
            Family::Queues => {
                if self.abandoned.contains(&QueueId(format::split_key(family, key)?.0)) {
                    return Ok(());
                }
                let Entry { grant, released, queued_at, body, .. } = decode(family, value)?;
                add(&encode(&(grant, released, queued_at)));
                match body {
                    Body::Inline(message) => add(message.as_stored()),
                    Body::Apart { id, .. } => self.show_body(id, add)?,
                }
            }
            _ => add(value),
        }
        add(key);
        Ok(())
    }

    fn show_body(&self, id: u64, add: &mut impl FnMut(&[u8])) -> Result<(), DiskError> {
        let key = format::key(self.shard, &[id], &[]);
        self.scan(Family::Messages, (&key, &key_after(&key)), &mut |_, message| {
            add(message);
            Scan::Stop
        })
    }

    fn scan(
        &self,
        family: Family,
        (from, until): (&[u8], &[u8]),
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        self.layers.scan(
            family,
            (from, until),
            &|it| self.keys.scan(family, from, until, it),
            visit,
        )
    }
}
