//! Repairs one shard in memory: first its checkpoint, then what its log adds to that.

mod checkpoint;
mod queues;
mod replay;

use std::sync::Arc;

use self::checkpoint::Mender;
use super::Shard;
use crate::disk::{Disk, Write};
use crate::{RepairReport, ShardId, StoreError, Timestamp, log};

/// A consistent shard that has not been written back.
pub(crate) struct Repaired {
    shard: Shard,
    report: RepairReport,
}

impl Repaired {
    pub(crate) fn load(id: ShardId, disk: Arc<dyn Disk>) -> Result<Self, StoreError> {
        let (tables, report, ids_hold) = Mender::mend(id, disk)?;
        let mut shard = Shard::read(&tables)?;
        shard.tables = tables;
        let mut repaired = Self { shard, report };
        repaired.replay(ids_hold)?;
        Ok(repaired)
    }

    /// Moves each shard's counters past the numbers that the others remember of it. Otherwise its
    /// next parcels would pass for repeats, and a new session could get the messages of a lost one.
    pub(crate) fn reconcile(shards: &mut [Self]) {
        let mut floors = vec![(0, 0); shards.len()];
        for outbox in shards.iter().map(|it| it.shard.outbox()) {
            for ((parcel, _), accepted) in floors.iter_mut().zip(&outbox.accepted) {
                *parcel = (*parcel).max(*accepted);
            }
            let targets = outbox.after(0).flat_map(|(_, parcel)| &parcel.targets);
            for (member, _) in targets.flat_map(|targets| &targets.members) {
                if let Some((_, session)) = floors.get_mut(member.shard.index()) {
                    *session = member.id.0.max(*session);
                }
            }
        }
        for (Self { shard, report }, (parcel, session)) in shards.iter_mut().zip(floors) {
            let header = &mut shard.header;
            if header.outbox.last < parcel || header.last_session.0 < session {
                header.outbox.last = header.outbox.last.max(parcel);
                header.last_session.0 = header.last_session.0.max(session);
                report.logs_with_gaps = 1;
            }
        }
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.shard.header.now
    }

    /// Adds a checkpoint to `batch` if anything was wrong.
    pub(crate) fn finish(mut self, batch: &mut Vec<Write>) -> RepairReport {
        if !self.report.is_clean() {
            self.shard.forget_received();
            self.shard.checkpoint(batch);
            batch.push(log::trim(self.shard.id(), self.shard.applied()));
        }
        self.report
    }
}

impl Shard {
    /// A packet id whose PUBREL was lost would swallow the next QoS 2 message that uses it.
    pub(crate) fn forget_received(&mut self) {
        for (id, session) in &mut self.sessions {
            session.inflight.received.clear();
            if !std::mem::replace(&mut session.dirty, true) {
                self.dirty.push(*id);
            }
        }
    }
}
