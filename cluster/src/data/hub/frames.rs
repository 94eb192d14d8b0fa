//! Gathers items into one frame for each peer and priority.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelmq_storage::encoding::Encoder;

use crate::data::message::FrameItem;
use crate::frame::{Envelope, Network, Plane, Priority};
use crate::ids::NodeId;
use crate::view::View;
use crate::witness::Witness;

/// A frame takes no further item at this size.
const FRAME_BYTES: usize = 1 << 20;

pub(super) struct FrameBuffers<N> {
    network: N,
    witness: Arc<Witness>,
    /// The frames that are being filled.
    filling: BTreeMap<(NodeId, Priority), Encoder>,
}

impl<N: Network> FrameBuffers<N> {
    pub(super) fn new(network: N, witness: Arc<Witness>) -> Self {
        Self { network, witness, filling: BTreeMap::new() }
    }

    pub(super) fn add(&mut self, to: NodeId, item: &FrameItem, view: &View) {
        let priority = match item {
            FrameItem::Raft(_, message) => message.priority(),
            FrameItem::Channel { .. } => Priority::Bulk,
        };
        let (from, stamp) = (self.witness.id, Some(self.witness.stamp()));
        let envelope = Envelope { cluster: Some(view.cluster), from, to: Some(to), stamp };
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
            if let Some(address) = view.addresses.get(&to).filter(|_| !self.witness.is_exposed()) {
                self.network.send(address, priority, frame.finish());
            }
        }
    }
}
