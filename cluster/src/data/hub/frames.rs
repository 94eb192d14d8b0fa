//! Gathers items into one frame for each peer and priority.

use std::collections::BTreeMap;

use keelmq_storage::encoding::Encoder;

use crate::data::message::FrameItem;
use crate::frame::{Envelope, Network, Plane, Priority};
use crate::ids::NodeId;
use crate::view::View;

/// A frame takes no further item at this size.
const FRAME_BYTES: usize = 1 << 20;

pub(super) struct FrameBuffers<N> {
    network: N,
    from: NodeId,
    /// The frames that are being filled.
    filling: BTreeMap<(NodeId, Priority), Encoder>,
}

impl<N: Network> FrameBuffers<N> {
    pub(super) fn new(network: N, from: NodeId) -> Self {
        Self { network, from, filling: BTreeMap::new() }
    }

    pub(super) fn add(&mut self, to: NodeId, item: &FrameItem, view: &View) {
        let priority = match item {
            FrameItem::Raft(_, message) => message.priority(),
            FrameItem::Channel { .. } => Priority::Bulk,
        };
        let envelope = Envelope { cluster: Some(view.cluster), from: self.from, to: Some(to) };
        let filling = self
            .filling
            .entry((to, priority))
            .or_insert_with(|| Encoder::after(envelope.begin(Plane::Data)));
        filling.push(item);
        if filling.weight() >= FRAME_BYTES {
            self.send(view);
        }
    }

    pub(super) fn send(&mut self, view: &View) {
        for ((to, priority), mut frame) in std::mem::take(&mut self.filling) {
            if let Some(address) = view.addresses.get(&to) {
                self.network.send(address, priority, frame.finish());
            }
        }
    }
}
