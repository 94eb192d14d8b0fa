//! The names of shards, sessions and connections.

use serde::{Deserialize, Serialize};

/// One of the fixed number of state machines that the stored state is split into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShardId(pub(crate) u8);

impl ShardId {
    /// The shard of a client id or a retained topic. The hash is part of the stored format.
    pub(crate) fn of(name: &[u8], shards: usize) -> Self {
        Self((xxhash_rust::xxh3::xxh3_64(name) % shards as u64) as u8)
    }

    pub(crate) fn index(self) -> usize {
        usize::from(self.0)
    }
}

/// A set of up to 64 shards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardSet(u64);

impl ShardSet {
    pub fn insert(&mut self, shard: ShardId) {
        self.0 |= 1 << shard.0;
    }

    pub fn remove(&mut self, shard: ShardId) {
        self.0 &= !(1 << shard.0);
    }

    pub fn extend(&mut self, other: Self) {
        self.0 |= other.0;
    }

    pub fn contains(self, shard: ShardId) -> bool {
        self.0 & (1 << shard.0) != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn iter(mut self) -> impl Iterator<Item = ShardId> {
        std::iter::from_fn(move || {
            let first = (!self.is_empty()).then(|| ShardId(self.0.trailing_zeros() as u8))?;
            self.remove(first);
            Some(first)
        })
    }
}

/// A session within its shard. Never reused: a clean start makes a new one.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(crate) struct SessionId(pub(crate) u64);

/// A stored session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SessionKey {
    pub(crate) shard: ShardId,
    pub(crate) id: SessionId,
}

/// Counts the connections that a session has had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Epoch(pub(crate) u64);

/// One connection's hold on a session. Commands from an earlier tenure change nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenure {
    pub session: SessionKey,
    pub(crate) epoch: Epoch,
}

/// Where the events of a connection go. The store does not look inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConnectionId(pub u64);
