//! Giving back the space of deleted keys when no further writes would make RocksDB do it.
//!
//! RocksDB compacts when a level outgrows its share, so the last deletions before a pause can sit
//! above their values for ever. A family is purged once about a quarter of it is dead.

use std::collections::{HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rocksdb::{BottommostLevelCompaction, CompactOptions, LiveFile, Range};

use super::database::Database;
use super::recovery::numbered_files;
use crate::disk::{Durability, Family, Write, key_after};

/// How many of a family's latest deletions are looked up. They stand in for the earlier ones.
const SAMPLE_SIZE: usize = 4096;
const LAST_LEVEL: i32 = 6;
/// No log entry has this key, since their keys begin with a shard's number, which is lower.
const UNUSED_LOG_KEY: [u8; 4] = [0xff; 4];

type PerFamily<T> = [T; Family::ALL.len()];

/// Runs one pass at a time, on a thread that ends with it.
#[derive(Default)]
pub(super) struct Reclaimer {
    deletions: PerFamily<Deletions>,
    /// What earlier passes found dead but not worth a purge.
    dead_bytes: PerFamily<u64>,
    /// The urgency of the last pass, if nothing has been written since it began.
    settled: Option<bool>,
    running: Option<JoinHandle<PerFamily<u64>>>,
}

impl Reclaimer {
    pub(super) fn count_written(&mut self, batch: &[Write]) {
        self.settled = None;
        for write in batch {
            match write {
                Write::Delete { family, key } => {
                    self.deletions[*family as usize].push(key.clone(), key_after(key));
                }
                Write::DeleteRange { family, from, until } if from < until => {
                    self.deletions[*family as usize].push(from.clone(), until.clone());
                }
                _ => {}
            }
        }
    }

    pub(super) fn start(&mut self, database: Arc<Database>, is_urgent: bool) {
        let is_running = self.running.as_ref().is_some_and(|pass| !pass.is_finished());
        if is_running || self.settled == Some(is_urgent) {
            return;
        }
        self.join();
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
    fn table_bytes(&self, database: &Database, family: Family) -> u64 {
        if self.latest.is_empty() {
            return 0;
        }
        let ranges: Vec<_> = self.latest.iter().map(|(from, to)| Range::new(from, to)).collect();
        let sizes = database.rocks.get_approximate_sizes_cf(database.family(family), &ranges);
        (sizes.iter().sum::<u64>() / ranges.len() as u64).saturating_mul(self.count)
    }
}

struct Pass {
    database: Arc<Database>,
    is_urgent: bool,
}

impl Pass {
    fn run(&self, deletions: &PerFamily<Deletions>, mut dead: PerFamily<u64>) -> PerFamily<u64> {
        let mut needs_flush = self.is_worth_a_flush(&self.logs());
        for (family, dead_bytes) in Family::ALL.into_iter().zip(&mut dead) {
            let found = deletions[family as usize].table_bytes(&self.database, family);
            *dead_bytes = dead_bytes.saturating_add(found);
            needs_flush |= self.is_worth_a_purge(family, *dead_bytes);
        }
        if needs_flush && self.database.flush().is_err() {
            return dead;
        }
        for (family, dead_bytes) in Family::ALL.into_iter().zip(&mut dead) {
            let estimate = dead_bytes_by_count(&self.tables(family)).max(*dead_bytes);
            if self.is_worth_a_purge(family, estimate) && self.purge(family) {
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
            let deletion = Write::Delete { family: Family::Log, key: UNUSED_LOG_KEY.into() };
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

    fn is_worth_a_purge(&self, family: Family, dead_bytes: u64) -> bool {
        let family =
            self.database.rocks.get_column_family_metadata_cf(self.database.family(family));
        dead_bytes >= self.worthwhile_bytes(family.size)
    }

    fn worthwhile_bytes(&self, stored_bytes: u64) -> u64 {
        let share = if self.is_urgent { 32 } else { 4 };
        self.database.sizes.negligible_bytes().max(stored_bytes / share)
    }

    /// Pushes deletions down until they have met their values, and says whether it finished.
    ///
    /// Going a table at a time rewrites only the tables that a deletion overlaps, and frees each
    /// step's input before the next step needs room.
    fn purge(&self, family: Family) -> bool {
        // A writer that goes on deleting must not keep the pass from the other families.
        let steps = (self.tables(family).len() + 1) * LAST_LEVEL as usize;
        let mut tried = HashSet::new();
        for _ in 0..steps {
            let tables = self.tables(family).into_iter().filter(|it| it.num_deletions > 0);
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
            let handle = self.database.family(family);
            self.database.rocks.compact_range_cf_opt(handle, key.as_ref(), key.as_ref(), &options);
        }
        false
    }

    /// The oldest first.
    fn logs(&self) -> Vec<PathBuf> {
        numbered_files(self.database.path(), "log").unwrap_or_default()
    }

    fn tables(&self, family: Family) -> Vec<LiveFile> {
        let mut tables = self.database.rocks.live_files().unwrap_or_default();
        tables.retain(|table| table.column_family_name == family.name());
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
