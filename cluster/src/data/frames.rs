//! Gathers items into one frame for each peer and urgency.

use std::collections::BTreeMap;

use super::letter::Item;
use crate::control::View;
use crate::frame::{self, Envelope, Plane};
use crate::{Network, NodeId, Urgency};

/// A frame takes no further item at this size.
const FRAME_BYTES: usize = 1 << 20;

pub(super) struct Frames<N> {
    network: N,
    from: NodeId,
    /// Those that are being filled.
    drafts: BTreeMap<(NodeId, Urgency), Vec<u8>>,
}

impl<N: Network> Frames<N> {
    pub(super) fn new(network: N, from: NodeId) -> Self {
        Self { network, from, drafts: BTreeMap::new() }
    }

    pub(super) fn add(&mut self, to: NodeId, item: &Item, view: &View) {
        let urgency = match item {
            Item::Raft(_, message) => message.urgency(),
            Item::Channel { .. } => Urgency::Bulk,
        };
        let envelope = Envelope { cluster: Some(view.cluster), from: self.from, to: Some(to) };
        let draft = self.drafts.entry((to, urgency)).or_insert_with(|| envelope.begin(Plane::Data));
        frame::append(item, draft);
        if draft.len() >= FRAME_BYTES {
            self.send(view);
        }
    }

    pub(super) fn send(&mut self, view: &View) {
        for ((to, urgency), frame) in std::mem::take(&mut self.drafts) {
            if let Some(address) = view.addresses.get(&to) {
                self.network.send(address, urgency, frame);
            }
        }
    }
}
