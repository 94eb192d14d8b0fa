//! Giving back the space of deleted keys when no further writes would make RocksDB do it.
//!
//! RocksDB compacts when a level outgrows its share, so the last deletions before a pause can sit
//! above their values for ever. A column is purged once about a quarter of it is dead.

use std::collections::{HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rocksdb::{BottommostLevelCompaction, CompactOptions, LiveFile, Range};

use super::column::{Change, Column};
use super::database::Database;
use super::options::Sizes;
use super::placement::Plan;
use super::recovery::numbered_files;
use crate::disk::{Durability, Family, key_after};

/// How many of a column's latest deletions are looked up. They stand in for the earlier ones.
const SAMPLE_SIZE: usize = 4096;
const LAST_LEVEL: i32 = 6;
/// A key of the log's column, which only format 1 has used. Its keys begin with a lower byte.
const UNUSED_LOG_KEY: [u8; 4] = [0xff; 4];

type PerColumn<T> = [T; Column::COUNT];

/// Runs one pass at a time, on a thread that ends with it.
#[derive(Default)]
pub(super) struct Reclaimer {
    deletions: PerColumn<Deletions>,
    /// What earlier passes found dead but not worth a purge.
    dead_bytes: PerColumn<u64>,
    /// The size of the bodies that were deleted since the last pass began.
    freed_bytes: u64,
    /// The urgency of the last pass, if nothing has been written since it began.
    settled: Option<bool>,
    running: Option<JoinHandle<PerColumn<u64>>>,
}

impl Reclaimer {
    pub(super) fn count_written(&mut self, plan: &Plan<'_>) {
        self.settled = None;
        self.freed_bytes += plan.freed_bytes;
        for change in &plan.changes {
            match change {
                Change::Delete { column, key } => {
                    self.deletions[column.index()].push(key.to_vec(), key_after(key));
                }
                Change::DeleteRange { column, from, until } => {
                    self.deletions[column.index()].push(from.to_vec(), until.to_vec());
                }
                Change::Put { .. } => {}
            }
        }
    }

    /// Whether a pass should not wait for a pause. Deleting bodies adds so little to the log that
    /// RocksDB would not even flush before gigabytes of them were dead.
    pub(super) fn is_overdue(&self, sizes: Sizes) -> bool {
        self.freed_bytes >= 4 * sizes.log_bytes
    }

    pub(super) fn start(&mut self, database: Arc<Database>, is_urgent: bool) {
        let is_running = self.running.as_ref().is_some_and(|pass| !pass.is_finished());
        if is_running || self.settled == Some(is_urgent) {
            return;
        }
        self.join();
        self.freed_bytes = 0;
        let pass = Pass { database, is_urgent };
        let (deletions, dead_bytes) = (std::mem::take(&mut self.deletions), self.dead_bytes);
        let thread = thread::Builder::new().name("reclaim".into());
        self.running = thread.spawn(move || pass.run(&deletions, dead_bytes)).ok();
        self.settled = self.running.is_some().then_some(is_urgent);
    }

    /// Waits for a pass that the closing of the database has cut short.
    pub(super) fn wait(&mut self) {
        self.join();
        self.settled = None;
    }

    fn join(&mut self) {
        if let Some(Ok(dead_bytes)) = self.running.take().map(JoinHandle::join) {
            self.dead_bytes = dead_bytes;
        }
    }
}

#[derive(Default)]
struct Deletions {
    latest: VecDeque<(Vec<u8>, Vec<u8>)>,
    count: u64,
}

impl Deletions {
    fn push(&mut self, from: Vec<u8>, until: Vec<u8>) {
        if self.latest.len() == SAMPLE_SIZE {
            self.latest.pop_front();
        }
        self.latest.push_back((from, until));
        self.count += 1;
    }

    /// What the deleted keys take in tables. A block counts in full for its last key and not at
    /// all for the others, which is exact for large values and right on average for small ones.
    fn table_bytes(&self, database: &Database, column: Column) -> u64 {
        if self.latest.is_empty() {
            return 0;
        }
        let ranges: Vec<_> = self.latest.iter().map(|(from, to)| Range::new(from, to)).collect();
        let sizes = database.rocks.get_approximate_sizes_cf(database.column(column), &ranges);
        (sizes.iter().sum::<u64>() / ranges.len() as u64).saturating_mul(self.count)
    }
}

struct Pass {
    database: Arc<Database>,
    is_urgent: bool,
}

impl Pass {
    fn run(&self, deletions: &PerColumn<Deletions>, mut dead: PerColumn<u64>) -> PerColumn<u64> {
        let mut needs_flush = self.is_worth_a_flush(&self.logs());
        for (column, dead_bytes) in Column::all().zip(&mut dead) {
            let found = deletions[column.index()].table_bytes(&self.database, column);
            *dead_bytes = dead_bytes.saturating_add(found);
            needs_flush |= self.is_worth_a_purge(column, *dead_bytes);
        }
        if needs_flush && self.database.flush().is_err() {
            return dead;
        }
        for (column, dead_bytes) in Column::all().zip(&mut dead) {
            let estimate = dead_bytes_by_count(&self.tables(column)).max(*dead_bytes);
            if self.is_worth_a_purge(column, estimate) && self.purge(column) {
                *dead_bytes = 0;
            }
        }
        self.delete_obsolete_files();
        self.release_old_logs();
        dead
    }

    /// RocksDB decides which logs to keep only when it flushes, and on a busy machine sometimes
    /// keeps one too many. An empty write buffer is not flushed, so one is given a deletion.
    fn release_old_logs(&self) {
        if self.logs().split_last().is_some_and(|(_, old)| self.is_worth_a_flush(old)) {
            let deletion = Change::delete(Family::Log, &UNUSED_LOG_KEY);
            _ = self
                .database
                .write(&[deletion], Durability::Os)
                .and_then(|_| self.database.flush());
        }
    }

    /// If a read outlasts a compaction, RocksDB keeps the old tables until its next job, which on
    /// a full volume may never come. Switching deletions on makes it look for them now.
    fn delete_obsolete_files(&self) {
        if self.database.rocks.disable_file_deletions().is_ok() {
            _ = self.database.rocks.enable_file_deletions();
        }
    }

    /// A flush costs compactions later, so a larger store waits for a longer log.
    fn is_worth_a_flush(&self, logs: &[PathBuf]) -> bool {
        let bytes: u64 = logs.iter().filter_map(|it| it.metadata().ok()).map(|it| it.len()).sum();
        bytes >= self.worthwhile_bytes(self.database.table_bytes())
    }

    fn is_worth_a_purge(&self, column: Column, dead_bytes: u64) -> bool {
        let column =
            self.database.rocks.get_column_family_metadata_cf(self.database.column(column));
        dead_bytes >= self.worthwhile_bytes(column.size)
    }

    fn worthwhile_bytes(&self, stored_bytes: u64) -> u64 {
        let share = if self.is_urgent { 32 } else { 4 };
        self.database.sizes.negligible_bytes().max(stored_bytes / share)
    }

    /// Pushes deletions down until they have met their values, and says whether it finished.
    ///
    /// Going a table at a time rewrites only the tables that a deletion overlaps, and frees each
    /// step's input before the next step needs room.
    fn purge(&self, column: Column) -> bool {
        // A writer that goes on deleting must not keep the pass from the other columns.
        let steps = (self.tables(column).len() + 1) * LAST_LEVEL as usize;
        let mut tried = HashSet::new();
        for _ in 0..steps {
            let tables = self.tables(column).into_iter().filter(|it| it.num_deletions > 0);
            let Some(table) = tables.max_by_key(|it| it.level) else { return true };
            if self.database.has_background_errors() || !tried.insert((table.name, table.level)) {
                break;
            }
            let mut options = CompactOptions::default();
            options.set_bottommost_level_compaction(match table.level {
                LAST_LEVEL => BottommostLevelCompaction::ForceOptimized,
                _ => BottommostLevelCompaction::Skip,
            });
            // Any one key of a table selects all of it. The crate reports an empty key as none.
            let key = Some(table.start_key.unwrap_or_default());
            let handle = self.database.column(column);
            self.database.rocks.compact_range_cf_opt(handle, key.as_ref(), key.as_ref(), &options);
        }
        false
    }

    /// The oldest first.
    fn logs(&self) -> Vec<PathBuf> {
        numbered_files(self.database.path(), "log").unwrap_or_default()
    }

    fn tables(&self, column: Column) -> Vec<LiveFile> {
        let mut tables = self.database.rocks.live_files().unwrap_or_default();
        tables.retain(|table| table.column_family_name == column.name());
        tables
    }
}

/// Takes each deletion in `tables` to hide a value of average size. Cruder than looking it up, but
/// it also knows of deletions from before a restart.
fn dead_bytes_by_count(tables: &[LiveFile]) -> u64 {
    // RocksDB loads the counts of a table lazily, and reports zeros until then.
    let counted = || tables.iter().filter(|table| table.num_entries > 0);
    let bytes: u64 = counted().map(|table| table.size as u64).sum();
    let entries: u64 = counted().map(|table| table.num_entries).sum();
    let deletions: u64 = counted().map(|table| table.num_deletions).sum();
    (bytes / entries.saturating_sub(deletions).max(1)).saturating_mul(deletions)
}
