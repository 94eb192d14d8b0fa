//! Repairs one shard in memory: first its checkpoint, then what its log adds to that.

mod checkpoint;
mod queues;
mod replay;

use std::sync::Arc;

use self::checkpoint::Mender;
use super::{Shard, Unheard};
use crate::disk::{Disk, Write};
use crate::{RepairReport, ShardId, StoreError, Timestamp, log};

/// A consistent shard that has not been written back.
pub(crate) struct Repaired {
    shard: Shard,
    report: RepairReport,
    /// Whether this or any other shard was found wanting.
    is_unsettled: bool,
}

impl Repaired {
    pub(crate) fn load(id: ShardId, disk: Arc<dyn Disk>) -> Result<Self, StoreError> {
        let (tables, report, ids_hold) = Mender::mend(id, disk)?;
        let mut shard = Shard::read(&tables)?;
        shard.tables = tables;
        let mut repaired = Self { shard, report, is_unsettled: false };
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
            let parcels = outbox.after(0).filter_map(|(_, item)| item.parcel());
            for backlog in parcels.flat_map(|it| &it.targets).flat_map(|it| &it.backlogs) {
                if let Some((_, session)) = floors.get_mut(backlog.shard.index()) {
                    *session = backlog.id.0.max(*session);
                }
            }
        }
        for (Self { shard, report, .. }, (parcel, session)) in shards.iter_mut().zip(floors) {
            let header = &mut shard.header;
            if header.outbox.last < parcel || header.last_session.0 < session {
                header.outbox.last = header.outbox.last.max(parcel);
                header.last_session.0 = header.last_session.0.max(session);
                report.logs_with_gaps = 1;
            }
        }
        let is_unsettled = shards.iter().any(|it| !it.report.is_clean());
        shards.iter_mut().for_each(|it| it.is_unsettled = is_unsettled);
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.shard.header.now
    }

    /// Adds a checkpoint to `batch` if anything was wrong.
    pub(crate) fn finish(mut self, batch: &mut Vec<Write>) -> Result<RepairReport, StoreError> {
        if !self.report.is_clean() {
            self.shard.forget_received();
        }
        if self.is_unsettled {
            self.shard.reseat(&mut Unheard)?;
            self.shard.checkpoint(batch);
            batch.push(log::trim(self.shard.id(), self.shard.applied()));
        }
        Ok(self.report)
    }
}

impl Shard {
    /// A packet id whose PUBREL was lost would swallow the next QoS 2 message that uses it.
    pub(crate) fn forget_received(&mut self) {
        for (id, session) in &mut self.sessions {
            session.inflight.received.clear();
            if !std::mem::replace(&mut session.inflight.dirty, true) {
                self.dirty.push(*id);
            }
        }
    }
}
