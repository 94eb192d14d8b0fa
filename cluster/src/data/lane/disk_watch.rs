//! Tells from how long writes take whether this node's disk is well, slow or hung.
//!
//! It counts ticks and not time, so a process that was paused does not blame its disk.

use keelmq_storage::store::{Storage, Workload};

use crate::ids::Uptime;

/// A write that is still under way after this many ticks is slow. The disk is slow once that has been
/// seen twice, of the same write or of two.
const SLOW_TICKS: u32 = 3;

/// After this many the disk has stalled, which is a little over half of `failure_timeout`.
const STALL_TICKS: u32 = 8;

/// After this many a checkpoint is stuck. RocksDB may hold writes back for seconds on a sound disk.
const STUCK_TICKS: u32 = 75;

/// A slow write counts for this many ticks.
const MEMORY_TICKS: u32 = 45;

/// While one counts, the disk is given a write this often. An idle disk would seem to recover.
const PROBE_TICKS: u32 = 10;

#[derive(Default)]
pub(super) struct DiskWatch {
    /// What the writers had been given when they were last seen to keep up.
    workload: Workload,
    /// The same for the journal alone, and when that was. Clients are served while checkpoints lag.
    journalled: Workload,
    pub(super) coped_at: Uptime,
    /// For how many ticks the writers have not kept up.
    waited_ticks: u32,
    slow_writes: u32,
    /// Since the last slow write.
    calm_ticks: u32,
}

impl DiskWatch {
    /// Returns whether the disk should be given something to write.
    pub(super) fn tick(&mut self, storage: &Storage, now: Uptime) -> bool {
        if storage.has_coped_with(self.workload) {
            (self.workload, self.waited_ticks) = (storage.workload(), 0);
        } else {
            self.waited_ticks += 1;
        }
        if storage.has_journalled(self.journalled) && self.waited_ticks < STUCK_TICKS {
            (self.journalled, self.coped_at) = (storage.workload(), now);
        }
        // A large checkpoint takes long on any disk, and no acknowledgement waits for it.
        let is_late = self.waited_ticks >= SLOW_TICKS && !storage.has_journalled(self.workload);
        if is_late || self.has_stalled() {
            self.slow_writes = self.slow_writes.saturating_add(1);
            self.calm_ticks = 0;
        } else if self.slow_writes > 0 {
            self.calm_ticks += 1;
            self.slow_writes *= u32::from(self.calm_ticks < MEMORY_TICKS);
        }
        self.slow_writes > 0 && self.calm_ticks % PROBE_TICKS == 1
    }

    pub(super) fn is_slow(&self) -> bool {
        self.slow_writes >= 2
    }

    pub(super) fn has_stalled(&self) -> bool {
        self.waited_ticks >= STALL_TICKS
    }
}
