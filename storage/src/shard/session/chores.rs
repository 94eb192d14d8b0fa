//! The sessions on which work is left for later slices. The shard's header stores these sets, and
//! `apply/chores.rs` works them off.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::ids::QueueId;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Chores {
    /// Their records still name a connection that has gone with its node.
    pub(crate) cut_off: BTreeSet<QueueId>,
    /// They have lost their connection, and have more jobs to give back.
    pub(crate) returning: BTreeSet<QueueId>,
    /// They have more messages to evict, to get back under their quota.
    pub(crate) overfull: BTreeSet<QueueId>,
}

impl Chores {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.cut_off.is_empty() && self.returning.is_empty() && self.overfull.is_empty()
    }

    pub(super) fn remove(&mut self, id: QueueId) {
        for set in [&mut self.cut_off, &mut self.returning, &mut self.overfull] {
            set.remove(&id);
        }
    }
}
