//! The real disk: RocksDB in the data folder, on a volume that may fill up or fail.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use super::data_dir::{DATABASE, DataDir};
use super::database::Database;
use super::errors::io_failure;
use super::options::Sizes;
use super::reclaim::Reclaimer;
use super::snapshot::Snapshots;
use super::space::{self, Space};
use super::{recovery, salvage};
use crate::bodies::SharedBodies;
use crate::disk::{Disk, DiskError, Durability, Family, Scan, Snapshot, Usage, Write};

/// Up to this size, every table is read at start-up so that damage shows at once.
const VERIFY_AT_OPEN_BYTES: u64 = 32 << 20;

/// A [`Disk`] with one column family per [`Family`].
///
/// A failed write closes the database, and the next call opens it again: RocksDB's own recovery
/// covers only some failures, and waits seconds between its attempts.
pub struct RocksDisk {
    state: Mutex<State>,
    sizes: Sizes,
    bodies: SharedBodies,
    // Last, so that the folder stays locked until the database has closed.
    dir: DataDir,
}

struct State {
    database: Option<Arc<Database>>,
    reclaimer: Reclaimer,
    snapshots: Snapshots,
    space: Space,
}

impl RocksDisk {
    /// Opens the database, or creates it in a new folder. Space is low under `min_free_space`
    /// bytes; the default is 256 MiB or a fifth of the volume, whichever is less.
    pub fn open(dir: DataDir, min_free_space: Option<u64>) -> Result<Self, DiskError> {
        let disk = Self::closed(dir, min_free_space)?;
        disk.verified_database(VERIFY_AT_OPEN_BYTES)?;
        disk.is_low_on_space();
        Ok(disk)
    }

    /// Opens a database that may be damaged, keeping every key that can still be read, and says
    /// what it did. Keys may be missing or older than they were, and batches may be incomplete.
    pub fn salvage(dir: DataDir, min_free_space: Option<u64>) -> Result<(Self, String), DiskError> {
        let disk = Self::closed(dir, min_free_space)?;
        let account = match disk.verified_database(u64::MAX) {
            Ok(_) => "No damage was found, and nothing was changed.".into(),
            Err(DiskError::Damaged { cause, .. }) => {
                salvage::rebuild(disk.dir.path(), disk.sizes, &cause)?
            }
            Err(unavailable) => return Err(unavailable),
        };
        disk.database()?;
        disk.is_low_on_space();
        Ok((disk, account))
    }

    pub fn dir(&self) -> &DataDir {
        &self.dir
    }

    fn closed(dir: DataDir, min_free_space: Option<u64>) -> Result<Self, DiskError> {
        let volume = space::volume(dir.path()).map_err(io_failure(dir.path()))?;
        let sizes = Sizes::for_volume(volume.total_bytes);
        let space = Space::new(dir.path(), volume.total_bytes, min_free_space);
        let (reclaimer, snapshots) = Default::default();
        let state = State { database: None, reclaimer, snapshots, space };
        Ok(Self { state: Mutex::new(state), sizes, bodies: SharedBodies::default(), dir })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The database, which is opened first if it is closed.
    fn database(&self) -> Result<Arc<Database>, DiskError> {
        self.verified_database(0)
    }

    fn verified_database(&self, verify_bytes: u64) -> Result<Arc<Database>, DiskError> {
        let mut state = self.state();
        if let Some(database) = &state.database {
            return Ok(Arc::clone(database));
        }
        state.space.release_reserve_if_tight();
        let path = self.dir.path().join(DATABASE);
        let opened = recovery::open(&path, self.sizes, verify_bytes)
            .inspect_err(|error| state.fail(error))?;
        Ok(Arc::clone(state.database.insert(Arc::new(opened))))
    }
}

impl Disk for RocksDisk {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, DiskError> {
        self.database()?.get(family, key)
    }

    fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        self.database()?.scan(family, from, until, visit)
    }

    fn write(&self, batch: &[Write], durability: Durability) -> Result<(), DiskError> {
        self.state().close_if_background_work_failed()?;
        let written = self.database()?.write(batch, durability);
        let mut state = self.state();
        let bytes = written.inspect_err(|error| state.fail(error))?;
        state.space.count_written(bytes);
        state.reclaimer.count_written(batch);
        Ok(())
    }

    fn is_low_on_space(&self) -> bool {
        self.state().space.is_low()
    }

    fn usage(&self) -> Usage {
        let State { space, database, .. } = &mut *self.state();
        // While it is closed after a failure, its size is unknown.
        space.usage(|| database.as_ref().map_or(u64::MAX, |it| it.stored_bytes()))
    }

    fn release_reserve(&self) {
        self.state().space.release_reserve();
    }

    fn count_written(&self, bytes: u64) {
        self.state().space.count_written(bytes);
    }

    fn reclaim(&self) {
        // An error here meets the next write as well, which has a caller to tell.
        let _ = self.state().close_if_background_work_failed();
        let Ok(database) = self.database() else { return };
        let mut state = self.state();
        let is_urgent = state.space.is_low();
        state.space.release_reserve_if_tight();
        // A pass would free nothing that a snapshot holds, and would not be repeated.
        if state.snapshots.are_in_use() {
            return;
        }
        if database.sizes.kept_log_bytes > 0 && !is_urgent {
            // The next opening has room to flush, and so returns to the usual limits.
            return state.close();
        }
        state.reclaimer.start(database, is_urgent);
    }

    fn bodies(&self) -> &SharedBodies {
        &self.bodies
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>, DiskError> {
        let database = self.database()?;
        Ok(self.state().snapshots.take(database))
    }
}

impl State {
    /// After a failed compaction RocksDB takes writes but compacts no more, until they stall.
    fn close_if_background_work_failed(&mut self) -> Result<(), DiskError> {
        let Some(database) = self.database.as_ref().filter(|it| it.has_background_errors()) else {
            return Ok(());
        };
        // Only a write reveals what the error was.
        if let Err(damaged @ DiskError::Damaged { .. }) = database.write(&[], Durability::Os) {
            return Err(damaged);
        }
        self.close();
        self.space.release_reserve();
        Ok(())
    }

    /// Prepares the next attempt. Damage is left as it is, so that RocksDB goes on reporting it.
    fn fail(&mut self, error: &DiskError) {
        if let DiskError::Unavailable { .. } = error {
            self.close();
            self.space.release_reserve();
        }
    }

    fn close(&mut self) {
        self.snapshots.revoke_all();
        if let Some(database) = self.database.take() {
            database.rocks.cancel_all_background_work(false);
            self.reclaimer.wait();
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.close();
    }
}
