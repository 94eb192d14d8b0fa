//! Marks one moment in the logs of all shards, without stopping any of them.
//!
//! Shards that were copied at unrelated moments would disagree on the parcels between them: an
//! outbox could have let go of one that its target does not hold yet. So this follows Chandy and
//! Lamport. A leader that applies a cut tells all desks before it says anything else, and a desk
//! that hears of a cut puts it in all its lanes before anything else. Shards affect each other only
//! through desks, so nothing from after one shard's cut can reach another before its own.

use serde::{Deserialize, Serialize};

use super::{Desk, Haste, Waiter};
use crate::shard::Command;
use crate::{Host, Origin, Reply, Timestamp};

/// Shards and desks take only a cut that is later than the last one that they know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cut {
    pub(crate) at: Timestamp,
    by: Origin,
}

impl Desk {
    pub(super) fn begin_cut(&mut self, reply: Reply<(Cut, u8)>, host: &mut impl Host) {
        let cut = Cut { at: self.now.max(Timestamp(self.last_cut.at.0 + 1)), by: self.origin };
        self.pass_on(cut);
        let part = self.begin(Waiter::Cut(Box::new(cut), reply));
        for shard in self.shard_ids() {
            self.await_applied(shard, self.latest_batch(shard), part);
        }
        self.finish(part, host);
    }

    pub(super) fn pass_on(&mut self, cut: Cut) {
        if self.last_cut < cut {
            self.last_cut = cut;
            self.shard_ids().for_each(|shard| self.propose(shard, Command::Cut(cut), Haste::Now));
        }
    }
}
