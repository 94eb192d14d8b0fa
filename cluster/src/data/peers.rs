//! This node's channels to all incarnations that hold a lease, its own included.

use std::collections::{BTreeMap, VecDeque};

use keelmq_storage::ids::Incarnation;
use keelmq_storage::proposer::WaitId;

use super::channel::{Channel, Packet};
use super::message::{FrameItem, PeerMessage};
use crate::frame;
use crate::ids::NodeId;

pub(super) struct PeerChannels {
    pub(super) incarnation: Incarnation,
    peers: BTreeMap<Incarnation, (NodeId, Channel<WaitId>)>,
    /// The messages to handle, with their senders.
    inbox: VecDeque<(Incarnation, PeerMessage)>,
    /// The waits whose messages have arrived, or whose receivers have lost their leases.
    pub(super) finished_waits: Vec<WaitId>,
}

impl PeerChannels {
    pub(super) fn new(incarnation: Incarnation) -> Self {
        Self {
            incarnation,
            peers: BTreeMap::new(),
            inbox: VecDeque::new(),
            finished_waits: Vec::new(),
        }
    }

    /// The other incarnations.
    pub(super) fn peers(&self) -> impl Iterator<Item = Incarnation> {
        self.peers.keys().copied()
    }

    pub(super) fn node_of(&self, incarnation: Incarnation) -> Option<NodeId> {
        self.peers.get(&incarnation).map(|(node, _)| *node)
    }

    pub(super) fn incarnation_of(&self, node: NodeId) -> Option<Incarnation> {
        self.peers
            .iter()
            .find(|(_, (known, _))| *known == node)
            .map(|(incarnation, _)| *incarnation)
    }

    pub(super) fn open(&mut self, incarnation: Incarnation, node: NodeId) {
        self.peers.insert(incarnation, (node, Channel::new()));
    }

    pub(super) fn close(&mut self, incarnation: Incarnation) {
        self.finished_waits
            .extend(self.peers.remove(&incarnation).into_iter().flat_map(|(_, it)| it.close()));
        self.inbox.retain(|(from, _)| *from != incarnation);
    }

    #[inline]
    pub(super) fn send(&mut self, to: Incarnation, message: PeerMessage) {
        self.send_awaited(to, message, None);
    }

    #[inline]
    pub(super) fn send_awaited(
        &mut self,
        to: Incarnation,
        message: PeerMessage,
        wait: Option<WaitId>,
    ) {
        if let Some((_, channel)) = self.peers.get_mut(&to) {
            return channel.send(&message, wait);
        }
        if to == self.incarnation {
            self.inbox.push_back((to, message));
        }
        self.finished_waits.extend(wait);
    }

    pub(super) fn send_to_peers(&mut self, message: &PeerMessage) {
        self.peers.values_mut().for_each(|(_, channel)| channel.send(message, None));
    }

    pub(super) fn send_to_all(&mut self, message: PeerMessage) {
        self.send_to_peers(&message);
        self.inbox.push_back((self.incarnation, message));
    }

    /// A packet from an incarnation that is not known yet is dropped, and its sender resends it.
    pub(super) fn receive(&mut self, from: Incarnation, packet: Packet) {
        let Some((_, channel)) = self.peers.get_mut(&from) else { return };
        if let Some(messages) = channel.receive(packet, &mut self.finished_waits) {
            self.inbox.extend(frame::items(&messages).map(|message| (from, message)));
        }
    }

    #[inline]
    pub(super) fn next_message(&mut self) -> Option<(Incarnation, PeerMessage)> {
        self.inbox.pop_front()
    }

    pub(super) fn has_work(&self) -> bool {
        !self.inbox.is_empty() || !self.finished_waits.is_empty()
    }

    pub(super) fn tick(&mut self) {
        self.peers.values_mut().for_each(|(_, channel)| channel.tick());
    }

    /// Sends segments and acknowledgements. The caller must have handled all received messages
    /// first.
    pub(super) fn transmit(&mut self, mut send: impl FnMut(NodeId, FrameItem)) {
        for (to, (node, channel)) in &mut self.peers {
            channel.transmit(|packet| {
                send(*node, FrameItem::Channel { from: self.incarnation, to: *to, packet })
            });
        }
    }
}
