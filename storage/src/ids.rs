//! The ids of shards, queues, connections and nodes.

use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::time::Timestamp;

/// One of the fixed number of state machines that the stored state is split into.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct ShardId(pub u8);

impl ShardId {
    /// The shard of a client id, a retained topic, a group or a stream.
    pub fn of(name: &[u8], shards: usize) -> Self {
        ShardHash::of(name).shard(shards)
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

/// A set of shards that any thread may read or replace.
#[derive(Default)]
pub(crate) struct AtomicShardSet(AtomicU64);

impl AtomicShardSet {
    #[inline]
    pub(crate) fn get(&self) -> ShardSet {
        ShardSet(self.0.load(Ordering::Relaxed))
    }

    pub(crate) fn set(&self, shards: ShardSet) {
        self.0.store(shards.0, Ordering::Relaxed);
    }
}

impl ShardSet {
    pub const ALL: Self = Self(u64::MAX);

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
    pub fn insert(&mut self, shard: ShardId) {
        self.0 |= 1 << shard.0;
    }

    pub fn remove(&mut self, shard: ShardId) {
        self.0 &= !(1 << shard.0);
    }

    pub fn set(&mut self, shard: ShardId, is_member: bool) {
        if is_member { self.insert(shard) } else { self.remove(shard) }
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

    pub fn len(self) -> u8 {
        self.0.count_ones() as u8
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

/// A session or a backlog within its shard. No id is reused: a clean start makes a new one.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct QueueId(pub(crate) u64);

/// A session or a backlog, anywhere in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueKey {
    pub(crate) shard: ShardId,
    pub(crate) id: QueueId,
}

/// Counts the connections that a session has had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Epoch(pub(crate) u64);

/// Names a session and the connection that holds it. Once another connection has the session,
/// commands with this handle change nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionHandle {
    pub session: QueueKey,
    pub(crate) epoch: Epoch,
    pub connection: ConnectionId,
}

impl SessionHandle {
    pub fn shard(self) -> ShardId {
        self.session.shard
    }
}

/// Where the events of a connection go. Its first byte is its worker, and the store looks at no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConnectionId(pub u64);

impl ConnectionId {
    #[inline]
    pub fn worker(self) -> usize {
        (self.0 >> 56) as usize
    }
}

/// A node, for as long as it holds one lease. Its connections and its batches end with it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Incarnation(pub u64);

impl Incarnation {
    /// A node that is in no cluster.
    pub const ALONE: Self = Self(0);
}

/// One of an incarnation's proposers: those of its workers come first, and then those of its lanes.
///
/// The index is in the top 16 bits, so the bare incarnation that format 1 has in its place reads as
/// the first proposer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProposerId(u64);

impl ProposerId {
    const INDEX_SHIFT: u32 = 48;

    #[inline]
    pub fn new(incarnation: Incarnation, index: usize) -> Self {
        Self(incarnation.0 | (index as u64) << Self::INDEX_SHIFT)
    }

    #[inline]
    pub fn incarnation(self) -> Incarnation {
        Incarnation(self.0 & ((1 << Self::INDEX_SHIFT) - 1))
    }

    #[inline]
    pub fn index(self) -> usize {
        (self.0 >> Self::INDEX_SHIFT) as usize
    }
}

/// The incarnations that hold a lease. Each is numbered with the version that first listed it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LiveIncarnations {
    pub version: u64,
    pub live: Vec<Incarnation>,
}

impl LiveIncarnations {
    /// An incarnation that is newer than this list has not ended.
    pub fn has_ended(&self, incarnation: Incarnation) -> bool {
        incarnation.0 <= self.version && !self.live.contains(&incarnation)
    }
}

/// A connection, anywhere in a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ConnectionKey {
    pub(crate) incarnation: Incarnation,
    pub(crate) connection: ConnectionId,
}

impl ConnectionKey {
    /// The proposer of the connection's worker.
    #[inline]
    pub(crate) fn proposer(self) -> ProposerId {
        ProposerId::new(self.incarnation, self.connection.worker())
    }
}

/// Selects a shard, modulo their number. A shard uses this because it does not know that number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ShardHash(u64);

impl ShardHash {
    /// The hash is part of the stored format.
    pub(crate) fn of(name: &[u8]) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(name))
    }

    pub(crate) fn shard(self, shards: usize) -> ShardId {
        ShardId((self.0 % shards as u64) as u8)
    }
}

impl From<ShardId> for ShardHash {
    fn from(shard: ShardId) -> Self {
        Self(shard.0.into())
    }
}

/// A delayed message. These ids sort in the order in which the messages are published.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DelayedId {
    pub due: Timestamp,
    pub shard: ShardId,
    pub number: u64,
}

/// One moment in the logs of all shards, at which a backup is taken. Shards and proposers accept
/// only a cut that is later than the last one that they know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cut {
    pub(crate) at: Timestamp,
    pub(crate) by: ProposerId,
}

/// How many shards a new store gets, which is also the most. Where this number is asked for, a store,
/// a backup or a cluster that has fewer keeps its own.
pub const DEFAULT_SHARDS: u8 = 64;
