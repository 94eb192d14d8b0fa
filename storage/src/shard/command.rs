//! What a shard's log holds. The order of fields and variants is part of the stored format.

use keelmq_protocol::{Grant, PacketId, Position, Terms};
use serde::{Deserialize, Serialize};

use smallvec::SmallVec;

use super::Intervention;
use super::backlog::Note;
use super::bridge::Bridge;
use super::outbox::{Parcel, Stamp, Targets};
use super::retained::RetainedCursor;
use super::set_aside::{RejectedIncoming, Rejection};
use super::timers::Timer;
use crate::ids::SessionId;
use crate::{
    ConnectionId, Cut, Declaration, Declarer, Delay, DelayedId, DropCause, Identity, Members,
    Message, Origin, Policies, Tenure, Timestamp,
};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Removes these messages, which have expired. Like any command it also brings the time of its
    /// log entry, which fires the wills and ends the sessions that are due. It also publishes the
    /// next few delayed messages.
    Tick(Vec<Timer>),
    /// The node has started, so every connection that it had is gone.
    Restart,
    /// Only in logs of format 1, like `SetPolicies`.
    SetQuota(Quota),
    Connect(Box<Connect>),
    /// A command from the connection that holds a session.
    Session(Tenure, SessionCommand),
    Store(Share),
    /// A share of a parcel in another shard's outbox.
    Forward(Stamp, Share),
    /// The outbox's parcels up to this number are committed in all their targets.
    Forwarded(u64),
    /// A publish was refused because these sessions are full.
    Rejected(Vec<SessionId>),
    /// A retained update that must not overtake, or be overtaken by, this shard's outbox.
    Post(Box<Parcel>),
    /// Where the will with this number goes.
    Routed(u64, Box<Targets>),
    /// Begins an origin's batch with this number. Unless that is its next, the batch is skipped.
    From(Origin, u64),
    /// Ends the connections of the origins that are not among these, and their batches.
    Members(Box<Members>),
    Intervene(SessionId, Intervention),
    /// A backup holds what comes before the first of these.
    Cut(Cut),
    /// What backlogs or their members have posted to another shard's outbox, or to this one's.
    Notes(Stamp, Vec<Note>),
    SetPolicies(Box<Policies>),
    CancelDelayed(DelayedId),
    /// Replaces what one node's config says of queues and streams.
    Declare(Box<Declarer>, Box<Declaration>),
    /// Ends a group's backlog, unless it has members or a config names it.
    DeleteBacklog(SessionId),
}

impl Command {
    /// Roughly its encoded length.
    #[inline]
    pub(crate) fn weight(&self) -> usize {
        let of = |message: &Message| message.as_stored().len();
        let content = match self {
            Self::Store(share) | Self::Forward(_, share) => of(&share.message),
            Self::Post(parcel) | Self::Session(_, SessionCommand::Receive(_, Some(parcel))) => {
                of(&parcel.message)
            }
            Self::Connect(connect) => {
                connect.client_id.len() + connect.will.as_ref().map_or(0, |will| of(&will.message))
            }
            Self::Session(_, SessionCommand::Change(change)) => match change {
                Change::Subscribe(list) => list.iter().map(|it| it.filter.len() + 8).sum(),
                Change::Unsubscribe(filters) => filters.iter().map(|it| it.len() + 1).sum(),
                Change::Lease(lease) => lease.messages.iter().map(|(it, _)| of(it) + 8).sum(),
                Change::Replay(subscription, _) => 2 * subscription.filter.len(),
                Change::Disconnect(_) | Change::LookAhead => 0,
            },
            Self::Session(_, SessionCommand::SetAside(list)) => {
                list.iter().map(|(_, it)| it.detail.len() + 24).sum()
            }
            Self::Session(_, SessionCommand::SetAsideIncoming(it)) => of(&it.message),
            Self::Notes(_, notes) => notes.iter().map(Note::weight).sum(),
            _ => 0,
        };
        content + 24
    }

    pub(crate) fn share(&mut self) -> Option<&mut Share> {
        match self {
            Self::Store(share) | Self::Forward(_, share) => Some(share),
            _ => None,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SessionCommand {
    Change(Change),
    Progress(Progress),
    /// A QoS 2 PUBLISH: its packet id and its message commit together.
    Receive(PacketId, Option<Box<Parcel>>),
    /// A PUBREL.
    Complete(PacketId),
    /// Moves these deliveries of a bridge to its dead letters.
    SetAside(Vec<(Position, Rejection)>),
    SetAsideIncoming(Box<RejectedIncoming>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Connect {
    pub client_id: String,
    pub identity: Identity,
    /// Whether this connection may resume or wipe a session that another user made.
    pub may_replace_user: bool,
    pub connection: ConnectionId,
    pub clean_start: bool,
    /// `u32::MAX` is never.
    pub expiry_secs: u32,
    pub will: Option<Will>,
    /// How many deliveries the connection keeps in flight. With 0 it only holds the session.
    pub window: u16,
    pub bridge: Option<Box<Bridge>>,
    /// The other end has lost its half of the session, so no handshake that was begun can go on.
    pub starts_over: bool,
    /// A clean session asks again with this set before it takes from a group or a stream, which
    /// lend only to a stored queue.
    pub borrows: bool,
}

impl Connect {
    /// Whether a new session made by this CONNECT has anything to store.
    pub(crate) fn needs_record(&self) -> bool {
        self.expiry_secs > 0 || self.will.is_some() || self.borrows
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Will {
    pub message: Message,
    pub delay_secs: u32,
    /// Counts from when the will is published.
    pub expiry_secs: Option<u32>,
}

/// A change that a connection makes to its session, other than for one message.
#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    Subscribe(Vec<Subscription>),
    Unsubscribe(Vec<Box<str>>),
    Lease(Box<Lease>),
    Disconnect(Disconnect),
    /// Subscribes to streams. If the session has that filter already, it keeps its position.
    Replay(Box<Subscription>, Box<Replay>),
    /// Gives a bridge more of its queue than its window, once, so that it can try a later message.
    LookAhead,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replay {
    /// By name.
    pub streams: Vec<String>,
    pub pattern: Box<str>,
    pub from: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscription {
    /// Valid, and with its `$share` or `$replay` prefix if it has one.
    pub filter: Box<str>,
    pub terms: Terms,
    /// Where to go on sending retained messages, if some are still owed.
    pub retained: Option<RetainedCursor>,
}

/// Takes a page of retained messages, read from other shards, into a session's delivery sequence.
#[derive(Debug, Serialize, Deserialize)]
pub struct Lease {
    pub filter: Box<str>,
    pub messages: Vec<(Message, Grant)>,
    pub next: Option<RetainedCursor>,
    /// The end of the queue when the page was read. A retained update queued since is newer.
    pub read_at: Position,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Disconnect {
    /// Replaces the interval of the CONNECT.
    pub expiry_secs: Option<u32>,
    pub discard_will: bool,
    /// Nothing from this position on was sent, where the connection can tell.
    pub unsent_from: Option<Position>,
}

/// What a receiver has done with its deliveries since the last report.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    /// Deliveries that ended out of order, or without being delivered.
    pub ended: Vec<(Position, Option<DropCause>)>,
    /// QoS 2 deliveries that have had their PUBREC.
    pub released: Vec<Position>,
    /// Every delivery before this one has ended.
    pub ended_before: Position,
}

/// The part of a publish that one shard stores.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    pub(crate) message: Message,
    /// Queue it for the ordinary subscriptions that match.
    pub(crate) to_subscribers: bool,
    /// But not for these sessions and groups, which may not read its topic. Sorted.
    pub(crate) barred: Vec<SessionId>,
    /// Queue it in these groups and streams.
    pub(crate) backlogs: SmallVec<[SessionId; 2]>,
    pub(crate) retain: bool,
    pub(crate) delay: Option<Box<Delay>>,
}

/// The limits of each session's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub max_bytes: u64,
    pub max_messages: u64,
    pub overflow: Overflow,
}

impl Quota {
    /// Whether a queue of `len` messages and `bytes` has room for one more of `size`.
    pub(crate) fn admits(&self, len: u64, bytes: u64, size: u64) -> bool {
        len < self.max_messages && bytes + size <= self.max_bytes
    }
}

impl Default for Quota {
    fn default() -> Self {
        Self { max_bytes: u64::MAX, max_messages: u64::MAX, overflow: Overflow::DropOldest }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Overflow {
    DropOldest,
    DropNewest,
    /// Checked before a message is proposed, so applying it never refuses.
    Reject,
}
