//! Takes each proposer's batches once and in order, however often a change of leader repeats them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::effects::Effects;
use crate::ids::{Incarnation, LiveIncarnations, ProposerId};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Incarnations {
    pub(crate) live: LiveIncarnations,
    /// The last batch of each proposer whose incarnation has not ended.
    last_batches: BTreeMap<ProposerId, u64>,
    /// Whose batch is being applied.
    pub(crate) current: Incarnation,
    is_skipping: bool,
}

impl Incarnations {
    pub(crate) fn begin(&mut self, proposer: ProposerId, batch: u64, effects: &mut impl Effects) {
        let incarnation = proposer.incarnation();
        self.current = incarnation;
        // A node that is alone repeats nothing, and counts from 1 at each start.
        let is_alone = incarnation == Incarnation::ALONE;
        self.is_skipping = !is_alone
            && (self.live.has_ended(incarnation) || batch != self.last_batch(proposer) + 1);
        if !self.is_skipping {
            self.last_batches.extend((!is_alone).then_some((proposer, batch)));
            effects.accepted(proposer, batch);
        }
    }

    #[inline]
    pub(super) fn is_skipping(&self) -> bool {
        self.is_skipping
    }

    pub(crate) fn last_batch(&self, proposer: ProposerId) -> u64 {
        self.last_batches.get(&proposer).copied().unwrap_or(0)
    }

    /// Takes a list of live incarnations, unless a later one is known. Returns whether some
    /// connections may belong to an incarnation that has now ended.
    pub(crate) fn update(&mut self, live: &LiveIncarnations) -> bool {
        if live.version <= self.live.version {
            return false;
        }
        let (before, is_first) = (self.last_batches.len(), self.live.version == 0);
        self.last_batches.retain(|proposer, _| !live.has_ended(proposer.incarnation()));
        self.live = live.clone();
        is_first || self.last_batches.len() < before
    }
}
