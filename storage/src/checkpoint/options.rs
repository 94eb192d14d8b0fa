//! How RocksDB is tuned: for one writer, bounded memory, and volumes as small as 32 MiB.

use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, ColumnFamilyDescriptor, DBCompressionType,
    DBRecoveryMode, InfoLogger, LogLevel, LruCacheOptions, Options,
};

use super::column::Column;
use crate::disk::Family;

const CACHE_BYTES: usize = 16 << 20;
const MAX_OPEN_FILES: i32 = 128;

/// The sizes that shrink with the volume.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// Every family is flushed when the write-ahead log passes this. Two logs can exist at once,
    /// so twice this bounds the write buffers, the work of a restart and the room that it needs.
    pub(super) log_bytes: u64,
    /// The size of logs that there was no room to flush at opening. It raises the limit above.
    pub(super) kept_log_bytes: u64,
}

impl Sizes {
    pub(super) fn for_volume(total_bytes: u64) -> Self {
        Self { log_bytes: (total_bytes / 64).clamp(256 << 10, 16 << 20), kept_log_bytes: 0 }
    }

    /// Less than this is not worth a flush or a compaction.
    pub(super) fn negligible_bytes(self) -> u64 {
        (self.log_bytes / 4).min(1 << 20)
    }

    fn flush_at_bytes(self) -> usize {
        (self.log_bytes + self.kept_log_bytes) as usize
    }

    pub(super) fn table_bytes(self) -> u64 {
        self.log_bytes / 2
    }
}

pub(super) fn database(sizes: Sizes) -> Options {
    let keeps_logs = sizes.kept_log_bytes > 0;
    let options = with(Options::default(), &format!("avoid_flush_during_recovery={keeps_logs}"));
    // Preallocation would take 4 MiB for the manifest and a write buffer's worth for each log.
    let mut options = with(options, "allow_fallocate=false");
    // Only those that format 1 lacks: recovery has checked for the others.
    options.create_missing_column_families(true);
    // Recovery has already cut a torn end off the log, so any fault that is left is damage.
    options.set_wal_recovery_mode(DBRecoveryMode::AbsoluteConsistency);
    // `track_and_verify_wals_in_manifest` stays off. If the manifest lists a log, RocksDB 11.8
    // follows a null pointer when recovery opens the tables without their logs.
    options.set_max_total_wal_size(sizes.flush_at_bytes() as u64);
    // Small entries take more room in memory than in the log.
    options.set_db_write_buffer_size((sizes.flush_at_bytes() * 3 / 2).max(8 << 20));
    options.set_max_manifest_file_size(sizes.negligible_bytes() as usize);
    options.set_allow_concurrent_memtable_write(false);
    options.set_max_open_files(MAX_OPEN_FILES);
    options.set_table_cache_num_shard_bits(0);
    options.set_max_file_opening_threads(1);
    options.set_max_background_jobs(2);
    // An ingested table is not in the page cache, and a queue reads its bodies one after another.
    options.set_advise_random_on_open(false);
    options.set_compaction_readahead_size(256 << 10);
    options.set_stats_dump_period_sec(0);
    options.set_stats_persist_period_sec(0);
    // In place of a LOG file. What matters to the operator comes back as a `DiskError`.
    options.set_info_logger(InfoLogger::new_callback_logger(LogLevel::Warn, |level, line| {
        match level {
            // Hundreds of lines at each start, which list every option.
            LogLevel::Header | LogLevel::Info => {
                tracing::trace!(target: "rocksdb", "{}", line.trim_end())
            }
            _ => tracing::debug!(target: "rocksdb", "{}", line.trim_end()),
        }
    }));
    options
}

pub(super) fn columns(
    sizes: Sizes,
    columns: impl Iterator<Item = Column>,
) -> impl Iterator<Item = ColumnFamilyDescriptor> {
    let cache = cache();
    columns.map(move |it| ColumnFamilyDescriptor::new(it.name(), column(it, sizes, &cache)))
}

pub(super) fn ingested_tables(sizes: Sizes) -> Options {
    column(Column::Bodies, sizes, &cache())
}

fn cache() -> Cache {
    let mut cache = LruCacheOptions::default();
    cache.set_capacity(CACHE_BYTES);
    cache.set_num_shard_bits(0);
    Cache::new_lru_cache_opts(&cache)
}

fn column(column: Column, sizes: Sizes, cache: &Cache) -> Options {
    let mut options = Options::default();
    options.set_block_based_table_factory(&tables(column, cache));
    // A read sorts all the range deletions in a write buffer again after each new one.
    let options = with(options, "memtable_max_range_deletions=1000");
    // When a snapshot ends, RocksDB would rewrite the tables that went to the last level unmerged,
    // only to clear their sequence numbers.
    let options = with(options, &format!("bottommost_file_compaction_delay={}", u32::MAX));
    // An index of whole keys lets the reclaimer look up the size of a single large value.
    let mut options = with(options, "block_based_table_factory={index_shortening=kNoShortening}");
    // The size of the log triggers a flush before this does.
    options.set_write_buffer_size(sizes.flush_at_bytes() * 2);
    options.set_arena_block_size(256 << 10);
    options.set_target_file_size_base(sizes.table_bytes());
    options.set_max_bytes_for_level_base(sizes.log_bytes * 4);
    options.set_max_compaction_bytes(sizes.table_bytes() * 8);
    // The default rewrites tables after 30 days, even on an idle broker.
    options.set_ttl(0);
    options.set_compression_type(DBCompressionType::Lz4);
    options
}

fn tables(column: Column, cache: &Cache) -> BlockBasedOptions {
    let mut tables = BlockBasedOptions::default();
    tables.set_block_cache(cache);
    tables.set_cache_index_and_filter_blocks(true);
    tables.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
    // Each put to these looks its key up first, and the key is mostly new.
    if let Column::Of(Family::Messages | Family::Retained | Family::Directory) | Column::Holders =
        column
    {
        tables.set_bloom_filter(10.0, false);
        tables.set_partition_filters(true);
    }
    if let Column::Of(Family::Messages) | Column::Bodies = column {
        tables.set_block_size(16 << 10);
    }
    tables
}

/// Sets an option that the crate has no method for. The result forgets any Rust callback.
fn with(mut options: Options, option: &str) -> Options {
    options.get_options_from_string(option).expect("RocksDB knows this option")
}
