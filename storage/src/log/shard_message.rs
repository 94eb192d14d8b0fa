//! What backlogs and their members tell each other. A shard message arrives once, and after those
//! that earlier log entries sent the same way. The order of fields and variants is part of the
//! format.

use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{Grant, Position, Terms};
use serde::{Deserialize, Serialize};

use super::backlog_name::BacklogName;
use crate::admin::MemberReport;
use crate::drops::DropCause;
use crate::identity::{Identity, Principal};
use crate::ids::{Epoch, QueueId, QueueKey, ShardSet};
use crate::message::Message;
use crate::time::Timestamp;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ShardMessage {
    /// Adds a member, or updates what the backlog knows of it.
    Join(BacklogName, MemberId, Member),
    Leave(BacklogName, MemberId),
    Assign(AssignmentBatch),
    /// A member reports on assignments that have ended. A group needs the outcome of each, and a
    /// stream only the amount that is freed.
    Outcomes {
        backlog: QueueId,
        member_id: MemberId,
        freed: Amount,
        outcomes: Vec<(Position, Outcome)>,
    },
    /// A backlog sends this to itself, to take another step in a later log entry.
    Resume(QueueId),
}

/// One subscription of one session. Subscribing again after an UNSUBSCRIBE gives a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct MemberId {
    pub(crate) session: QueueKey,
    pub(crate) number: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) client_id: Arc<str>,
    pub(crate) identity: Identity,
    pub(crate) is_persistent: bool,
    pub(crate) terms: Terms,
    /// `None` while it is away.
    pub(crate) connection: Option<MemberConnection>,
    /// The pattern and the starting time of a reader of a stream.
    pub(crate) replay: Option<(Box<str>, Timestamp)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MemberConnection {
    pub(crate) epoch: Epoch,
    pub(crate) window: u16,
}

/// Entries on their way to a member's queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct AssignmentBatch {
    pub(crate) backlog: QueueKey,
    pub(crate) member_id: MemberId,
    pub(crate) assigner: Assigner,
    pub(crate) entries: Vec<(Position, Grant, Message)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Assigner {
    /// A group assigns to one connection, and takes back what that leaves unacknowledged.
    Group { epoch: Epoch, ack_timeout: Option<Duration> },
    /// A stream assigns to the session, whichever connection holds it. Retention has taken
    /// `skipped` messages ahead of the reader.
    Stream { skipped: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Delivered,
    /// It was never sent.
    Unsent,
    /// It may have been sent, and its connection has ended.
    Unacknowledged,
    /// The same at QoS 2, where it stays with its member (MQTT-4.8.2-4). Another outcome follows.
    Kept,
    Dropped(DropCause),
}

impl ShardMessage {
    /// Roughly its encoded length.
    pub(crate) fn weight(&self) -> usize {
        let content = match self {
            Self::Join(name, _, member) => {
                let pattern = member.replay.as_ref().map_or(0, |(pattern, _)| pattern.len());
                name.as_bytes().len() + member.client_id.len() + pattern
            }
            Self::Leave(name, _) => name.as_bytes().len(),
            Self::Assign(batch) => {
                batch.entries.iter().map(|(.., it)| it.as_stored().len() + 8).sum()
            }
            Self::Outcomes { outcomes, .. } => 4 * outcomes.len(),
            Self::Resume(_) => 0,
        };
        content + 24
    }
}

impl Outcome {
    /// Why the message is lost, if no group is left to take it back.
    pub(crate) fn loss(self) -> Option<DropCause> {
        match self {
            Self::Delivered | Self::Kept => None,
            Self::Unsent | Self::Unacknowledged => Some(DropCause::SessionEnded),
            Self::Dropped(cause) => Some(cause),
        }
    }
}

impl Member {
    pub(crate) fn principal(&self) -> Principal {
        Principal { client_id: self.client_id.clone(), identity: self.identity.clone() }
    }

    pub(crate) fn describe(&self, inflight: u64, lag: u64) -> MemberReport {
        let (client_id, connected) = (self.client_id.to_string(), self.connection.is_some());
        MemberReport { client_id, connected, inflight, lag }
    }
}

/// A number of messages, and their size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Amount {
    pub(crate) len: u64,
    pub(crate) bytes: u64,
}

impl Amount {
    pub(crate) fn add(&mut self, size: u32) {
        self.len += 1;
        self.bytes += u64::from(size);
    }

    pub(crate) fn subtract(&mut self, size: u32) {
        self.len = self.len.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(size.into());
    }

    pub(crate) fn subtract_all(&mut self, other: Self) {
        self.len = self.len.saturating_sub(other.len);
        self.bytes = self.bytes.saturating_sub(other.bytes);
    }

    /// Whether this is less than `limit` in both respects.
    pub(crate) fn is_under(self, limit: Self) -> bool {
        self.len < limit.len && self.bytes < limit.bytes
    }
}

/// The shards that cannot take their shard messages for now. Those then hold up no assignment to
/// another shard. They stay bounded, because a member gets no more than its window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DownShards {
    pub(crate) shards: ShardSet,
    /// How many shards the store has.
    pub(crate) of: u8,
}
