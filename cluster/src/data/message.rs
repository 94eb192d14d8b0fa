//! The messages between data planes.
//!
//! Variants and fields are encoded by position, so a change needs a new version in
//! `runtime/net/tls.rs`.

use bytes::Bytes;
use keelmq_storage::cluster::{Demand, Route, RouteUpdate};
use keelmq_storage::ids::{Incarnation, LiveIncarnations, ShardId, ShardSet};
use keelmq_storage::message::Message;
use keelmq_storage::notice::{DeliveryCursor, Notice};
use keelmq_storage::query::{Query, QueryId};
use keelmq_storage::replica::Chunk;
use keelmq_storage::route::Relay;
use serde::{Deserialize, Serialize};

use super::channel::Packet;
use crate::consensus::{GroupConfig, LogPosition, RaftMessage};

/// One item of a frame.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum FrameItem {
    /// Raft resends what is lost, and needs no lease, so its messages bypass the channels.
    Raft(ShardId, RaftMessage),
    Channel {
        from: Incarnation,
        to: Incarnation,
        packet: Packet,
    },
}

/// A message arrives once and in order, unless its sender or its receiver loses its lease.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum PeerMessage {
    /// The incarnations that the sender knows of.
    Incarnations(LiveIncarnations),
    /// The sender leads a shard in this term.
    NewLeader(ShardId, u64),
    /// To and from the leader of a shard in a term. Messages of another term are ignored.
    ToLeader(ShardId, u64, LeaderRequest),
    FromLeader(ShardId, u64, Notice),
    Relay(Message, Relay),

    Routes(RouteMessage),
    /// Asks for a `BarrierDone` with this number, once the receiver holds the routes of this
    /// digest.
    RouteBarrier(u64, Digest),
    /// Asks for a `BarrierDone` with this number, once the receiver's retained updates so far, and
    /// all its batches for these shards, are applied.
    FlushBarrier(u64, ShardSet),
    BarrierDone(u64),

    /// With the number that the leader gave the transfer.
    Snapshot(ShardId, u64, TransferStep),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum LeaderRequest {
    /// A proposer's first request to a leader. It says where each connection's deliveries go on.
    Resume(Vec<DeliveryCursor>),
    Batch(Bytes),
    Ask(QueryId, Query),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum TransferStep {
    /// From a leader in this term, whose log has been applied up to this point.
    Offer(u64, LogPosition),
    Chunk(Chunk, LogPosition, GroupConfig),
    /// The receiver has room for this many more chunks.
    Credit(u8),
    /// The receiver's log reaches this index.
    Done(u64),
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum RouteSource {
    Shard(ShardId),
    Node(Incarnation),
}

pub(super) type Digest = Vec<(RouteSource, u64)>;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum RouteMessage {
    /// The updates that follow this version.
    Updates(RouteSource, u64, Vec<RouteUpdate>),
    Full(RouteSource, u64, Vec<(Route, Demand)>),
    Digest(Digest),
    /// Asks for what follows this version.
    Pull(RouteSource, u64),
}
