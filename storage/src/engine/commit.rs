//! One commit: write every shard's commands in one batch, apply them, forward, answer.

use std::time::Duration;

use super::{Engine, Haste};
use crate::disk::{Disk, Durability, Family, Write};
use crate::format::{CLOCK_KEY, encode};
use crate::log::LogEntry;
use crate::shard::{Command, Effects, Shard, Stamp};
use crate::{Host, Reading, ShardId, StoreError, Targets};

/// A shard is checkpointed at this weight. Most messages are acknowledged well before, and so
/// never get a key of their own.
const SHARD_CHECKPOINT_WEIGHT: usize = 2 << 20;

/// Past this sum over all shards, the heaviest are checkpointed.
const TOTAL_CHECKPOINT_WEIGHT: usize = 12 << 20;

/// One log entry can weigh any amount if its messages fan out widely. At this weight a shard
/// does not wait for the entry's end.
const URGENT_CHECKPOINT_WEIGHT: usize = 4 << 20;

/// No change waits longer than this for its checkpoint.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(3);

impl<H: Host> Engine<H> {
    pub(super) fn commit(&mut self, time: Reading) -> Result<(), StoreError> {
        (self.batch.due, self.batch.bytes) = (None, 0);
        self.batch.detoured.clear();
        let mut writes = Vec::new();
        self.checkpoint(time, &mut writes);
        let mut entries = Vec::new();
        for lane in &mut self.lanes {
            let (id, applied) = (lane.shard.id(), lane.shard.applied());
            if let Some((write, entry)) = lane.proposals.seal(id, applied, time.now) {
                writes.push(write);
                entries.push((id, entry));
            }
        }
        writes.push(Write::Put {
            family: Family::Meta,
            key: CLOCK_KEY.into(),
            value: encode(&time),
        });
        // Answers that need no commit do not wait for this one.
        self.outside.host.flush();
        self.disk.write(&writes, self.durability)?;
        drop(writes);
        self.last_commit = time;

        for (id, entry) in entries {
            let shard = &mut self.lanes[id.index()].shard;
            apply(shard, entry, &*self.disk, self.durability, &mut self.outside)?;
            self.next_checkpoint.get_or_insert(time.now.after(CHECKPOINT_INTERVAL));
        }
        while let Some((origin, number)) = self.batch.confirmations.pop() {
            self.propose(origin, Command::Forwarded(number), Haste::Linger);
        }
        self.shard_ids().for_each(|origin| self.forward(origin));
        self.answer_waiters()
    }

    /// Adds the checkpoints that are due to `writes`, where they share the log's sync.
    fn checkpoint(&mut self, time: Reading, writes: &mut Vec<Write>) {
        let all = self.next_checkpoint.take_if(|at| *at <= time.now).is_some();
        loop {
            let total: usize = self.lanes.iter().map(|lane| lane.shard.weight()).sum();
            let shards = self.lanes.iter_mut().map(|lane| &mut lane.shard);
            let Some(heaviest) = shards.max_by_key(|shard| shard.weight()) else { return };
            let is_due = heaviest.weight() >= SHARD_CHECKPOINT_WEIGHT
                || total >= TOTAL_CHECKPOINT_WEIGHT
                || (all && total > 0);
            if !is_due {
                return;
            }
            heaviest.checkpoint(writes);
        }
    }

    /// Proposes the new parcels of an outbox to their targets, ahead of any later request.
    pub(super) fn forward(&mut self, origin: ShardId) {
        let mut last = None;
        loop {
            let lane = &mut self.lanes[origin.index()];
            let Some((number, parcel)) = lane.shard.outbox().after(lane.forwarded).next().cloned()
            else {
                break;
            };
            (lane.forwarded, last) = (number, Some(number));
            let targets = parcel.targets.unwrap_or_else(|| {
                let (host, will) = (&mut self.outside.host, &parcel.message);
                let is_allowed = parcel.author.is_none_or(|it| host.allows_will(&it, will.topic()));
                let targets = if is_allowed { host.publish_will(will) } else { Targets::default() };
                self.propose(
                    origin,
                    Command::Routed(number, Box::new(targets.clone())),
                    Haste::Now,
                );
                targets
            });
            for (target, share) in targets.shares(&parcel.message, self.lanes.len()) {
                let previous = &mut self.lanes[origin.index()].forwarded_to[target.index()];
                let stamp = Stamp { origin, number, after: std::mem::replace(previous, number) };
                let share = self.screen(target, share);
                self.propose(target, Command::Forward(stamp, share), Haste::Now);
            }
        }
        if let Some(last) = last {
            self.batch.confirmations.push((origin, last));
            self.hurry();
        }
    }

    fn answer_waiters(&mut self) -> Result<(), StoreError> {
        let mut waiters = std::mem::take(&mut self.batch.waiters);
        let mut thorough = std::mem::take(&mut self.batch.thorough_waiters);
        thorough.append(&mut self.outside.connected);
        waiters.drain(..).try_for_each(|waiter| self.answer(waiter))?;
        if self.batch.confirmations.is_empty() {
            thorough.drain(..).try_for_each(|waiter| self.answer(waiter))?;
        }
        (self.batch.waiters, self.batch.thorough_waiters) = (thorough, waiters);
        Ok(())
    }
}

/// Applies the commands of a committed entry that `shard` has not applied yet.
pub(super) fn apply(
    shard: &mut Shard,
    entry: LogEntry,
    disk: &dyn Disk,
    durability: Durability,
    effects: &mut impl Effects,
) -> Result<(), StoreError> {
    let done = (shard.applied() + 1)
        .checked_sub(entry.first_index)
        .ok_or_else(|| StoreError::inconsistent(Family::Log, "entries are missing"))?;
    shard.advance(entry.now, effects);
    for command in entry.commands.into_iter().skip(done as usize) {
        shard.apply(command, effects)?;
        if shard.weight() >= URGENT_CHECKPOINT_WEIGHT {
            let mut writes = Vec::new();
            shard.checkpoint(&mut writes);
            disk.write(&writes, durability)?;
        }
    }
    shard.add_weight(entry.stored_len);
    Ok(())
}
