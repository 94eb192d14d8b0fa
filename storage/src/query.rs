//! Questions to a shard's leader, and its answers. Neither enters the log.
//!
//! Nodes exchange these. Variants and fields are encoded by position, so a change needs a new version
//! of the cluster's protocol.

use keelmq_protocol::{PacketId, Position};
use serde::{Deserialize, Serialize};

use crate::admin::{Finding, Inspection, SessionReport, Totals};
use crate::ids::{Cut, QueueId, SessionHandle, ShardSet};
use crate::message::Message;
use crate::route::ShardPublish;
use crate::snapshot::{SnapshotCursor, SnapshotPage};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Query {
    Session(String),
    Totals,
    Inspect(Box<Inspection>),
    /// A pattern, the key to start at, and how much of the page is used up.
    Retained(Box<str>, Box<[u8]>, PageUsage),
    QueueEnd(SessionHandle),
    /// Which queues would get this publish, and have no room for it.
    Full(Box<ShardPublish>),
    /// Whether a QoS 2 publish with this packet id awaits its PUBREL.
    Received(SessionHandle, PacketId),
    Snapshot(Cut, SnapshotCursor),
    /// Asks nothing. The answer arrives after all the routes that the shard has announced so far.
    Echo,
    /// The targets of this client's wills and messages that are still in the outbox. `shards` is
    /// the number of shards in the store.
    OutboxTargets {
        client_id: String,
        shards: usize,
    },
}

impl Query {
    pub(crate) fn full(publish: ShardPublish) -> Self {
        Self::Full(Box::new(publish))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Session(Option<SessionReport>),
    Totals(Totals),
    Inspect(Finding),
    /// With the key to go on from, if the page has filled up.
    Retained(RetainedMatches, Option<Box<[u8]>>),
    QueueEnd(Position),
    Full(Vec<QueueId>),
    Received(bool),
    Snapshot(Result<SnapshotPage, String>),
    Echo,
    OutboxTargets(ShardSet),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueryId(pub(crate) u64);

/// Retained messages being collected for one subscriber, within bounds on memory and time.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RetainedMatches {
    pub messages: Vec<Message>,
    pub(crate) spent: PageUsage,
}

/// How much of a page is used up, by all shards.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PageUsage {
    pub(crate) messages: usize,
    pub(crate) bytes: usize,
    pub(crate) keys_seen: usize,
}

impl PageUsage {
    pub(crate) const FULL: Self = Self { messages: 256, bytes: 256 << 10, keys_seen: 2048 };

    /// What a shard starts from when it is asked ahead of its turn. It leaves a 16th of a page.
    pub(crate) const AHEAD: Self = Self { messages: 240, bytes: 240 << 10, keys_seen: 1920 };

    pub(crate) fn is_full(self) -> bool {
        self.messages >= Self::FULL.messages
            || self.bytes >= Self::FULL.bytes
            || self.keys_seen >= Self::FULL.keys_seen
    }

    /// Whether it is no more than a shard may use ahead of its turn.
    pub(crate) fn is_slight(self) -> bool {
        self.messages <= Self::FULL.messages - Self::AHEAD.messages
            && self.bytes <= Self::FULL.bytes - Self::AHEAD.bytes
            && self.keys_seen <= Self::FULL.keys_seen - Self::AHEAD.keys_seen
    }

    /// The first message of a page may have any size.
    pub(crate) fn has_room_for(self, bytes: usize) -> bool {
        self.messages == 0 || self.bytes + bytes <= Self::FULL.bytes
    }

    /// Adds what a shard has used that began at [`Self::AHEAD`] and ended at `end`.
    pub(crate) fn add_ahead(&mut self, end: Self) {
        self.messages += end.messages - Self::AHEAD.messages;
        self.bytes += end.bytes - Self::AHEAD.bytes;
        self.keys_seen += end.keys_seen - Self::AHEAD.keys_seen;
    }
}
