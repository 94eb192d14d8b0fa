//! Proposes the commands that are due by the clock, one at a time.

use crate::error::StoreError;
use crate::log::{Command, DownShards, Timer};
use crate::proposer::{LeaderTask, Proposer, Urgency, Waiter};
use crate::shard::{Shard, TIMERS_PER_COMMAND, due_limits};
use crate::time::Timestamp;

#[derive(Default)]
pub(crate) struct Ticker {
    /// Whether a `Tick` has been proposed and is not applied yet.
    pub(super) is_ticking: bool,
    /// Whether more messages may have expired than the last `Tick` has named.
    has_more_timers: bool,
    /// Whether the limits of groups and streams are to be looked at.
    are_limits_due: bool,
}

impl Ticker {
    pub(crate) fn propose_due(
        &mut self,
        shard: &mut Shard,
        proposer: &mut Proposer,
        now: Timestamp,
        is_housekeeping: bool,
    ) -> Result<(), StoreError> {
        if is_housekeeping {
            (self.has_more_timers, self.are_limits_due) = (true, true);
            note_down_shards(shard, proposer);
        }
        if self.is_ticking {
            return Ok(());
        }
        let mut due = Vec::new();
        if self.has_more_timers {
            due = shard.context.timers.due(&shard.context.tables, now)?;
            self.has_more_timers =
                due.len() == TIMERS_PER_COMMAND && !shard.outbox().is_congested();
        }
        if std::mem::take(&mut self.are_limits_due) {
            due.extend(due_limits(shard, now));
        }
        if !due.is_empty() || shard.deadline().is_some_and(|at| at <= now) {
            self.tick(shard, proposer, due);
        }
        Ok(())
    }

    /// Goes on with what earlier commands have left unfinished, and begins nothing by the clock.
    pub(super) fn propose_unfinished(&mut self, shard: &Shard, proposer: &mut Proposer) {
        if !self.is_ticking && shard.has_unfinished_work() {
            self.tick(shard, proposer, Vec::new());
        }
    }

    /// When it has something to propose, apart from once a second.
    pub(super) fn deadline(&self, shard: &Shard) -> Option<Timestamp> {
        match self {
            Self { is_ticking: true, .. } => None,
            Self { has_more_timers: true, .. } => Some(Timestamp::default()),
            Self { .. } => shard.deadline(),
        }
    }

    fn tick(&mut self, shard: &Shard, proposer: &mut Proposer, due: Vec<Timer>) {
        self.is_ticking = true;
        let (id, (pipeline, _)) = (shard.id(), proposer.for_leader());
        pipeline.propose_then(id, Command::Tick(due), Waiter::LeaderTask(id, LeaderTask::Tick));
    }
}

/// Tells the outbox which shards are down, if it is full or has an older answer.
fn note_down_shards(shard: &Shard, proposer: &mut Proposer) {
    let (outbox, shards) = (shard.outbox(), proposer.down());
    let of = proposer.for_leader().0.batcher.shards() as u8;
    let down = (!shards.is_empty()).then_some(DownShards { shards, of });
    if down != outbox.down() && (outbox.down().is_some() || outbox.is_full()) {
        proposer.propose(shard.id(), Command::SetDown(down), Urgency::Now);
    }
}
