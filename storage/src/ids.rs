//! The names of shards, sessions and connections.

use serde::{Deserialize, Serialize};

use crate::shard::Address;

/// One of the fixed number of state machines that the stored state is split into.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct ShardId(pub u8);

impl ShardId {
    /// The shard of a client id, a retained topic, a group or a stream.
    pub fn of(name: &[u8], shards: usize) -> Self {
        Address::of(name).shard(shards)
    }

    pub fn all(count: u8) -> impl Iterator<Item = Self> + Clone {
        (0..count).map(Self)
    }

    pub fn index(self) -> usize {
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

    pub fn iter(mut self) -> impl Iterator<Item = ShardId> {
        std::iter::from_fn(move || {
            let first = (!self.is_empty()).then(|| ShardId(self.0.trailing_zeros() as u8))?;
            self.remove(first);
            Some(first)
        })
    }
}

impl FromIterator<ShardId> for ShardSet {
    fn from_iter<I: IntoIterator<Item = ShardId>>(shards: I) -> Self {
        Self(shards.into_iter().fold(0, |bits, shard| bits | 1 << shard.0))
    }
}

/// A session within its shard. Never reused: a clean start makes a new one.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct SessionId(pub(crate) u64);

/// A stored session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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
    pub connection: ConnectionId,
}

/// Where the events of a connection go. The store does not look inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConnectionId(pub u64);

/// A node, for as long as it holds one lease. Its connections and its batches end with it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Origin(pub u64);

impl Origin {
    /// A node that is in no cluster.
    pub const ALONE: Self = Self(0);
}

/// The origins that hold a lease. Each is numbered with the version that first listed it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    pub version: u64,
    pub live: Vec<Origin>,
}

impl Members {
    /// An origin that is newer than this list has not ended.
    pub fn has_ended(&self, origin: Origin) -> bool {
        origin.0 <= self.version && !self.live.contains(&origin)
    }
}

/// A connection, anywhere in a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Holder {
    pub(crate) origin: Origin,
    pub(crate) connection: ConnectionId,
}
