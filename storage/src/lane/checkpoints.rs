//! Decides when a lane's shards are checkpointed.
//!
//! Most messages are acknowledged well before, and so never get a key of their own.

use std::time::Duration;

use super::context::LaneContext;
use super::replication::Replication;
use crate::ids::{ShardId, ShardSet};
use crate::time::Timestamp;

/// A shard is checkpointed when that takes this many keys, so that it holds up its lane only briefly.
const SHARD_KEYS: usize = 10_000;

/// No change waits much longer than this for its checkpoint.
const INTERVAL: Duration = Duration::from_secs(3);

pub(super) struct CheckpointSchedule {
    /// The lane's share of the memory for changes.
    budget_bytes: usize,
    /// By shard: the weight of its changes.
    weights: [usize; 64],
    total_weight: usize,
    /// The shards that have changed since their last checkpoint.
    changed: ShardSet,
    /// When the first of them changed, and how much the journal had written by then.
    since: Option<(Timestamp, u64)>,
    /// The shards with a checkpoint that has not been released.
    writing: ShardSet,
}

impl CheckpointSchedule {
    pub(super) fn new(lane: &LaneContext) -> Self {
        Self {
            budget_bytes: lane.store.storage().checkpoints.budget_bytes() / lane.store.lanes(),
            weights: [0; 64],
            total_weight: 0,
            changed: ShardSet::default(),
            since: None,
            writing: ShardSet::default(),
        }
    }

    /// Tells the replication of the checkpoints that the disk has now.
    pub(super) fn release(&mut self, replication: &mut impl Replication, lane: &LaneContext) {
        for shard in self.writing.iter() {
            let replica = replication.replica(shard);
            let (index, is_writing) = (replica.release_checkpoints(), replica.is_checkpointing());
            index.into_iter().for_each(|index| replication.on_checkpointed(shard, index, lane));
            if !is_writing {
                self.writing.remove(shard);
            }
        }
    }

    /// Begins the checkpoints that are due, now that the shards in `touched` may have changed.
    pub(super) fn run(
        &mut self,
        touched: ShardSet,
        is_all_due: bool,
        replication: &mut impl Replication,
        lane: &LaneContext,
    ) {
        let (storage, now) = (lane.store.storage(), lane.time.now);
        let mut due = ShardSet::default();
        for shard in touched.iter() {
            let replica = replication.replica(shard);
            let tables = &replica.shard().context.tables;
            self.set_weight(shard, tables.weight);
            if let Some(written_bytes) = replica.changed_since() {
                self.changed.insert(shard);
                self.since.get_or_insert((now, written_bytes));
            }
            if tables.keys >= SHARD_KEYS {
                due.insert(shard);
            }
            // A replica may have begun one by itself.
            if replica.is_checkpointing() {
                self.writing.insert(shard);
            }
        }
        // A cluster may set the clock back. The journal reuses no segment that a shard still needs.
        let is_overdue = |(at, written_bytes): &mut (Timestamp, u64)| {
            is_all_due
                || !(*at..at.after(INTERVAL)).contains(&now)
                || storage.journal.written_bytes() - *written_bytes
                    >= storage.journal.capacity_bytes() / 2
        };
        if self.since.take_if(is_overdue).is_some() {
            due.extend(self.changed);
        }
        due.iter().for_each(|shard| self.set_weight(shard, 0));
        // Down to half, so that each write is large.
        if self.total_weight >= self.budget_bytes.max(1) {
            while self.total_weight > self.budget_bytes / 2
                && let Some(heaviest) = lane.shards.iter().max_by_key(|it| self.weights[it.index()])
            {
                self.set_weight(heaviest, 0);
                due.insert(heaviest);
            }
        }
        for shard in due.iter() {
            self.changed.remove(shard);
            if replication.replica(shard).changed_since().is_some() {
                replication.checkpoint(shard);
                self.writing.insert(shard);
            }
        }
        if !self.writing.is_empty() {
            storage.checkpoints.wake();
        }
    }

    fn set_weight(&mut self, shard: ShardId, weight: usize) {
        self.total_weight += weight;
        self.total_weight -= std::mem::replace(&mut self.weights[shard.index()], weight);
    }
}
