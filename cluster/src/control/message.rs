//! What the control planes say to each other.
//!
//! Variants and fields are encoded by position, so a change needs a new version in `net/tls.rs`.

use std::time::Duration;

use bytes::Bytes;
use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::time::Timestamp;
use serde::{Deserialize, Serialize};

use crate::consensus::{Point, RaftMessage, Seats};
use crate::roster::{Roster, Run};
use crate::{Address, ClusterId, NodeId, Uptime};

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// To a seed, with the address that it was sent to. The answer repeats that.
    Hello(Address, Card),
    Welcome(Address, Card),
    /// To any member, which passes it to the chair. It repeats the last `Namesake`.
    Join(Card, Option<NodeId>),
    /// The member that has the applicant's name and address. Only a node that came after that one
    /// can repeat its id, so a late `Join` from an earlier node displaces nobody.
    Namesake(NodeId),
    Accepted,
    Refused(String),

    Gossip(Bytes),
    Raft(RaftMessage),
    /// The council's state, for a member whose log is too short.
    Copy {
        term: u64,
        point: Point,
        seats: Seats,
        roster: Roster,
    },
    Copied(u64),

    /// To all members. For the chair it is also the request for a lease.
    Report(Report),
    Grant {
        origin: Incarnation,
        asked_at: Uptime,
        time: Timestamp,
    },
    /// The roster no longer has this node.
    Farewell,

    Order(u64, Order),
    Decision(u64, Result<(), String>),
}

/// How a node introduces itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Card {
    pub(super) id: NodeId,
    pub(super) name: String,
    pub(super) address: Address,
    pub(super) shards: u8,
    pub(super) past: Past,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Past {
    Empty,
    /// It holds the data of a node that was alone.
    Alone,
    Member(ClusterId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) run: Run,
    pub(super) sent_at: Uptime,
    /// The cluster's time, if the node has learnt it.
    pub(super) time: Option<Timestamp>,
    /// How long ago it first heard the chair of its term, if a recent grant vouches for `time`.
    pub(super) chaired_for: Option<Duration>,
    pub(super) roster_version: u64,
    /// Its term in the council, and for how long it has vouched for no chair of an earlier one.
    pub(super) term: (u64, Duration),
    pub(super) name: String,
    pub(super) address: Address,
    pub(super) lease_length: Duration,
    pub(super) replicas: u8,
    /// The nodes whose reports reach it.
    pub(super) hears: Vec<NodeId>,
    pub(super) health: Health,
}

/// What the data plane tells the control plane.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub(crate) intent: Intent,
    pub(crate) is_serving: bool,
    /// It is draining, and has no connection, request or copy left.
    pub(crate) is_drained: bool,
    pub(crate) connections: u64,
    pub(crate) leads: Vec<Leading>,
}

impl Health {
    /// The last word of a data plane that has stopped.
    pub fn stopped() -> Self {
        Self { intent: Intent::Stopped, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Intent {
    #[default]
    Serve,
    /// It is handing over its shards.
    Stop,
    /// It needs its lease no more.
    Stopped,
}

/// A shard, as its leader sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Leading {
    pub(crate) shard: ShardId,
    pub(crate) applied: Point,
    /// `None` just after they have changed.
    pub(crate) seats: Option<Seats>,
    /// How many entries each node lacks, or `None` if it waits for a copy.
    pub(crate) lags: Vec<(NodeId, Option<u64>)>,
    /// How much of the copy that is under way has been sent.
    pub(crate) copied_bytes: u64,
}

/// What an operator can ask for, by a node's name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Drain(String),
    Remove(String),
}
