//! This node's channels to all origins that hold a lease, its own included.

use std::collections::{BTreeMap, VecDeque};

use keelmq_storage::ids::Incarnation;
use keelmq_storage::proposer::WaitId;

use super::channel::{Channel, Packet};
use super::letter::{Item, Letter};
use crate::{NodeId, frame};

pub(super) struct Post {
    pub(super) origin: Incarnation,
    peers: BTreeMap<Incarnation, (NodeId, Channel<WaitId>)>,
    /// With their senders.
    inbox: VecDeque<(Incarnation, Letter)>,
    /// The parts whose letters have arrived, or have nobody left to arrive at.
    pub(super) finished: Vec<WaitId>,
}

impl Post {
    pub(super) fn new(origin: Incarnation) -> Self {
        Self { origin, peers: BTreeMap::new(), inbox: VecDeque::new(), finished: Vec::new() }
    }

    /// The other origins.
    pub(super) fn peers(&self) -> impl Iterator<Item = Incarnation> {
        self.peers.keys().copied()
    }

    pub(super) fn node_of(&self, origin: Incarnation) -> Option<NodeId> {
        self.peers.get(&origin).map(|(node, _)| *node)
    }

    pub(super) fn origin_of(&self, node: NodeId) -> Option<Incarnation> {
        self.peers.iter().find(|(_, (known, _))| *known == node).map(|(origin, _)| *origin)
    }

    pub(super) fn open(&mut self, origin: Incarnation, node: NodeId) {
        self.peers.insert(origin, (node, Channel::new()));
    }

    pub(super) fn close(&mut self, origin: Incarnation) {
        self.finished.extend(self.peers.remove(&origin).into_iter().flat_map(|(_, it)| it.close()));
        self.inbox.retain(|(from, _)| *from != origin);
    }

    #[inline]
    pub(super) fn send(&mut self, to: Incarnation, letter: Letter) {
        self.send_awaited(to, letter, None);
    }

    #[inline]
    pub(super) fn send_awaited(&mut self, to: Incarnation, letter: Letter, part: Option<WaitId>) {
        if let Some((_, channel)) = self.peers.get_mut(&to) {
            return channel.send(&letter, part);
        }
        if to == self.origin {
            self.inbox.push_back((to, letter));
        }
        self.finished.extend(part);
    }

    pub(super) fn send_to_peers(&mut self, letter: &Letter) {
        self.peers.values_mut().for_each(|(_, channel)| channel.send(letter, None));
    }

    pub(super) fn send_to_all(&mut self, letter: Letter) {
        self.send_to_peers(&letter);
        self.inbox.push_back((self.origin, letter));
    }

    /// A packet from an origin that is not known yet is dropped, and sent again.
    pub(super) fn receive(&mut self, from: Incarnation, packet: Packet) {
        let Some((_, channel)) = self.peers.get_mut(&from) else { return };
        if let Some(letters) = channel.receive(packet, &mut self.finished) {
            self.inbox.extend(frame::items(&letters).map(|letter| (from, letter)));
        }
    }

    #[inline]
    pub(super) fn next_letter(&mut self) -> Option<(Incarnation, Letter)> {
        self.inbox.pop_front()
    }

    pub(super) fn has_work(&self) -> bool {
        !self.inbox.is_empty() || !self.finished.is_empty()
    }

    pub(super) fn tick(&mut self) {
        self.peers.values_mut().for_each(|(_, channel)| channel.tick());
    }

    /// The letters that are acknowledged here must have been handled.
    pub(super) fn transmit(&mut self, mut send: impl FnMut(NodeId, Item)) {
        for (to, (node, channel)) in &mut self.peers {
            channel.transmit(|packet| {
                send(*node, Item::Channel { from: self.origin, to: *to, packet })
            });
        }
    }
}
