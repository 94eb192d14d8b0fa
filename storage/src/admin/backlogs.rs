//! Reports on groups, streams and dead letters.

use std::time::Duration;

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use super::queues::Queued;
use crate::drops::{DropCause, Drops};
use crate::ids::QueueKey;
use crate::policy::{Dispatch, Retention};

/// A report names this many of a backlog's members.
pub(crate) const LISTED_MEMBERS: usize = 100;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct BacklogsReport {
    pub groups: Vec<GroupReport>,
    /// With the name of their group.
    pub dead_letters: Vec<(String, Extent)>,
    pub streams: Vec<StreamReport>,
    pub delayed: u64,
}

/// What a backlog holds, with what is in flight.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extent {
    pub key: QueueKey,
    pub end: Position,
    pub depth: u64,
    pub bytes: u64,
    pub oldest_age: Option<Duration>,
    pub drops: Drops,
}

/// The queue of one `$share/GROUP/FILTER`.
#[derive(Debug, Serialize, Deserialize)]
pub struct GroupReport {
    pub group: String,
    pub pattern: String,
    pub extent: Extent,
    pub dispatch: Dispatch,
    /// If not, its members take turns without a queue.
    pub stores: bool,
    /// Whether some node has a `[[queues]]` section for the group, and one that names this pattern.
    pub is_declared: bool,
    pub is_named: bool,
    pub members: u64,
    pub connected: u64,
    pub listed: Vec<MemberReport>,
    pub inflight: u64,
    /// The jobs that none of the present members can take.
    pub blocked: u64,
    pub redeliveries: u64,
    pub dead_lettered: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StreamReport {
    pub name: String,
    /// `None` if it is no longer configured.
    pub pattern: Option<String>,
    pub extent: Extent,
    pub retention: Retention,
    pub readers: u64,
    pub listed: Vec<MemberReport>,
    pub skipped: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberReport {
    pub client_id: String,
    pub connected: bool,
    pub inflight: u64,
    /// For a reader, how many entries of the stream lie ahead of it.
    pub lag: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DeadLetter {
    pub cause: DropCause,
    pub deliveries: u32,
    pub queued: Queued,
}

impl BacklogsReport {
    /// Adds those of another shard.
    pub fn add(&mut self, mut other: Self) {
        self.groups.append(&mut other.groups);
        self.dead_letters.append(&mut other.dead_letters);
        self.streams.append(&mut other.streams);
        self.delayed += other.delayed;
    }
}
