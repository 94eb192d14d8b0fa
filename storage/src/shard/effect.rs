//! What applying a command asks of the world outside the shard.

use keelmq_protocol::{Grant, Lift, PacketId, Position, Stage};

use serde::{Deserialize, Serialize};

use super::{Subscription, Upstream};
use crate::ids::{Holder, SessionId};
use crate::{Cut, Message, Origin, SessionKey, ShardId, Tenure};

/// Only a leader's effects go anywhere.
pub(crate) trait Effects {
    /// An origin's next batch has begun.
    fn accepted(&mut self, _origin: Origin, _batch: u64) {}

    fn deliver(&mut self, _to: Holder, _delivery: Delivery) {}

    /// The answer to a `Connect`.
    fn connected(&mut self, _to: Holder, _welcome: Welcome) {}

    /// A `Connect` has had no answer, since a connection on another node holds the session.
    fn contested(&mut self, _holder: Holder, _by: Holder) {}

    /// A connection no longer holds its session.
    fn vacated(&mut self, _holder: Holder) {}

    /// Another connection has taken this one's session.
    fn deposed(&mut self, _holder: Holder) {}

    fn cut(&mut self, _cut: Cut) {}

    /// A connection has held a group's message for too long.
    fn overdue(&mut self, _holder: Holder) {}

    /// A queue at its quota has dropped or rejected this many messages.
    fn overflowed(&mut self, _queue: SessionId, _count: u64) {}

    fn route(&mut self, _change: RouteChange<'_>) {}
}

pub(crate) struct Unheard;

impl Effects for Unheard {}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub(crate) result: Result<Connected, OtherUser>,
    /// Whether the outbox still holds something of this client's previous connection.
    pub(crate) awaits_will: bool,
}

/// A queue entry on its way to the session's connection.
#[derive(Debug, Serialize, Deserialize)]
pub struct Delivery {
    pub position: Position,
    pub stage: Stage,
    pub grant: Grant,
    pub message: Message,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Connected {
    /// `None` if nothing is stored for this connection.
    pub tenure: Option<Tenure>,
    /// Whether the shard holds the subscriptions and the queue. If not, the connection does.
    pub persistent: bool,
    pub resumed: bool,
    pub subscriptions: Vec<Subscription>,
    /// The ids of the QoS 2 publishes that still await their PUBREL.
    pub received: Vec<PacketId>,
    /// They come from a backup, and the client may have finished with them since.
    pub is_received_stale: bool,
    /// The deliveries that an earlier connection may have begun.
    pub begun: Vec<Delivery>,
    /// Only for a bridge that has reached it.
    pub upstream: Option<Box<Upstream>>,
}

/// The client id belongs to a session of another user, or to a bridge that another node runs.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OtherUser;

/// A change in where stored messages have to go.
#[derive(Debug)]
pub enum RouteChange<'a> {
    /// What a shard's queues take of a pattern: nothing, or QoS 1 and 2 and what is lifted to it.
    Shard { pattern: &'a str, shard: ShardId, wanted: Option<Lift> },
    /// The queue of a shared subscription has begun, or ceased, to take its QoS 1 and 2 messages.
    Backlog { pattern: &'a str, group: &'a str, backlog: SessionKey, wanted: bool },
    /// The same for a stream, which takes QoS 0 too.
    Stream { pattern: &'a str, name: &'a str, backlog: SessionKey, wanted: bool },
}
