//! All that a node stores: its journal and its checkpoints, each with a writer.

use std::ops::Deref;
use std::sync::Arc;
use std::task::Waker;

use super::checkpoint_writer::CheckpointWriter;
use super::journal_writer::{Appended, JournalWriter};
use super::space::ReplicaSpace;
use crate::disk::{Disk, Family, Retry, RetryingDisk};
use crate::error::StoreError;
use crate::folder::Opened;
use crate::format::{SYNC_POINT_KEY, decode};
use crate::journal::Journal;
use crate::time::ClockReading;

/// Clones share the same files. It needs no threads: flushing a writer does its work on the spot.
#[derive(Clone)]
pub struct Storage(Arc<Parts>);

pub struct Parts {
    /// The checkpoints, as far as they are written.
    pub disk: Arc<dyn Disk>,
    pub journal: Arc<JournalWriter>,
    pub checkpoints: CheckpointWriter,
    pub replica_space: ReplicaSpace,
    pub(super) retry: Arc<Retry>,
}

/// What the writers had been given at some moment.
#[derive(Clone, Copy, Default)]
pub struct Workload {
    appended: Appended,
    checkpoint_writes: u64,
}

impl Storage {
    pub fn new(disk: Arc<dyn Disk>, journal: Journal, retry: Retry) -> Self {
        let retry = Arc::new(retry);
        let disk: Arc<dyn Disk> = Arc::new(RetryingDisk::new(disk, retry.clone()));
        let journal = Arc::new(JournalWriter::new(journal, disk.clone(), retry.clone()));
        let checkpoints = CheckpointWriter::new(disk.clone(), journal.clone());
        let replica_space = ReplicaSpace::default();
        Self(Arc::new(Parts { disk, journal, checkpoints, replica_space, retry }))
    }

    pub fn of(Opened { journal, disk }: Opened, retry: Retry) -> Self {
        Self::new(Arc::new(disk), journal, retry)
    }

    /// Fails if the journal has been put back to an earlier state, and the checkpoints have not.
    pub fn check_journal_age(&self) -> Result<(), StoreError> {
        let Some(point) = self.disk.get(Family::Meta, SYNC_POINT_KEY)? else { return Ok(()) };
        Ok(self.journal.check_reaches(decode(Family::Meta, &point)?)?)
    }

    /// Whether a writer is so far behind that the logs must take no new entries for now.
    pub fn is_congested(&self) -> bool {
        self.journal.is_congested() || self.checkpoints.is_congested()
    }

    /// Returns whether it is congested. If so, the lane with this `waker` is woken when that may be
    /// over. The checkpoint writer wakes all lanes after each write anyway.
    pub fn wake_when_relieved(&self, waker: &Waker, time: ClockReading) -> bool {
        if self.journal.is_congested() {
            let waker = waker.clone();
            self.journal.commit(true, time, || waker.wake());
            return true;
        }
        self.checkpoints.is_congested()
    }

    pub fn workload(&self) -> Workload {
        Workload { appended: self.journal.appended(), checkpoint_writes: self.checkpoints.writes() }
    }

    /// Whether the journal has all of `workload`, and the checkpoints are not stuck since.
    pub fn has_coped_with(&self, workload: Workload) -> bool {
        self.has_journalled(workload)
            && (!self.checkpoints.is_congested()
                || self.checkpoints.writes() > workload.checkpoint_writes)
    }

    pub fn has_journalled(&self, workload: Workload) -> bool {
        self.journal.is_durable(workload.appended)
    }

    /// Writes all that waits, and records that the node has stopped cleanly.
    pub fn close(&self) -> Result<(), StoreError> {
        self.checkpoints.flush()?;
        self.journal.seal()
    }
}

impl Deref for Storage {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}
