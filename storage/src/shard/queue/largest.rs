//! Tracks a shard's largest queues, so that nobody has to walk the sessions to find them.

use std::collections::BTreeSet;

use crate::ids::QueueId;

/// A smaller queue is never called large, and is not ranked.
const MIN_RANKED_BYTES: u64 = 1 << 20;

/// The queues, sorted by the power of two that their size has reached, so that most changes of size
/// leave the order alone.
#[derive(Default)]
pub(crate) struct Largest(BTreeSet<(u32, QueueId)>);

impl Largest {
    #[inline]
    pub(crate) fn resize(&mut self, id: QueueId, from_bytes: u64, to_bytes: u64) {
        if from_bytes | to_bytes >= MIN_RANKED_BYTES {
            self.rank(id, from_bytes, to_bytes);
        }
    }

    fn rank(&mut self, id: QueueId, from_bytes: u64, to_bytes: u64) {
        let rank = |bytes: u64| (bytes >= MIN_RANKED_BYTES).then(|| (bytes.ilog2(), id));
        let (old, new) = (rank(from_bytes), rank(to_bytes));
        if old != new {
            old.iter().for_each(|old| _ = self.0.remove(old));
            self.0.extend(new);
        }
    }

    /// Roughly from the largest down.
    #[inline]
    pub(crate) fn ids(&self) -> impl Iterator<Item = QueueId> {
        self.0.iter().rev().map(|(_, id)| *id)
    }
}
