//! This node's channels to all incarnations that hold a lease, its own included.

use std::collections::{BTreeMap, VecDeque};

use keelmq_storage::ids::Incarnation;
use keelmq_storage::store::Completion;

use super::channel::Channel;
use crate::data::message::{FrameItem, Packet, PeerMessage};
use crate::ids::NodeId;

pub(super) struct PeerChannels {
    pub(super) incarnation: Incarnation,
    peers: BTreeMap<Incarnation, (NodeId, Channel<Completion>)>,
    /// The messages to handle, with their senders.
    inbox: VecDeque<(Incarnation, PeerMessage)>,
}

impl PeerChannels {
    pub(super) fn new(incarnation: Incarnation) -> Self {
        Self { incarnation, peers: BTreeMap::new(), inbox: VecDeque::new() }
    }

    /// The other incarnations.
    pub(super) fn peers(&self) -> impl Iterator<Item = Incarnation> {
        self.peers.keys().copied()
    }

    pub(super) fn nodes(&self) -> BTreeMap<Incarnation, NodeId> {
        self.peers.iter().map(|(incarnation, (node, _))| (*incarnation, *node)).collect()
    }

    pub(super) fn is_open(&self, incarnation: Incarnation) -> bool {
        self.peers.contains_key(&incarnation)
    }

    pub(super) fn open(&mut self, incarnation: Incarnation, node: NodeId) {
        self.peers.insert(incarnation, (node, Channel::new()));
    }

    pub(super) fn close(&mut self, incarnation: Incarnation) {
        self.peers.remove(&incarnation);
        self.inbox.retain(|(from, _)| *from != incarnation);
    }

    #[inline]
    pub(super) fn send(&mut self, to: Incarnation, message: PeerMessage) {
        match self.peers.get_mut(&to) {
            Some((_, channel)) => channel.send(&message, None),
            None if to == self.incarnation => self.inbox.push_back((to, message)),
            None => {}
        }
    }

    /// Keeps `done` until a peer has the message, or has lost its lease.
    pub(super) fn send_awaited(
        &mut self,
        to: Incarnation,
        message: &PeerMessage,
        done: Completion,
    ) {
        if let Some((_, channel)) = self.peers.get_mut(&to) {
            channel.send(message, Some(done));
        }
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
        let messages = self.peers.get_mut(&from).and_then(|(_, channel)| channel.receive(packet));
        self.inbox.extend(messages.into_iter().flatten().map(|message| (from, message)));
    }

    #[inline]
    pub(super) fn next_message(&mut self) -> Option<(Incarnation, PeerMessage)> {
        self.inbox.pop_front()
    }

    pub(super) fn has_messages(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// Whether all messages that somebody waits for have arrived.
    pub(super) fn is_idle(&self) -> bool {
        self.peers.values().all(|(_, channel)| channel.is_idle())
    }

    pub(super) fn tick(&mut self) {
        self.peers.values_mut().for_each(|(_, channel)| channel.tick());
    }

    /// Sends segments, and acknowledgements if it may. The caller must have handled all received
    /// messages first.
    pub(super) fn transmit(
        &mut self,
        may_acknowledge: bool,
        mut send: impl FnMut(NodeId, FrameItem),
    ) {
        for (to, (node, channel)) in &mut self.peers {
            channel.transmit(may_acknowledge, |packet| {
                send(*node, FrameItem::Channel { from: self.incarnation, to: *to, packet })
            });
        }
    }
}
