//! What nodes send each other: a byte that names the plane, an envelope, and then items.
//!
//! The network may lose frames, and frames of different priority overtake each other.

use keelmq_storage::encoding::Encoded;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ids::{Address, ClusterId, NodeId};
use crate::witness::Stamp;

pub trait Network {
    fn send(&mut self, to: &Address, priority: Priority, frame: Encoded);
}

/// Each priority has its own TCP connection, so that a heartbeat never waits behind messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    Urgent,
    Bulk,
}

/// Which part of a node a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plane {
    Control = 0,
    Data = 1,
    Rpc = 2,
}

impl Plane {
    pub fn of(frame: &[u8]) -> Option<Self> {
        [Self::Control, Self::Data, Self::Rpc]
            .into_iter()
            .find(|plane| frame.first() == Some(&(*plane as u8)))
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Envelope {
    /// `None` until the sender belongs to a cluster.
    pub(crate) cluster: Option<ClusterId>,
    pub(crate) from: NodeId,
    /// `None` if any node at the address may take the frame. An address can pass to another node.
    pub(crate) to: Option<NodeId>,
    /// `None` between brokers, which vouch for nothing.
    pub(crate) stamp: Option<Stamp>,
}

impl Envelope {
    /// A frame with no items yet.
    pub(crate) fn begin(self, plane: Plane) -> Vec<u8> {
        let mut frame = vec![plane as u8];
        append(&self, &mut frame);
        frame
    }

    /// Splits a frame into its envelope and its items.
    pub(crate) fn open(frame: &[u8]) -> Option<(Self, &[u8])> {
        postcard::take_from_bytes(frame.get(1..)?).ok()
    }
}

pub(crate) fn append(item: &impl Serialize, bytes: &mut Vec<u8>) {
    postcard::to_io(item, bytes).expect("a Vec takes any write, and every length is known");
}

pub(crate) fn encode(item: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    append(item, &mut bytes);
    bytes
}

/// The items up to the first that cannot be decoded.
pub(crate) fn items<T: DeserializeOwned>(mut bytes: &[u8]) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || {
        if bytes.is_empty() {
            return None;
        }
        let taken = postcard::take_from_bytes(bytes);
        let (item, rest) = taken.inspect_err(|error| tracing::error!(%error, "bad frame")).ok()?;
        bytes = rest;
        Some(item)
    })
}
