//! An open RocksDB. Here a pointer is a value like any other.

use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rocksdb::{
    ColumnFamily, DB, DBRawIterator, ErrorKind, Options, ReadOptions, WriteBatch, WriteOptions,
    properties,
};

use super::column::{Change, Column};
use super::errors::{damaged, io_failure, rocks_failure, stalled};
use super::options::{self, Sizes};
use crate::disk::{DiskError, Durability, Family, Scan};
use crate::message::LARGE_BYTES;

const STALL_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_STALL_PAUSE: Duration = Duration::from_millis(250);

/// A batch of this size waits for a running flush, though no longer than [`MAX_FLUSH_WAIT`].
const LARGE_BATCH_BYTES: usize = 8 << 20;
const MAX_FLUSH_WAIT: Duration = Duration::from_secs(5);

/// A seek costs about as much as stepping over this many keys.
const STEPS_PER_SEEK: usize = 16;

pub(super) struct Database {
    pub(super) rocks: DB,
    pub(super) sizes: Sizes,
}

impl Database {
    pub(super) fn open(path: &Path, sizes: Sizes, options: &Options) -> Result<Self, DiskError> {
        let opened = DB::open_cf_descriptors(options, path, options::columns(sizes, Column::all()));
        opened.map(|rocks| Self { rocks, sizes }).map_err(open_failure(path))
    }

    /// Makes an empty database. A column gets the same id in each, which salvage relies on.
    pub(super) fn create(path: &Path, sizes: Sizes) -> Result<Self, DiskError> {
        let mut options = options::database(sizes);
        options.create_if_missing(true);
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
        // Format 1 has fewer columns. If the list is unreadable, opening says why.
        let listed = DB::list_cf(&options, path).unwrap_or_default();
        let columns = Column::all().filter(|it| {
            it.index() < Family::FORMAT_1.len() || listed.iter().any(|name| name == it.name())
        });
        let columns = options::columns(sizes, columns);
        let opened = DB::open_cf_descriptors_read_only(&options, path, columns, false);
        opened.map(|rocks| Self { rocks, sizes }).map_err(open_failure(path))
    }

    pub(super) fn path(&self) -> &Path {
        self.rocks.path()
    }

    /// Only the tables of format 1 lack any.
    pub(super) fn has_column(&self, column: Column) -> bool {
        self.rocks.cf_handle(column.name()).is_some()
    }

    fn columns(&self) -> impl Iterator<Item = Column> {
        Column::all().filter(|&column| self.has_column(column))
    }

    pub(super) fn column(&self, column: impl Into<Column>) -> &ColumnFamily {
        self.rocks.cf_handle(column.into().name()).expect("it was opened with the database")
    }

    pub(super) fn get(
        &self,
        column: impl Into<Column>,
        key: &[u8],
    ) -> Result<Option<Bytes>, DiskError> {
        let value = self.rocks.get_cf(self.column(column), key);
        Ok(value.map_err(rocks_failure(self.path()))?.map(Bytes::from))
    }

    pub(super) fn get_with(
        &self,
        options: &ReadOptions,
        column: impl Into<Column>,
        key: &[u8],
    ) -> Result<Option<Bytes>, DiskError> {
        let value = self.rocks.get_cf_opt(self.column(column), key, options);
        Ok(value.map_err(rocks_failure(self.path()))?.map(Bytes::from))
    }

    pub(super) fn scan(
        &self,
        column: impl Into<Column>,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        self.scan_with(ReadOptions::default(), column, from, until, visit)
    }

    pub(super) fn scan_with(
        &self,
        mut options: ReadOptions,
        column: impl Into<Column>,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        if from >= until {
            return Ok(());
        }
        options.set_iterate_upper_bound(until);
        let mut cursor = self.rocks.raw_iterator_cf_opt(self.column(column), options);
        cursor.seek(from);
        while let Some((key, value)) = cursor.item() {
            match visit(key, value) {
                Scan::Next => cursor.next(),
                Scan::Seek(ahead) => skip_to(&mut cursor, &ahead),
                Scan::Stop => break,
            }
        }
        cursor.status().map_err(rocks_failure(self.path()))
    }

    /// Returns how many bytes the batch took.
    ///
    /// A stall is waited out here. RocksDB would wait for ever for a flush that has no room.
    pub(super) fn write(
        &self,
        changes: &[Change<'_>],
        durability: Durability,
    ) -> Result<u64, DiskError> {
        if changes.iter().map(Change::size_bound).sum::<usize>() >= LARGE_BATCH_BYTES {
            self.wait_for_flush()?;
        }
        let mut options = WriteOptions::default();
        options.set_sync(durability == Durability::Fsync);
        options.set_no_slowdown(true);
        let mut pause = STALL_POLL_INTERVAL;
        let mut has_failed_before = false;
        loop {
            let written = self.write_with(changes, &options);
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

    /// A batch is in memory twice while it is written. The last one should be gone by then.
    fn wait_for_flush(&self) -> Result<(), DiskError> {
        // Only a write starts a flush that is due.
        self.write(&[], Durability::Os)?;
        let until = Instant::now() + MAX_FLUSH_WAIT;
        while self.total(properties::NUM_IMMUTABLE_MEM_TABLE) > 0
            && !self.has_background_errors()
            && Instant::now() < until
        {
            std::thread::sleep(STALL_POLL_INTERVAL);
        }
        Ok(())
    }

    /// Not for long, since only a write finds out that the database is closing.
    fn wait_while_stopped(&self) {
        let until = Instant::now() + MAX_STALL_PAUSE;
        while self.has(properties::IS_WRITE_STOPPED) && Instant::now() < until {
            std::thread::sleep(STALL_POLL_INTERVAL);
        }
    }

    fn write_with(
        &self,
        changes: &[Change<'_>],
        options: &WriteOptions,
    ) -> Result<u64, rocksdb::Error> {
        let mut batch =
            WriteBatch::with_capacity_bytes(changes.iter().map(Change::size_bound).sum());
        for change in changes {
            match change {
                Change::Put { column, key, value } => {
                    batch.put_cf(self.column(*column), key, value)
                }
                Change::Delete { column, key } => batch.delete_cf(self.column(*column), key),
                Change::DeleteRange { column, from, until } => {
                    batch.delete_range_cf(self.column(*column), from, until);
                }
            }
        }
        let bytes = batch.size_in_bytes() as u64;
        self.rocks.write_opt(batch, options).map(|()| bytes)
    }

    /// Moves everything from the write-ahead logs to tables.
    pub(super) fn flush(&self) -> Result<(), DiskError> {
        for column in self.columns() {
            self.rocks.flush_cf(self.column(column)).map_err(rocks_failure(self.path()))?;
        }
        self.begin_log()
    }

    /// Logs an empty batch, whose sequence number shows recovery how far the tables must reach.
    pub(super) fn begin_log(&self) -> Result<(), DiskError> {
        self.write(&[], Durability::Os).map(drop)
    }

    /// Reads every key, which checks the checksum of its block.
    pub(super) fn verify(&self) -> Result<(), DiskError> {
        for column in self.columns() {
            let mut cursor = self.bulk_cursor(column);
            cursor.seek_to_first();
            while cursor.valid() {
                cursor.next();
            }
            cursor.status().map_err(rocks_failure(self.path()))?;
        }
        Ok(())
    }

    /// A cursor over a whole column that leaves the cache alone.
    pub(super) fn bulk_cursor(&self, column: impl Into<Column>) -> DBRawIterator<'_> {
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        self.rocks.raw_iterator_cf_opt(self.column(column), options)
    }

    pub(super) fn table_bytes(&self) -> u64 {
        let bytes = |column| self.rocks.get_column_family_metadata_cf(self.column(column)).size;
        self.columns().map(bytes).sum()
    }

    /// Its tables, and what its write-ahead logs can take.
    pub(super) fn stored_bytes(&self) -> u64 {
        self.total(properties::LIVE_SST_FILES_SIZE) + 2 * self.sizes.log_bytes
    }

    fn total(&self, property: &properties::PropName) -> u64 {
        let of = |column| self.rocks.property_int_value_cf(self.column(column), property).ok()?;
        self.columns().filter_map(of).sum()
    }

    pub(super) fn has_background_errors(&self) -> bool {
        self.has(properties::BACKGROUND_ERRORS)
    }

    fn has(&self, property: &properties::PropName) -> bool {
        matches!(self.rocks.property_int_value(property), Ok(Some(1..)))
    }
}

/// Moves to the first key from `ahead` on. That is often near, since a shard has only a few of the
/// topics that share a prefix.
fn skip_to(cursor: &mut DBRawIterator<'_>, ahead: &[u8]) {
    for _ in 0..STEPS_PER_SEEK {
        // Among large values, each step may read a block.
        if cursor.value().is_some_and(|value| value.len() >= LARGE_BYTES) {
            break;
        }
        cursor.next();
        if cursor.key().is_none_or(|key| key >= ahead) {
            return;
        }
    }
    cursor.seek(ahead);
}

fn open_failure(path: &Path) -> impl FnOnce(rocksdb::Error) -> DiskError {
    move |error| match error.kind() {
        // The options never vary, so these mean that a family or a file has gone.
        ErrorKind::InvalidArgument | ErrorKind::NotFound => damaged(path, error.into_string()),
        _ => rocks_failure(path)(error),
    }
}
