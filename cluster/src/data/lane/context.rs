//! What a shard needs of its lane and of the hub during a turn.

use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::lane::LaneContext;

use crate::consensus::RaftMessage;
use crate::data::exchange::{Exchange, HubInput, LaneView, LeasedInput};
use crate::data::message::{PeerMessage, ShardTraffic};
use crate::ids::NodeId;

pub(super) struct ShardContext<'a> {
    pub(super) node: NodeId,
    pub(super) lane: &'a mut LaneContext,
    pub(super) view: &'a LaneView,
    pub(super) exchange: &'a Exchange,
    pub(super) unsent: &'a mut Unsent,
}

/// What is sent off at the end of the turn.
#[derive(Default)]
pub(super) struct Unsent {
    pub(super) for_hub: Vec<HubInput>,
    /// Whether any record has been appended to the journal.
    pub(super) has_records: bool,
}

impl Unsent {
    /// Answers to heartbeats wait for the lane's next tick, and share a frame with its own heartbeats.
    /// Most of an idle node's CPU time goes into waking its threads.
    pub(super) fn is_urgent(&self) -> bool {
        let can_wait = |it: &HubInput| matches!(it, HubInput::Raft(.., it) if it.is_sign_of_life());
        !self.for_hub.iter().all(can_wait)
    }
}

impl ShardContext<'_> {
    /// It is dropped while the node has no lease.
    pub(super) fn tell_hub(&mut self, input: LeasedInput) {
        self.unsent.for_hub.extend(self.view.incarnation.map(|own| HubInput::Leased(own, input)));
    }

    pub(super) fn send(&mut self, to: Incarnation, shard: ShardId, traffic: ShardTraffic) {
        self.tell_hub(LeasedInput::Send(to, PeerMessage::Shard(shard, traffic)));
    }

    pub(super) fn raft_sender(&mut self, shard: ShardId) -> impl FnMut(NodeId, RaftMessage) {
        move |to, message| self.unsent.for_hub.push(HubInput::Raft(to, shard, message))
    }
}
