//! Raft's messages and entries in our own encoding. The protobuf parser that `raft` comes with has
//! an advisory, and is never given bytes from the network or the disk.

use bytes::Bytes;
use keelmq_storage::encoding::Encoded;
use raft::eraftpb::{self, ConfChange, ConfChangeType, Entry, EntryType, MessageType};
use serde::{Deserialize, Serialize};

use super::bodies::Bodies;
use super::doubt::Testimony;
use crate::frame::{self, Priority};
use crate::ids::NodeId;

/// The first byte of an entry that changes the group's members.
const CONFIG_CHANGE: u8 = 1;

const KINDS: [MessageType; 9] = [
    MessageType::MsgAppend,
    MessageType::MsgAppendResponse,
    MessageType::MsgHeartbeat,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgTimeoutNow,
];

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum RaftMessage {
    Protocol(ProtocolMessage),
    /// From a node in doubt. While it is silent, it says how much of its log it is sure of.
    Inquiry {
        token: u64,
        sure_up_to: Option<u64>,
    },
    Testimony(u64, Box<Testimony>),
}

/// A message of the `raft` crate.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ProtocolMessage {
    /// An index into [`KINDS`].
    kind: u8,
    term: u64,
    log_term: u64,
    index: u64,
    /// Those after `index`, each with its term.
    entries: Vec<(u64, Encoded)>,
    commit: u64,
    commit_term: u64,
    reject: bool,
    reject_hint: u64,
    context: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum ConfigChange {
    Voter(NodeId),
    Learner(NodeId),
    Remove(NodeId),
}

impl ProtocolMessage {
    pub(super) fn new(message: eraftpb::Message, bodies: &Bodies) -> Option<Self> {
        Some(Self {
            kind: KINDS.iter().position(|kind| *kind == message.msg_type)? as u8,
            term: message.term,
            log_term: message.log_term,
            index: message.index,
            entries: message.entries.iter().map(|entry| (entry.term, bodies.join(entry))).collect(),
            commit: message.commit,
            commit_term: message.commit_term,
            reject: message.reject,
            reject_hint: message.reject_hint,
            context: message.context,
        })
    }

    pub(super) fn open(
        self,
        from: NodeId,
        to: NodeId,
        bodies: &mut Bodies,
    ) -> Option<eraftpb::Message> {
        let entries = (self.index + 1..).zip(self.entries);
        Some(eraftpb::Message {
            msg_type: *KINDS.get(usize::from(self.kind))?,
            from: from.0,
            to: to.0,
            term: self.term,
            log_term: self.log_term,
            index: self.index,
            entries: entries
                .map(|(index, (term, value))| bodies.split(index, term, value))
                .collect(),
            commit: self.commit,
            commit_term: self.commit_term,
            reject: self.reject,
            reject_hint: self.reject_hint,
            context: self.context,
            ..eraftpb::Message::default()
        })
    }

    fn is(&self, kind: MessageType) -> bool {
        KINDS.get(usize::from(self.kind)) == Some(&kind)
    }
}

impl RaftMessage {
    /// Roughly the memory that its entries take.
    pub(crate) fn weight(&self) -> usize {
        let Self::Protocol(message) = self else { return 0 };
        message.entries.iter().map(|(_, entry)| entry.weight()).sum()
    }

    /// Whether all its entries are committed already, so that the group does not wait for the
    /// receiver to store them.
    pub(crate) fn is_committed(&self) -> bool {
        matches!(self, Self::Protocol(it) if it.index + it.entries.len() as u64 <= it.commit)
    }

    /// Whether it answers a periodic heartbeat. If that is late, a leader is only later to resend
    /// entries that were dropped. A heartbeat with a context is a question that a client waits for.
    pub(crate) fn is_sign_of_life(&self) -> bool {
        matches!(self, Self::Protocol(it) if it.is(MessageType::MsgHeartbeatResponse) && it.context.is_empty())
    }

    pub(crate) fn priority(&self) -> Priority {
        match self {
            Self::Protocol(message) if message.is(MessageType::MsgAppend) => Priority::Bulk,
            _ => Priority::Urgent,
        }
    }
}

/// What is stored and sent of an entry. A configuration change is kept in the context, which `raft`
/// does not parse.
pub(super) fn value_of(entry: &Entry) -> Bytes {
    if entry.context.is_empty() { entry.data.clone() } else { entry.context.clone() }
}

pub(super) fn entry(index: u64, term: u64, value: Bytes) -> Entry {
    let entry = Entry { index, term, ..Entry::default() };
    match value.first() {
        Some(&CONFIG_CHANGE) => {
            Entry { entry_type: EntryType::EntryConfChange, context: value, ..entry }
        }
        _ => Entry { data: value, ..entry },
    }
}

impl ConfigChange {
    pub(super) fn of(entry: &Entry) -> Option<Self> {
        let (&CONFIG_CHANGE, change) = entry.context.split_first()? else { return None };
        postcard::from_bytes(change).ok()
    }

    pub(super) fn value(self) -> Vec<u8> {
        frame::encode(&(CONFIG_CHANGE, self))
    }

    pub(super) fn for_raft(self) -> ConfChange {
        let (change_type, NodeId(node_id)) = match self {
            Self::Voter(node) => (ConfChangeType::AddNode, node),
            Self::Learner(node) => (ConfChangeType::AddLearnerNode, node),
            Self::Remove(node) => (ConfChangeType::RemoveNode, node),
        };
        ConfChange { change_type, node_id, ..ConfChange::default() }
    }
}
