//! What the data planes say to each other.

use bytes::Bytes;
use keelmq_storage::ids::{Incarnation, LiveIncarnations, ShardId, ShardSet};
use keelmq_storage::message::Message;
use keelmq_storage::notice::{DeliveryCursor, Notice};
use keelmq_storage::query::{Query, QueryId};
use keelmq_storage::replica::Chunk;
use keelmq_storage::route::Relay;
use serde::{Deserialize, Serialize};

use super::channel::Packet;
use super::routes::{Digest, RouteNews};
use crate::consensus::{Point, RaftMessage, Seats};

/// One item of a frame.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Item {
    /// Raft repairs its own losses, and needs no lease.
    Raft(ShardId, RaftMessage),
    Channel {
        from: Incarnation,
        to: Incarnation,
        packet: Packet,
    },
}

/// A letter arrives once and in order, unless its sender or its receiver loses its lease.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Letter {
    /// The origins that the sender knows of.
    Members(LiveIncarnations),
    /// The sender leads a shard in this term.
    Leads(ShardId, u64),
    /// To and from the leader of a shard in a term. Those of another term are ignored.
    ToLeader(ShardId, u64, Errand),
    FromLeader(ShardId, u64, Notice),
    Relay(Message, Relay),

    Routes(RouteNews),
    /// Asks for a `Done` with this number, once the receiver holds these routes.
    Confirm(u64, Digest),
    /// Likewise, once the retained updates that it has taken so far are applied, and all that it
    /// has for these shards.
    Flush(u64, ShardSet),
    Done(u64),

    /// With the number that the sender gave the copy.
    Copy(ShardId, u64, CopyStep),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Errand {
    /// A desk's first word to a leader.
    Resume(Vec<DeliveryCursor>),
    Batch(Bytes),
    Ask(QueryId, Query),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum CopyStep {
    /// From a leader in this term, whose log has been applied up to this point.
    Offer(u64, Point),
    Piece(Chunk, Point, Seats),
    /// The receiver has room for this many more pieces.
    More(u8),
    /// The receiver's log reaches this index.
    Done(u64),
    Refused,
}
