//! An open RocksDB, in the terms of the `Disk` trait.

use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rocksdb::{
    ColumnFamily, DB, DBRawIterator, ErrorKind, Options, ReadOptions, WriteBatch, WriteOptions,
    properties,
};

use super::errors::{damaged, io_failure, rocks_failure, stalled};
use super::options::{self, Sizes};
use crate::disk::{DiskError, Durability, Family, Scan, Write};

const STALL_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_STALL_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Database {
    pub(super) rocks: DB,
    pub(super) sizes: Sizes,
}

impl Database {
    pub(super) fn open(path: &Path, sizes: Sizes, options: &Options) -> Result<Self, DiskError> {
        let opened = DB::open_cf_descriptors(options, path, options::families(sizes));
        opened.map(|rocks| Self { rocks, sizes }).map_err(open_failure(path))
    }

    /// Makes an empty database. A family gets the same id in each, which salvage relies on.
    pub(super) fn create(path: &Path, sizes: Sizes) -> Result<Self, DiskError> {
        let mut options = options::database(sizes);
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        Self::open(path, sizes, &options)
    }

    /// Opens the tables without the write-ahead logs, for reading, even if some are unreadable.
    pub(super) fn open_tables(path: &Path, sizes: Sizes) -> Result<Self, DiskError> {
        let mut options = options::database(sizes);
        options.set_paranoid_checks(false);
        options.set_skip_stats_update_on_db_open(true);
        // RocksDB has no switch to skip the logs, so it is sent to a folder without any.
        let no_logs = path.join("no-logs");
        std::fs::create_dir_all(&no_logs).map_err(io_failure(path))?;
        options.set_wal_dir(no_logs);
        let families = options::families(sizes);
        let opened = DB::open_cf_descriptors_read_only(&options, path, families, false);
        opened.map(|rocks| Self { rocks, sizes }).map_err(open_failure(path))
    }

    pub(super) fn path(&self) -> &Path {
        self.rocks.path()
    }

    pub(super) fn family(&self, family: Family) -> &ColumnFamily {
        self.rocks.cf_handle(family.name()).expect("every family is opened with the database")
    }

    pub(super) fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, DiskError> {
        let value =
            self.rocks.get_cf(self.family(family), key).map_err(rocks_failure(self.path()))?;
        Ok(value.map(Bytes::from))
    }

    pub(super) fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        let mut options = ReadOptions::default();
        options.fill_cache(family != Family::Log);
        self.scan_with(options, family, from, until, visit)
    }

    pub(super) fn scan_with(
        &self,
        mut options: ReadOptions,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        if from >= until {
            return Ok(());
        }
        options.set_iterate_upper_bound(until);
        let mut cursor = self.rocks.raw_iterator_cf_opt(self.family(family), options);
        cursor.seek(from);
        while let Some((key, value)) = cursor.item() {
            match visit(key, value) {
                Scan::Next => cursor.next(),
                Scan::Seek(ahead) => cursor.seek(ahead),
                Scan::Stop => break,
            }
        }
        cursor.status().map_err(rocks_failure(self.path()))
    }

    /// Returns how many bytes the batch took.
    ///
    /// A stall is waited out here. RocksDB would wait for ever for a flush that has no room.
    pub(super) fn write(&self, writes: &[Write], durability: Durability) -> Result<u64, DiskError> {
        let mut options = WriteOptions::default();
        options.set_sync(durability == Durability::Fsync);
        options.set_no_slowdown(true);
        let mut pause = STALL_POLL_INTERVAL;
        let mut has_failed_before = false;
        loop {
            let written = self.write_with(writes, &options);
            if !written.as_ref().is_err_and(|it| it.kind() == ErrorKind::Incomplete) {
                return written.map_err(rocks_failure(self.path()));
            }
            if has_failed_before {
                return written.map_err(stalled(self.path()));
            }
            // A flush may have failed just after this attempt. The next one then gets its error.
            has_failed_before = self.has_background_errors();
            if has_failed_before {
                continue;
            }
            std::thread::sleep(pause);
            // While writes are throttled, each refused one counts against their rate too.
            if self.has(properties::ACTUAL_DELAYED_WRITE_RATE) {
                pause = MAX_STALL_PAUSE.min(2 * pause);
            }
            self.wait_while_stopped();
        }
    }

    /// Not for long, since only a write finds out that the database is closing.
    fn wait_while_stopped(&self) {
        let until = Instant::now() + MAX_STALL_PAUSE;
        while self.has(properties::IS_WRITE_STOPPED) && Instant::now() < until {
            std::thread::sleep(STALL_POLL_INTERVAL);
        }
    }

    fn write_with(&self, writes: &[Write], options: &WriteOptions) -> Result<u64, rocksdb::Error> {
        let mut batch = WriteBatch::with_capacity_bytes(writes.iter().map(size_bound).sum());
        for write in writes {
            match write {
                Write::Put { family, key, value } => batch.put_cf(self.family(*family), key, value),
                Write::Delete { family, key } => batch.delete_cf(self.family(*family), key),
                Write::DeleteRange { family, from, until } if from < until => {
                    batch.delete_range_cf(self.family(*family), from, until);
                }
                // RocksDB would log a backward range first and refuse it afterwards.
                Write::DeleteRange { .. } => {}
            }
        }
        let bytes = batch.size_in_bytes() as u64;
        self.rocks.write_opt(batch, options).map(|()| bytes)
    }

    /// Moves everything from the write-ahead logs to tables.
    pub(super) fn flush(&self) -> Result<(), DiskError> {
        for family in Family::ALL {
            self.rocks.flush_cf(self.family(family)).map_err(rocks_failure(self.path()))?;
        }
        self.begin_log()
    }

    /// Logs an empty batch, whose sequence number shows recovery how far the tables must reach.
    pub(super) fn begin_log(&self) -> Result<(), DiskError> {
        self.write(&[], Durability::Os).map(drop)
    }

    /// Reads every key, which checks the checksum of its block.
    pub(super) fn verify(&self) -> Result<(), DiskError> {
        for family in Family::ALL {
            let mut cursor = self.bulk_cursor(family);
            cursor.seek_to_first();
            while cursor.valid() {
                cursor.next();
            }
            cursor.status().map_err(rocks_failure(self.path()))?;
        }
        Ok(())
    }

    /// A cursor over a whole family that leaves the cache alone.
    pub(super) fn bulk_cursor(&self, family: Family) -> DBRawIterator<'_> {
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        self.rocks.raw_iterator_cf_opt(self.family(family), options)
    }

    pub(super) fn table_bytes(&self) -> u64 {
        let bytes = |family| self.rocks.get_column_family_metadata_cf(self.family(family)).size;
        Family::ALL.into_iter().map(bytes).sum()
    }

    /// Its tables, and what its write-ahead logs can take.
    pub(super) fn stored_bytes(&self) -> u64 {
        let tables = Family::ALL.into_iter().filter_map(|family| {
            let property = properties::LIVE_SST_FILES_SIZE;
            self.rocks.property_int_value_cf(self.family(family), property).ok()?
        });
        tables.sum::<u64>() + 2 * self.sizes.log_bytes
    }

    pub(super) fn has_background_errors(&self) -> bool {
        self.has(properties::BACKGROUND_ERRORS)
    }

    fn has(&self, property: &properties::PropName) -> bool {
        matches!(self.rocks.property_int_value(property), Ok(Some(1..)))
    }
}

/// At least what `write` adds to a batch, so that the batch is allocated once.
fn size_bound(write: &Write) -> usize {
    const FRAMING_BYTES: usize = 24;
    FRAMING_BYTES
        + match write {
            Write::Put { key, value, .. } => key.len() + value.len(),
            Write::Delete { key, .. } => key.len(),
            Write::DeleteRange { from, until, .. } => from.len() + until.len(),
        }
}

fn open_failure(path: &Path) -> impl FnOnce(rocksdb::Error) -> DiskError {
    move |error| match error.kind() {
        // The options never vary, so these mean that a family or a file has gone.
        ErrorKind::InvalidArgument | ErrorKind::NotFound => damaged(path, error.into_string()),
        _ => rocks_failure(path)(error),
    }
}
