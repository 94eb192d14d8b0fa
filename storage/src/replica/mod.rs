//! One node's replica of a shard. It applies the committed log. While it leads, it also sends
//! notices, forwards the outbox, proposes timed commands and answers queries.
//!
//! The state machine itself is in `shard/`. Start at [`Replica::apply`], and see `leader` for all
//! that only a leader does.

mod backup_snapshots;
mod forwarder;
mod leader;
mod pressure;
mod ticker;
mod transfer;

use std::sync::Arc;

use self::backup_snapshots::BackupSnapshots;
use self::leader::{LeaderEffects, LeaderState};
use self::transfer::SnapshotTransfer;
pub use self::transfer::{Chunk, TransferError, wipe};
use crate::admin::Totals;
use crate::disk::{Disk, Durability, Family, Write};
use crate::error::StoreError;
use crate::ids::{Incarnation, LiveIncarnations, ShardId};
use crate::log;
use crate::log::{Batch, LogEntry};
use crate::notice::{DeliveryCursor, Notice, NoticeSink};
use crate::proposer::{LeaderTask, Proposer};
use crate::query::{Answer, Query, RetainedMatches};
use crate::request::Host;
use crate::route::RouteChange;
use crate::shard::{
    Effects, NoEffects, Shard, apply_command, begin_entry, check_read_access, end_entry,
    finish_entry, forget_incarnations, forget_received, full_queues, inspect, rejoin_backlogs,
    report_session, report_totals, start_from_backup,
};
use crate::time::Timestamp;

/// One log entry can weigh any amount if its messages fan out widely. At either of these limits the
/// shard is checkpointed in the middle of the entry.
const URGENT_CHECKPOINT_KEYS: usize = 40_000;

const URGENT_CHECKPOINT_WEIGHT: usize = 16 << 20;

pub struct Replica {
    shard: Shard,
    disk: Arc<dyn Disk>,
    durability: Durability,
    /// `None` while another replica leads.
    leader: Option<LeaderState>,
    transfer: Option<SnapshotTransfer>,
    /// For backups. `None` while another replica leads.
    snapshots: Option<BackupSnapshots>,
}

impl Replica {
    /// Reads the last checkpoint.
    pub fn load(
        id: ShardId,
        disk: Arc<dyn Disk>,
        durability: Durability,
    ) -> Result<Self, StoreError> {
        let shard = Shard::load(id, disk.clone())?;
        Ok(Self { shard, disk, durability, leader: None, transfer: None, snapshots: None })
    }

    /// Applies the stored log up to the entry `last`, or to its end. No notices are sent, because
    /// the connections that the log names are gone.
    pub fn replay(&mut self, last: u64) -> Result<(), StoreError> {
        while self.applied() < last {
            let values = log::read(
                &*self.disk,
                self.id(),
                self.applied() + 1..last.saturating_add(1),
                1 << 20,
            )?;
            if values.is_empty() {
                break;
            }
            for value in values {
                self.apply_with(LogEntry::decode(&value)?, &mut NoEffects)?;
            }
        }
        // What the replay has counted happened before this start.
        self.shard.sessions.counts.expired = 0;
        Ok(())
    }

    /// Applies the next entry of the log.
    pub fn apply(&mut self, entry: LogEntry, sink: &mut impl NoticeSink) -> Result<(), StoreError> {
        let Some(mut leader) = self.leader.take() else {
            return self.apply_with(entry, &mut NoEffects);
        };
        let applied = self.apply_with(entry, &mut LeaderEffects { leader: &mut leader, sink });
        leader.forwarder.acknowledge(self.shard.outbox(), sink);
        self.leader = Some(leader);
        applied
    }

    fn apply_with(
        &mut self,
        entry: LogEntry,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let done = begin_entry(&mut self.shard, entry.now, effects)?;
        if done > entry.commands.len() {
            return Err(StoreError::inconsistent(Family::Log, "an entry is too short"));
        }
        for command in entry.commands.into_iter().skip(done) {
            let last_cut = self.shard.last_cut;
            apply_command(&mut self.shard, command, effects)?;
            if self.shard.last_cut != last_cut {
                self.take_snapshot()?;
            } else if self.shard.context.tables.keys >= URGENT_CHECKPOINT_KEYS
                || self.shard.context.tables.weight >= URGENT_CHECKPOINT_WEIGHT
            {
                self.write_checkpoint(self.durability)?;
            }
        }
        finish_entry(&mut self.shard, effects)?;
        end_entry(&mut self.shard, entry.stored_len);
        Ok(())
    }

    fn write_checkpoint(&mut self, durability: Durability) -> Result<(), StoreError> {
        let mut writes = Vec::new();
        self.checkpoint(&mut writes);
        Ok(self.disk.write(&writes, durability)?)
    }

    /// Moves all that has changed to `writes`, which must be written before this is used again.
    /// The log is then needed only from the entry after [`Self::applied`].
    pub fn checkpoint(&mut self, writes: &mut Vec<Write>) {
        let start = writes.len();
        self.shard.checkpoint(writes);
        if let Some(transfer) = &mut self.transfer {
            transfer.follow(&writes[start..]);
        }
    }

    /// Forgets the cluster's nodes and their connections, and checkpoints.
    pub fn leave_cluster(&mut self, writes: &mut Vec<Write>) -> Result<(), StoreError> {
        forget_incarnations(&mut self.shard)?;
        forget_received(&mut self.shard);
        rejoin_backlogs(&mut self.shard)?;
        self.checkpoint(writes);
        Ok(())
    }

    /// Records in a batch which sessions may not read its messages, before it enters the log.
    pub fn check_read_access(&mut self, batch: &mut Batch, host: &mut impl Host) {
        if host.restricts_reading() {
            for publish in batch.commands.iter_mut().filter_map(|command| command.publish_mut()) {
                check_read_access(&mut self.shard, publish, host);
            }
        }
    }

    /// Shows `visit` all the routes that lead to this shard.
    pub fn routes(&self, mut visit: impl FnMut(RouteChange<'_>)) {
        let Shard { subscriptions, sessions, backlogs, context, .. } = &self.shard;
        subscriptions.routes(self.id(), sessions, &mut visit);
        backlogs.routes(context, &mut visit);
    }

    /// How many changes of route the shard has made.
    pub fn route_version(&self) -> u64 {
        self.shard.context.route_version
    }

    pub fn id(&self) -> ShardId {
        self.shard.id()
    }

    /// The index of the last entry that is wholly applied.
    pub fn applied(&self) -> u64 {
        self.shard.applied()
    }

    /// Whether it holds no session and no message.
    pub fn is_empty(&self) -> bool {
        self.shard.is_empty()
    }

    pub(crate) fn shard(&self) -> &Shard {
        &self.shard
    }

    pub(crate) fn sweep(&mut self) -> Result<bool, StoreError> {
        let context = &mut self.shard.context;
        context.queues.sweep(&mut context.tables)
    }

    /// Begins to lead. All that earlier leaders committed must have been applied.
    pub fn start_leading(&mut self) {
        self.leader = Some(LeaderState::default());
        self.snapshots.get_or_insert_default();
    }

    pub fn resign(&mut self) {
        (self.leader, self.snapshots) = (None, None);
    }

    /// The latest incarnations that any proposer has told the shard of. Its outbox entries may name
    /// those.
    pub fn live_incarnations(&self) -> &LiveIncarnations {
        &self.shard.incarnations.live
    }

    /// Continues the connections of a proposer where the previous leader left off.
    pub fn resume(
        &mut self,
        incarnation: Incarnation,
        cursors: Vec<DeliveryCursor>,
        sink: &mut impl NoticeSink,
    ) -> Result<(), StoreError> {
        let Some(leader) = &mut self.leader else { return Ok(()) };
        if self.snapshots.as_ref().is_some_and(|all| !all.is_empty()) {
            sink.send(incarnation, Notice::Cut(self.shard.last_cut));
        }
        leader.resume(&mut self.shard, incarnation, cursors, sink)
    }

    /// Proposes what is due by the clock. `is_housekeeping` is true about once a second.
    pub fn propose_due(
        &mut self,
        proposer: &mut Proposer,
        now: Timestamp,
        is_housekeeping: bool,
    ) -> Result<(), StoreError> {
        let Some(leader) = &mut self.leader else { return Ok(()) };
        if is_housekeeping {
            self.snapshots.iter_mut().for_each(|all| all.drop_idle(now));
            leader.report_overflows(&self.shard, &mut proposer.overflows, now);
        }
        leader.ticker.propose_due(&mut self.shard, proposer, now, is_housekeeping)
    }

    /// When [`Self::propose_due`] has to be called, apart from once a second.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.leader
            .as_ref()
            .filter(|leader| !leader.ticker.is_ticking)
            .and_then(|_| self.shard.deadline())
    }

    /// Proposes the new entries of the outbox to their targets.
    pub fn forward(&mut self, proposer: &mut Proposer, host: &mut impl Host) {
        if let Some(leader) = &mut self.leader {
            leader.forwarder.forward(&self.shard, proposer, host);
        }
    }

    /// Takes an [`Output::Done`](crate::proposer::Output::Done). Returns what the proposers are to
    /// be told.
    pub fn on_done(
        &mut self,
        task: LeaderTask,
        proposer: &mut Proposer,
    ) -> Vec<(Incarnation, Notice)> {
        let Some(leader) = &mut self.leader else { return Vec::new() };
        leader.ticker.is_ticking &= task != LeaderTask::Tick;
        leader.forwarder.on_done(&self.shard, task, proposer)
    }

    /// Tells the proposers when a queue begins or ceases to refuse publishes.
    #[inline]
    pub fn watch_queues(&mut self, is_housekeeping: bool, sink: &mut impl NoticeSink) {
        if let Some(leader) = &mut self.leader {
            leader.pressure.watch(&self.shard, is_housekeeping, sink);
        }
    }

    pub fn answer(
        &mut self,
        query: Query,
        now: Timestamp,
        host: &mut impl Host,
    ) -> Result<Answer, StoreError> {
        let shard = &mut self.shard;
        Ok(match query {
            Query::Session(client_id) => Answer::Session(report_session(shard, &client_id, now)?),
            Query::Inspect(inspection) => Answer::Inspect(inspect(shard, *inspection, now)?),
            Query::Totals => {
                let large = self.leader.as_ref().map(|it| it.pressure.large_queues(shard));
                Answer::Totals(Totals {
                    large_queues: large.unwrap_or_default(),
                    ..report_totals(shard)
                })
            }
            Query::Retained(pattern, from, spent) => {
                let mut page = RetainedMatches { messages: Vec::new(), spent };
                let rest =
                    shard.retained.gather(&shard.context, &pattern, &from, now, &mut page)?;
                Answer::Retained(page, rest)
            }
            Query::QueueEnd(handle) => Answer::QueueEnd(shard.sessions.queue_end(handle)),
            Query::Full(mut publish) => {
                if host.restricts_reading() {
                    check_read_access(shard, &mut publish, host);
                }
                Answer::Full(full_queues(shard, &publish))
            }
            Query::Received(handle, id) => {
                Answer::Received(shard.sessions.has_received(handle, id))
            }
            Query::Snapshot(cut, from) => {
                let mut none = BackupSnapshots::default();
                let snapshots = self.snapshots.as_mut().unwrap_or(&mut none);
                Answer::Snapshot(snapshots.read(shard.id(), cut, from, now))
            }
            Query::Echo => Answer::Echo,
            Query::OutboxTargets { client_id, shards } => {
                Answer::OutboxTargets(shard.outbox().targets_of(&client_id, shards))
            }
        })
    }

    /// Begins a snapshot transfer, or goes on with it. No checkpoint may be waiting to be written.
    pub fn next_chunk(&mut self) -> Result<Chunk, TransferError> {
        let mut transfer = self.transfer.take().unwrap_or_else(|| SnapshotTransfer::new(self.id()));
        let mut chunk = transfer.next_chunk(&*self.disk)?;
        if chunk.is_last {
            let mut checkpoint = Vec::new();
            self.checkpoint(&mut checkpoint);
            self.disk.write(&checkpoint, self.durability).map_err(StoreError::from)?;
            chunk.writes.append(&mut checkpoint);
        } else {
            self.transfer = Some(transfer);
        }
        Ok(chunk)
    }

    pub fn stop_transfer(&mut self) {
        self.transfer = None;
    }

    /// Keeps the shard as it stands for a backup, if this replica leads.
    #[cold]
    fn take_snapshot(&mut self) -> Result<(), StoreError> {
        if self.snapshots.is_none() {
            return Ok(());
        }
        // The log holds all of it too, so it needs no sync.
        self.write_checkpoint(Durability::Os)?;
        self.snapshots.get_or_insert_default().take(&self.shard, &*self.disk)
    }

    /// Makes a shard that was loaded from a backup fit to start at `now`.
    pub(crate) fn start_from_backup(&mut self, now: Timestamp) -> Result<(), StoreError> {
        start_from_backup(&mut self.shard, now)?;
        self.write_checkpoint(self.durability)
    }
}
