//! The packet ids of a session's QoS 2 publishes that await their PUBREL.

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};

use keelmq_protocol::PacketId;

/// A set that takes one word until it is changed, since most clients never publish at QoS 2.
#[derive(Debug, Default)]
#[expect(clippy::box_collection, reason = "the set itself takes three words")]
pub(crate) struct ReceivedIds(Option<Box<BTreeSet<PacketId>>>);

impl From<BTreeSet<PacketId>> for ReceivedIds {
    fn from(ids: BTreeSet<PacketId>) -> Self {
        Self((!ids.is_empty()).then(|| Box::new(ids)))
    }
}

impl Deref for ReceivedIds {
    type Target = BTreeSet<PacketId>;

    fn deref(&self) -> &Self::Target {
        static NONE: BTreeSet<PacketId> = BTreeSet::new();
        self.0.as_deref().unwrap_or(&NONE)
    }
}

impl DerefMut for ReceivedIds {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.0.get_or_insert_default()
    }
}
