//! How much room there is for a shard: on this node's volume, and on those of its other replicas.

use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::disk::Disk;
use crate::ids::{AtomicShardSet, ShardId, ShardSet};

/// How full a volume is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    pub level: SpaceLevel,
    /// What can be written before space is low.
    pub room_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SpaceLevel {
    Ample,
    /// New messages are refused, and what is left is for consumers to drain.
    Low,
    /// A large write may fail.
    Critical,
}

/// For each shard, the worst that a node with a replica has reported. A lone node reports nothing.
pub struct ReplicaSpace {
    low: AtomicShardSet,
    critical: AtomicShardSet,
    room_bytes: [AtomicU64; 64],
}

impl Space {
    pub(super) fn of(disk: &dyn Disk) -> Self {
        let (is_low, usage) = (disk.is_low_on_space(), disk.usage());
        let level = match (is_low, usage.is_critical) {
            (false, _) => SpaceLevel::Ample,
            (true, false) => SpaceLevel::Low,
            (true, true) => SpaceLevel::Critical,
        };
        Self { level, room_bytes: usage.room_bytes }
    }
}

impl Default for Space {
    fn default() -> Self {
        Self { level: SpaceLevel::Ample, room_bytes: u64::MAX }
    }
}

impl ReplicaSpace {
    /// Takes each node's space, with the shards that it has replicas of.
    pub fn set(&self, nodes: impl Iterator<Item = (Space, ShardSet)>) {
        let (mut low, mut critical) = (ShardSet::default(), ShardSet::default());
        let mut rooms = [u64::MAX; 64];
        for (Space { level, room_bytes }, shards) in nodes {
            for shard in shards.iter() {
                low.set(shard, low.contains(shard) || level >= SpaceLevel::Low);
                critical.set(shard, critical.contains(shard) || level == SpaceLevel::Critical);
                rooms[shard.index()] = room_bytes.min(rooms[shard.index()]);
            }
        }
        self.low.set(low);
        self.critical.set(critical);
        self.room_bytes.iter().zip(rooms).for_each(|(it, room)| it.store(room, Ordering::Relaxed));
    }

    #[inline]
    pub fn low(&self) -> ShardSet {
        self.low.get()
    }

    pub fn critical(&self) -> ShardSet {
        self.critical.get()
    }

    pub fn room_bytes(&self, shard: ShardId) -> u64 {
        self.room_bytes[shard.index()].load(Ordering::Relaxed)
    }
}

impl Default for ReplicaSpace {
    fn default() -> Self {
        let (low, critical) = Default::default();
        Self { low, critical, room_bytes: [const { AtomicU64::new(u64::MAX) }; 64] }
    }
}
