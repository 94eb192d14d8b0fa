//! Writes commits, and decides when shards are checkpointed and when the disk is tidied.

use std::sync::Arc;
use std::time::Duration;

use crate::disk::{Disk, Durability, Family, Write};
use crate::error::StoreError;
use crate::format::{CLOCK_KEY, decode, encode};
use crate::ids::ShardSet;
use crate::replica::Replica;
use crate::time::{ClockReading, Timestamp};

/// A shard is checkpointed when that takes this many keys, so that it delays a commit only briefly.
const SHARD_CHECKPOINT_KEYS: usize = 10_000;

/// Past this sum over all shards, the heaviest are checkpointed. Most messages are acknowledged
/// well before, and so never get a key of their own.
const TOTAL_CHECKPOINT_WEIGHT: u64 = 12 << 20;

/// On a small volume they are checkpointed sooner. If that fills up, the reserve has to hold a
/// checkpoint twice, in RocksDB's log and in its tables, and leave room for consumers to drain.
const CHECKPOINTS_IN_RESERVE: u64 = 4;

/// No change waits longer than this for its checkpoint.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(3);

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);

pub struct Committer {
    disk: Arc<dyn Disk>,
    durability: Durability,
    max_weight: usize,
    /// The time of the last commit, or of the start.
    last_commit: ClockReading,
    next_housekeeping: Timestamp,
    /// When all shards are checkpointed, however little has changed.
    next_checkpoint: Option<Timestamp>,
    is_due: bool,
}

impl Committer {
    /// `wall` is the date in milliseconds. The returned reading is where the broker's clock
    /// resumes.
    pub fn open(
        disk: Arc<dyn Disk>,
        durability: Durability,
        wall: Timestamp,
    ) -> Result<(Self, ClockReading), StoreError> {
        let stored = disk.get(Family::Meta, CLOCK_KEY)?;
        let stored =
            stored.map(|value| decode::<ClockReading>(Family::Meta, &value)).transpose()?;
        let time = stored.unwrap_or_default().resume(wall);
        let (last_commit, next_housekeeping) = (time, time.now);
        let affordable = disk.usage().reserve_bytes / CHECKPOINTS_IN_RESERVE;
        Ok((
            Self {
                disk,
                durability,
                max_weight: affordable.clamp(1, TOTAL_CHECKPOINT_WEIGHT) as usize,
                last_commit,
                next_housekeeping,
                next_checkpoint: None,
                is_due: false,
            },
            time,
        ))
    }

    /// Does the work that no request asks for, about once a second. Returns whether it did.
    pub fn run_housekeeping<'a>(
        &mut self,
        time: ClockReading,
        replicas: impl Iterator<Item = &'a mut Replica>,
    ) -> Result<bool, StoreError> {
        let now = time.now;
        // A cluster may set the clock back.
        if now < self.next_housekeeping
            && self.next_housekeeping <= now.after(HOUSEKEEPING_INTERVAL)
        {
            return Ok(false);
        }
        // Each run sweeps a bounded amount, and the next follows at once while there is more.
        let (mut more, mut changed) = (false, false);
        for replica in replicas {
            more |= replica.sweep()?;
            changed |= replica.shard().context.tables.weight > 0;
        }
        self.next_housekeeping = if more { now } else { now.after(HOUSEKEEPING_INTERVAL) };
        let is_low = self.disk.is_low_on_space();
        let is_waiting = |at| now < at && at <= now.after(CHECKPOINT_INTERVAL);
        if changed && (is_low || !self.next_checkpoint.is_some_and(is_waiting)) {
            self.checkpoint_all();
        }
        // Unless a step of the wall clock is stored, the next start takes it for downtime.
        self.is_due |= more || time.has_stepped_since(self.last_commit);
        if !more && (is_low || now.since(self.last_commit.now) >= HOUSEKEEPING_INTERVAL / 2) {
            self.disk.reclaim();
        }
        Ok(true)
    }

    pub fn next_housekeeping(&self) -> Timestamp {
        self.next_housekeeping
    }

    /// Whether there has to be a commit even if no log has a new entry.
    pub fn is_due(&self) -> bool {
        self.is_due
    }

    /// Makes the next commit checkpoint every shard that has changed.
    pub fn checkpoint_all(&mut self) {
        (self.next_checkpoint, self.is_due) = (Some(Timestamp::default()), true);
    }

    /// The shards whose checkpoints are to share the next commit's sync.
    pub fn due_checkpoints<'a>(
        &mut self,
        now: Timestamp,
        replicas: impl Iterator<Item = &'a Replica> + Clone,
    ) -> ShardSet {
        let all = self.next_checkpoint.take_if(|at| *at <= now).is_some();
        let is_large = |it: &&Replica| it.shard().context.tables.keys >= SHARD_CHECKPOINT_KEYS;
        let mut due: ShardSet = replicas.clone().filter(is_large).map(Replica::id).collect();
        loop {
            let left = replicas.clone().filter(|replica| !due.contains(replica.id()));
            let weights = left.map(|replica| (replica.shard().context.tables.weight, replica.id()));
            let total: usize = weights.clone().map(|(weight, _)| weight).sum();
            let is_over = total >= self.max_weight || (all && total > 0);
            let Some((_, heaviest)) = weights.max().filter(|_| is_over) else { return due };
            due.insert(heaviest);
        }
    }

    /// Writes one synced batch, with the time.
    pub fn commit(&mut self, mut writes: Vec<Write>, time: ClockReading) -> Result<(), StoreError> {
        if writes.iter().any(|it| matches!(it, Write::Put { family: Family::Log, .. })) {
            self.next_checkpoint.get_or_insert(time.now.after(CHECKPOINT_INTERVAL));
        }
        writes.push(Write::Put {
            family: Family::Meta,
            key: CLOCK_KEY.into(),
            value: encode(&time).into(),
        });
        self.disk.write(&writes, self.durability)?;
        (self.last_commit, self.is_due) = (time, false);
        Ok(())
    }
}
