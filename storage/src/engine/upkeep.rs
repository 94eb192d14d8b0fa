//! The work that no request asks for: wills, expiry, and giving back disk space.

use std::time::Duration;

use super::{Engine, Haste};
use crate::shard::{Command, TIMERS_PER_COMMAND};
use crate::{Host, Reading, StoreError};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

impl<H: Host> Engine<H> {
    pub(super) fn upkeep(&mut self, time: Reading) -> Result<(), StoreError> {
        let now = time.now;
        for id in self.shard_ids() {
            if self.shard(id).deadline().is_some_and(|at| at <= now) {
                self.propose(id, Command::Tick, Haste::Now);
            }
        }
        if now < self.next_upkeep {
            return Ok(());
        }
        // Each round does a bounded share, and the next follows at once while there is more.
        let mut more = false;
        for id in self.shard_ids() {
            let shard = &mut self.lanes[id.index()].shard;
            more |= shard.sweep()?;
            let due = shard.due_timers(now)?;
            if !due.is_empty() {
                more |= due.len() == TIMERS_PER_COMMAND;
                self.propose(id, Command::Expire(due), Haste::Now);
            }
        }
        self.next_upkeep = if more { now } else { now.after(UPKEEP_INTERVAL) };

        let changed = self.lanes.iter().any(|lane| lane.shard.weight() > 0);
        let is_low = self.disk.is_low_on_space();
        if changed && (is_low || self.next_checkpoint.is_none_or(|at| at <= now)) {
            self.next_checkpoint = Some(now);
            self.hurry();
        }
        // Unless a step of the wall clock is stored, the next start takes it for downtime.
        if more || time.has_stepped_since(self.last_commit) {
            self.hurry();
        }
        if !more && (is_low || now.since(self.last_commit.now) >= UPKEEP_INTERVAL / 2) {
            self.disk.reclaim();
        }
        Ok(())
    }
}
