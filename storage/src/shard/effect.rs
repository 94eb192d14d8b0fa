//! What applying a command asks of the world outside the shard.

use keelmq_protocol::{Grant, PacketId, Position, Stage, Terms};

use super::Subscription;
use crate::{ConnectionId, Message, Principal, SessionKey, ShardId, Tenure};

pub(crate) trait Effects {
    fn deliver(&mut self, connection: ConnectionId, delivery: Delivery);

    /// The answer to a `Connect`.
    fn connected(&mut self, connection: ConnectionId, outcome: Result<Connected, OtherUser>);

    /// Another connection has taken this one's session.
    fn deposed(&mut self, connection: ConnectionId);

    fn route(&mut self, change: RouteChange<'_>);
}

/// A queue entry on its way to the session's connection.
#[derive(Debug)]
pub struct Delivery {
    pub position: Position,
    pub stage: Stage,
    pub grant: Grant,
    pub message: Message,
}

#[derive(Debug, Default)]
pub struct Connected {
    /// `None` if nothing is stored for this connection.
    pub tenure: Option<Tenure>,
    /// Whether the shard holds the subscriptions and the queue. If not, the connection does.
    pub persistent: bool,
    pub resumed: bool,
    pub subscriptions: Vec<Subscription>,
    /// The ids of the QoS 2 publishes that still await their PUBREL.
    pub received: Vec<PacketId>,
    /// The deliveries that an earlier connection may have begun.
    pub begun: Vec<Delivery>,
}

/// The client id belongs to a session of another user.
#[derive(Debug, PartialEq, Eq)]
pub struct OtherUser;

/// A change in where stored messages have to go.
#[derive(Debug)]
pub enum RouteChange<'a> {
    /// A shard has gained its first, or lost its last, QoS 1 or 2 subscription to a pattern.
    Shard { pattern: &'a str, shard: ShardId, wanted: bool },
    /// A persistent session has joined a shared subscription, or has left it if `seat` is `None`.
    Member {
        pattern: &'a str,
        group: &'a str,
        session: SessionKey,
        seat: Option<(Terms, Principal)>,
    },
}
