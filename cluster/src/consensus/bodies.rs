//! Keeps the large messages of entries while `raft` has those, since its entries hold only bytes.

use std::collections::BTreeMap;

use keelmq_storage::encoding::Encoded;
use keelmq_storage::message::Message;
use raft::eraftpb::Entry;

use super::message::{entry, value_of};

/// By index and term, which name one entry in all the logs of a group.
#[derive(Default)]
pub(super) struct Bodies(BTreeMap<(u64, u64), Vec<Message>>);

impl Bodies {
    /// Makes an entry for `raft`, and keeps its bodies.
    pub(super) fn split(
        &mut self,
        index: u64,
        term: u64,
        Encoded { bytes, bodies }: Encoded,
    ) -> Entry {
        if !bodies.is_empty() {
            self.0.insert((index, term), bodies);
        }
        entry(index, term, bytes)
    }

    /// The whole of an entry that `raft` has handed back.
    pub(super) fn join(&self, entry: &Entry) -> Encoded {
        let bodies = self.0.get(&(entry.index, entry.term)).cloned().unwrap_or_default();
        Encoded { bytes: value_of(entry), bodies }
    }
}
