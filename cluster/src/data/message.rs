//! The messages between data planes.
//!
//! Variants and fields are encoded by position, so a change needs a new version in
//! `runtime/net/tls.rs`.

use keelmq_storage::cluster::{Demand, Route, RouteUpdate, TenantLoad};
use keelmq_storage::directory::{CatalogUpdate, Name};
use keelmq_storage::encoding::Encoded;
use keelmq_storage::ids::{Incarnation, LiveIncarnations, ShardId};
use keelmq_storage::notice::DeliveryCursor;
use keelmq_storage::query::{Query, QueryId};
use keelmq_storage::replica::Chunk;
use keelmq_storage::store::FlushScope;
use serde::{Deserialize, Serialize};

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

/// What a channel sends.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Packet {
    /// A run of [`PeerMessage`]s. Unless it `is_awaited`, its `Ack` may wait for a probe.
    Segment { pass: u64, number: u64, is_awaited: bool, messages: Encoded },
    /// The segments up to `sent` have been sent.
    Probe { pass: u64, sent: u64 },
    /// The segments up to `received` have arrived. The next was lost in the pass `gap`.
    Ack { received: u64, gap: Option<u64> },
}

/// A message arrives once and in order, unless its sender or its receiver loses its lease.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum PeerMessage {
    /// The incarnations that the sender knows of.
    Incarnations(LiveIncarnations),
    /// For the lane of this shard.
    Shard(ShardId, ShardTraffic),
    /// A run of `(Message, Relay)`.
    Relay(Encoded),
    Routes(RouteMessage),
    /// Asks for a `BarrierDone` with this number, once the receiver holds the routes of this
    /// digest.
    RouteBarrier(u64, Digest),
    /// Asks for a `BarrierDone` with this number, once the receiver's retained updates so far are
    /// applied.
    FlushBarrier(u64, FlushScope),
    BarrierDone(u64),
    /// The digest before this covers every route that a SUBACK had promised at this version of the
    /// live incarnations.
    HasAllRoutes(u64),
    /// What the clients of some tenants do on the sender.
    TenantLoads(Vec<(Name, TenantLoad)>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ShardTraffic {
    /// The sender leads the shard in this term.
    NewLeader(u64),
    /// It leads no more, and there may be no successor.
    Resigned(u64),
    /// To the leader in a term. Messages of another term are ignored, both ways.
    ToLeader(u64, LeaderRequest),
    /// A run of notices, each after the index of the proposer that it is for.
    FromLeader(u64, Encoded),
    /// With the number that the leader gave the transfer.
    Snapshot(u64, TransferStep),
    /// About the replicas as they stand when this entry is applied.
    Compare(u64, CompareStep),
}

/// A number in front is the index of the proposer on its node.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum LeaderRequest {
    /// Says where each connection's deliveries go on. A proposer gets no notice before it.
    Resume(u16, Vec<DeliveryCursor>),
    Batch(Encoded),
    Ask(u16, QueryId, Query),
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

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum CompareStep {
    Ask,
    /// `None` if the replica has passed the entry, or is far from it.
    Digest(Option<u64>),
    /// A majority has agreed on another digest than the receiver's.
    Outvoted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum RouteSource {
    Shard(ShardId),
    Node(Incarnation),
    /// The directory's catalog is no route, but every node needs it in just the same way.
    Catalog,
}

pub(super) type Digest = Vec<(RouteSource, u64)>;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum RouteMessage {
    /// The updates that follow this version.
    Updates(RouteSource, u64, Vec<RouteUpdate>),
    Full(RouteSource, u64, Vec<(Route, Demand)>),
    /// The changes that follow this version, or the whole catalog at it.
    Catalog(u64, CatalogUpdate),
    Digest(Digest),
    /// Asks for what follows this version.
    Pull(RouteSource, u64),
}
