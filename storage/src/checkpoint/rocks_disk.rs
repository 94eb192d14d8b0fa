//! The real disk: RocksDB in the data folder, on a volume that may fill up or fail.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::database::Database;
use super::errors::{damaged, io_failure};
use super::options::Sizes;
use super::reader::Reader;
use super::reclaim::Reclaimer;
use super::relink::Links;
use super::slot::{Slot, scanning};
use super::snapshot::Snapshots;
use super::space::{self, Space};
use super::{ingestion, lock, placement, recovery, salvage, scrub};
use crate::bodies::SharedBodies;
use crate::disk::{Disk, DiskError, Durability, Family, Pace, Scan, Snapshot, Usage, Write};
use crate::folder::data_dir::{DATABASE, DataDir};

/// Up to this size, every table is read at start-up so that damage shows at once.
pub(super) const VERIFY_AT_OPEN_BYTES: u64 = 32 << 20;

/// The account of a salvage that had nothing to do.
pub const NO_DAMAGE: &str = "No damage was found, and nothing was changed.";

/// How long an attempt to open the database again waits for the readers of the last one.
const READERS_TIMEOUT: Duration = Duration::from_secs(1);
const READERS_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A [`Disk`] with one column family per [`Family`].
///
/// A failed write closes the database, and the next call opens it again: RocksDB's own recovery
/// covers only some failures, and waits seconds between its attempts.
pub struct RocksDisk {
    slot: Slot,
    /// Held to write, to open and to close. A reader takes it only if it finds the slot empty.
    writer: Mutex<Reclaimer>,
    snapshots: Mutex<Snapshots>,
    space: Space,
    sizes: Sizes,
    bodies: SharedBodies,
    // Last, so that the folder stays locked until the database has closed.
    dir: DataDir,
}

impl RocksDisk {
    /// Opens the database, or creates it in a new folder. Space is low under `min_free_space`
    /// bytes; the default is 256 MiB or a fifth of the volume, whichever is less.
    pub fn open(dir: DataDir, min_free_space: Option<u64>) -> Result<Self, DiskError> {
        let disk = Self::closed(dir, min_free_space)?;
        disk.writer().open(VERIFY_AT_OPEN_BYTES)?;
        disk.is_low_on_space();
        Ok(disk)
    }

    /// Opens a database that may be damaged, keeping every key that can still be read, and says
    /// what it did. Keys may be missing or older than they were, and batches may be incomplete.
    pub fn salvage(dir: DataDir, min_free_space: Option<u64>) -> Result<(Self, String), DiskError> {
        let disk = Self::closed(dir, min_free_space)?;
        let account = match disk.verify() {
            Ok(()) => NO_DAMAGE.into(),
            Err(DiskError::Damaged { cause, .. }) => {
                disk.writer().close();
                salvage::rebuild(disk.dir.path(), disk.sizes, &cause)?
            }
            Err(unavailable) => return Err(unavailable),
        };
        disk.readable()?;
        disk.is_low_on_space();
        Ok((disk, account))
    }

    pub fn dir(&self) -> &DataDir {
        &self.dir
    }

    fn closed(dir: DataDir, min_free_space: Option<u64>) -> Result<Self, DiskError> {
        let volume = space::volume(dir.path()).map_err(io_failure(dir.path()))?;
        Ok(Self {
            slot: Slot::default(),
            writer: Mutex::default(),
            snapshots: Mutex::default(),
            space: Space::new(dir.path(), volume.total_bytes, min_free_space),
            sizes: Sizes::for_volume(volume.total_bytes),
            bodies: SharedBodies::default(),
            dir,
        })
    }

    fn verify(&self) -> Result<(), DiskError> {
        let database = self.writer().open(u64::MAX)?;
        if !Links::read(&database)?.are_whole() {
            return Err(damaged(database.path(), "the bodies of some messages are missing".into()));
        }
        Ok(())
    }

    /// The database, which is opened first if it is closed.
    fn readable(&self) -> Result<Arc<Database>, DiskError> {
        self.slot.readable().map_or_else(|| self.writer().open(0), Ok)
    }

    fn writer(&self) -> Writer<'_> {
        Writer { disk: self, reclaimer: lock(&self.writer) }
    }

    /// While the database is closed after a failure, its size is unknown.
    fn stored_bytes(&self) -> u64 {
        self.slot.open().map_or(u64::MAX, |it| it.stored_bytes())
    }
}

impl Disk for RocksDisk {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, DiskError> {
        Reader::new(&*self.readable()?, &self.bodies).get(family, key)
    }

    fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        let database = self.readable()?;
        let reader = Reader::new(&database, &self.bodies);
        scanning(|| reader.scan(true, family, (from, until), visit))
    }

    fn write(&self, batch: &[Write], durability: Durability) -> Result<(), DiskError> {
        let mut writer = self.writer();
        writer.close_if_background_work_failed()?;
        let database = writer.open(0)?;
        writer.write(database, batch, durability).inspect_err(|error| writer.fail(error))
    }

    fn is_low_on_space(&self) -> bool {
        self.space.is_low(|| self.stored_bytes())
    }

    fn usage(&self) -> Usage {
        self.space.usage(|| self.stored_bytes())
    }

    fn release_reserve(&self) {
        self.space.release_reserve();
    }

    fn count_written(&self, bytes: u64) {
        self.space.count_written(bytes);
    }

    fn reclaim(&self) {
        // A store that is writing is not idle, and asks again when it is.
        let Ok(reclaimer) = self.writer.try_lock() else { return };
        let mut writer = Writer { disk: self, reclaimer };
        // An error here meets the next write as well, which has a caller to tell.
        let _ = writer.close_if_background_work_failed();
        if let Ok(database) = writer.open(0) {
            writer.reclaim(database);
        }
    }

    fn set_shards(&self, shards: u8) -> Result<(), DiskError> {
        self.dir.record_shards(shards).map_err(io_failure(self.dir.path()))
    }

    fn member(&self) -> Option<String> {
        self.dir.member()
    }

    fn set_member(&self, member: Option<&str>) -> Result<(), DiskError> {
        self.dir.record_member(member).map_err(io_failure(self.dir.path()))
    }

    fn verify(&self, pace: Pace<'_>) -> Result<(), DiskError> {
        self.dir.mend_manifest().map_err(io_failure(self.dir.path()))?;
        scrub::verify(&self.dir.path().join(DATABASE), self.sizes, pace)
    }

    fn bodies(&self) -> &SharedBodies {
        &self.bodies
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>, DiskError> {
        let database = self.readable()?;
        Ok(lock(&self.snapshots).take(database, self.bodies.clone()))
    }
}

impl Drop for RocksDisk {
    fn drop(&mut self) {
        self.writer().close();
    }
}

/// The right to change the database, which one thread has at a time.
struct Writer<'a> {
    disk: &'a RocksDisk,
    reclaimer: MutexGuard<'a, Reclaimer>,
}

impl Writer<'_> {
    /// The database. If it has to be opened, tables of up to `verify_bytes` are read through.
    fn open(&mut self, verify_bytes: u64) -> Result<Arc<Database>, DiskError> {
        if let Some(database) = self.disk.slot.open() {
            return Ok(database);
        }
        let path = self.disk.dir.path().join(DATABASE);
        let deadline = Instant::now() + READERS_TIMEOUT;
        while !self.close() {
            if Instant::now() >= deadline {
                let cause = "a write has failed, and a read from before has not ended".into();
                return Err(DiskError::Unavailable { path, cause });
            }
            std::thread::sleep(READERS_POLL_INTERVAL);
        }
        self.disk.space.release_reserve_if_tight();
        let opened = recovery::open(&path, self.disk.sizes, verify_bytes);
        Ok(self.disk.slot.fill(opened.inspect_err(|error| self.fail(error))?))
    }

    fn write(
        &mut self,
        database: Arc<Database>,
        batch: &[Write],
        durability: Durability,
    ) -> Result<(), DiskError> {
        let plan = placement::plan(&database, batch, durability)?;
        let ingested_bytes = ingestion::ingest(&database, &plan)?;
        let logged_bytes = database.write(&plan.changes, durability)?;
        self.disk.space.count_written(ingested_bytes + logged_bytes);
        self.reclaimer.count_written(&plan);
        if self.reclaimer.is_overdue(database.sizes) {
            self.reclaim(database);
        }
        Ok(())
    }

    fn reclaim(&mut self, database: Arc<Database>) {
        let is_urgent = self.disk.is_low_on_space();
        self.disk.space.release_reserve_if_tight();
        // A pass would free nothing that a snapshot holds, and would not be repeated.
        if lock(&self.disk.snapshots).are_in_use() {
            return;
        }
        if database.sizes.kept_log_bytes > 0 && !is_urgent {
            // The next opening has room to flush, and so returns to the usual limits.
            drop(database);
            self.close();
        } else {
            self.reclaimer.start(database, is_urgent);
        }
    }

    /// After a failed compaction RocksDB takes writes but compacts no more, until they stall.
    fn close_if_background_work_failed(&mut self) -> Result<(), DiskError> {
        let Some(database) = self.disk.slot.open().filter(|it| it.has_background_errors()) else {
            return Ok(());
        };
        // Only a write reveals what the error was.
        if let Err(damaged @ DiskError::Damaged { .. }) = database.write(&[], Durability::Os) {
            return Err(damaged);
        }
        drop(database);
        self.close();
        self.disk.space.release_reserve();
        Ok(())
    }

    /// Prepares the next attempt. Damage is left as it is, so that RocksDB goes on reporting it.
    fn fail(&mut self, error: &DiskError) {
        if let DiskError::Unavailable { .. } = error {
            self.close();
            self.disk.space.release_reserve();
        }
    }

    /// Returns false if a reader still holds the database. A later call then closes it.
    fn close(&mut self) -> bool {
        if let Some(database) = self.disk.slot.begin_closing() {
            database.rocks.cancel_all_background_work(false);
            self.reclaimer.wait();
        }
        lock(&self.disk.snapshots).revoke_all();
        self.disk.slot.finish_closing()
    }
}
