//! Marks one moment in the logs of all shards, without stopping any of them.
//!
//! Shards that were copied at unrelated moments would disagree on the outbox entries between them:
//! an outbox could have let go of one that its target does not hold yet. So this follows Chandy and
//! Lamport. A leader that applies a cut tells all proposers before it says anything else, and a
//! proposer that hears of a cut proposes it to all shards before anything else. Shards affect each
//! other only through proposers, so nothing from after one shard's cut can reach another before its
//! own.

use super::batcher::Urgency;
use super::pipeline::Pipeline;
use super::waiter::{WaitId, Waiter};
use crate::ids::Cut;
use crate::log::Command;
use crate::request::Reply;
use crate::time::Timestamp;

#[derive(Default)]
pub(crate) struct Cuts {
    last: Cut,
}

impl Cuts {
    pub(crate) fn begin(&mut self, pipeline: &mut Pipeline, reply: Reply<(Cut, u8)>) -> WaitId {
        let at = pipeline.batcher.now.max(Timestamp(self.last.at.0 + 1));
        let cut = Cut { at, by: pipeline.batcher.id };
        self.pass_on(pipeline, cut);
        let wait = pipeline.waits.begin(Waiter::Cut(Box::new(cut), reply));
        for shard in pipeline.batcher.shard_ids() {
            pipeline.await_latest(shard, wait);
        }
        wait
    }

    pub(super) fn pass_on(&mut self, pipeline: &mut Pipeline, cut: Cut) {
        if self.last < cut {
            self.last = cut;
            pipeline
                .batcher
                .shard_ids()
                .for_each(|shard| pipeline.batcher.propose(shard, Command::Cut(cut), Urgency::Now));
        }
    }
}
