//! What backlogs and their members tell each other. A note arrives once, and after those that
//! earlier log entries sent the same way. The order of fields and variants is part of the format.

use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{Grant, Position, Terms};
use serde::{Deserialize, Serialize};

use super::Name;
use crate::ids::{Epoch, SessionId};
use crate::shard::queue::Amount;
use crate::{DropCause, Identity, Message, SessionKey, ShardId, Timestamp};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// Takes a seat, or says what has changed about it.
    Join(Name, Seat, Member),
    Leave(Name, Seat),
    Lend(Lot),
    /// A group hears of each loan. A stream needs only to know how much room there is again.
    Settle {
        backlog: SessionId,
        seat: Seat,
        freed: Amount,
        outcomes: Vec<(Position, Outcome)>,
    },
    /// From a backlog to itself.
    Resume(SessionId),
}

/// Names a shard, for a state machine that does not know how many there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Address(u64);

/// One subscription of one session. Subscribing again after an UNSUBSCRIBE gives a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub(in crate::shard) session: SessionKey,
    pub(in crate::shard) number: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(in crate::shard) client_id: Arc<str>,
    pub(in crate::shard) identity: Identity,
    pub(in crate::shard) is_persistent: bool,
    pub(in crate::shard) terms: Terms,
    /// `None` while it is away.
    pub(in crate::shard) attendance: Option<Attendance>,
    /// The pattern and the starting time of a reader of a stream.
    pub(in crate::shard) replay: Option<(Box<str>, Timestamp)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attendance {
    pub(in crate::shard) epoch: Epoch,
    pub(in crate::shard) window: u16,
}

/// Entries on their way to a member's queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Lot {
    pub(in crate::shard) backlog: SessionKey,
    pub(in crate::shard) seat: Seat,
    pub(in crate::shard) lender: Lender,
    pub(in crate::shard) entries: Vec<(Position, Grant, Message)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Lender {
    /// It lends to one connection, and takes back what that leaves unacknowledged.
    Group { epoch: Epoch, ack_timeout: Option<Duration> },
    /// It lends to the session. Retention has taken `skipped` messages ahead of the reader.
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

impl Note {
    /// Roughly its encoded length.
    pub(crate) fn weight(&self) -> usize {
        let content = match self {
            Self::Join(name, _, member) => {
                let pattern = member.replay.as_ref().map_or(0, |(pattern, _)| pattern.len());
                name.as_bytes().len() + member.client_id.len() + pattern
            }
            Self::Leave(name, _) => name.as_bytes().len(),
            Self::Lend(lot) => lot.entries.iter().map(|(.., it)| it.as_stored().len() + 8).sum(),
            Self::Settle { outcomes, .. } => 4 * outcomes.len(),
            Self::Resume(_) => 0,
        };
        content + 24
    }
}

impl Address {
    /// The hash is part of the stored format.
    pub(crate) fn of(name: &[u8]) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(name))
    }

    pub(crate) fn shard(self, shards: usize) -> ShardId {
        ShardId((self.0 % shards as u64) as u8)
    }
}

impl From<ShardId> for Address {
    fn from(shard: ShardId) -> Self {
        Self(shard.0.into())
    }
}

impl Outcome {
    /// Why the message is lost, if no group is left to take it back.
    pub(super) fn loss(self) -> Option<DropCause> {
        match self {
            Self::Delivered | Self::Kept => None,
            Self::Unsent | Self::Unacknowledged => Some(DropCause::SessionEnded),
            Self::Dropped(cause) => Some(cause),
        }
    }
}
