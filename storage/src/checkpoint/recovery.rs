//! Opening a database in whatever state a crash, a full volume or a bad device left it.
//!
//! Damage is looked for before RocksDB may write, since it deletes files that seem unused.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rocksdb::LiveFile;

use super::database::Database;
use super::errors::{damaged, io_failure, rocks_failure};
use super::options::{self, Sizes};
use super::wal_format::{self, Condition, Contents};
use super::{ingestion, space};
use crate::disk::DiskError;
use crate::folder::data_dir::{self, UNFINISHED_DATABASE};

/// Room for the manifest and the options file that RocksDB writes whenever it opens.
pub(super) const OPENING_BYTES: u64 = 256 << 10;

/// Opens or creates the database. Its tables are read through if they fit in `verify_bytes`.
pub(super) fn open(path: &Path, sizes: Sizes, verify_bytes: u64) -> Result<Database, DiskError> {
    let unfinished = path.with_file_name(UNFINISHED_DATABASE);
    if unfinished.exists() && !path.exists() {
        create(&unfinished, sizes)?;
        data_dir::rename(&unfinished, path).map_err(io_failure(path))?;
    }
    let logs = Logs::read(path)?;
    let tables = open_tables(path, sizes, logs.unbroken_from)?;
    let live = tables.rocks.live_files().map_err(rocks_failure(path))?;
    ingestion::settle_unfinished(path, &live).map_err(io_failure(path))?;
    if tables.table_bytes() <= verify_bytes {
        tables.verify()?;
    }
    drop(tables);
    delete_dead_tables(path, &live).map_err(io_failure(path))?;
    logs.cut_torn_ends().map_err(io_failure(path))?;

    // An attempt that runs out of room leaves files behind, so none is made without enough.
    let free_bytes = space::volume(path).map_err(io_failure(path))?.free_bytes;
    if free_bytes < OPENING_BYTES {
        return Err(io_failure(path)(rustix::io::Errno::NOSPC.into()));
    }
    let can_flush = free_bytes >= OPENING_BYTES + logs.bytes;
    if !can_flush {
        logs.write_last_again().map_err(io_failure(path))?;
    }
    let sizes = Sizes { kept_log_bytes: if can_flush { 0 } else { logs.bytes }, ..sizes };
    let database = Database::open(path, sizes, &options::database(sizes))?;
    database.begin_log()?;
    ingestion::delete_orphans(&database)?;
    Ok(database)
}

/// Looks for the same damage as [`open`], and changes nothing. It syncs the logs, so that what is
/// read from them next cannot be undone by a power cut.
pub(super) fn check_and_sync(
    path: &Path,
    sizes: Sizes,
    verify_bytes: u64,
) -> Result<(), DiskError> {
    let logs = Logs::read(path)?;
    let tables = open_tables(path, sizes, logs.unbroken_from)?;
    if tables.table_bytes() <= verify_bytes {
        tables.verify()?;
    }
    logs.files.iter().try_for_each(|(log, _)| File::open(log)?.sync_all()).map_err(io_failure(path))
}

/// Checks the logs and the manifest of a database that may be in use, and opens its tables.
pub(super) fn open_checked(path: &Path, sizes: Sizes) -> Result<Database, DiskError> {
    open_tables(path, sizes, Logs::read(path)?.unbroken_from)
}

/// A compaction that was cut short may have taken the last room. RocksDB deletes its files too, but
/// only after it has written a manifest.
fn delete_dead_tables(path: &Path, live: &[LiveFile]) -> io::Result<()> {
    if space::volume(path)?.free_bytes >= OPENING_BYTES {
        return Ok(());
    }
    let is_live =
        |table: &PathBuf| live.iter().any(|it| table.ends_with(it.name.trim_matches('/')));
    numbered_files(path, "sst")?.iter().filter(|it| !is_live(it)).try_for_each(fs::remove_file)
}

fn create(path: &Path, sizes: Sizes) -> Result<(), DiskError> {
    // The folder itself stays, as the sign that nothing was ever stored.
    let empty = || fs::read_dir(path)?.try_for_each(|entry| fs::remove_file(entry?.path()));
    empty().map_err(io_failure(path))?;
    Database::create(path, sizes).map(drop)
}

/// Opens the tables, provided that the manifest is whole and reaches as far as `logged_from`.
pub(super) fn open_tables(
    path: &Path,
    sizes: Sizes,
    logged_from: Option<u64>,
) -> Result<Database, DiskError> {
    let read = |name: &str| match fs::read(path.join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(damaged(path, format!("{name} is missing")))
        }
        read => read.map_err(io_failure(path)),
    };
    let current = String::from_utf8(read("CURRENT")?).unwrap_or_default();
    let name = current.trim_end();
    if name.strip_prefix("MANIFEST-").is_none_or(|number| number.parse::<u64>().is_err()) {
        return Err(damaged(path, "CURRENT does not name a manifest".into()));
    }
    if let Condition::Damaged { intact_bytes } =
        wal_format::read(&read(name)?, Contents::Edits, |_| ())
    {
        return Err(damaged(path, format!("{name} is unreadable at byte {intact_bytes}")));
    }
    let tables = match Database::open_tables(path, sizes) {
        Err(DiskError::Damaged { cause, .. }) => Err(damaged(path, format!("{name}: {cause}"))),
        opened => opened,
    }?;
    if logged_from.is_some_and(|first| first > tables.rocks.latest_sequence_number() + 1) {
        return Err(damaged(path, format!("the end of {name}, or a .log file, is missing")));
    }
    Ok(tables)
}

/// What the write-ahead logs hold.
#[derive(Default)]
struct Logs {
    /// From this sequence number on they hold every change. Earlier ones were flushed or ingested.
    unbroken_from: Option<u64>,
    next_sequence: Option<u64>,
    bytes: u64,
    /// Each log, with the length of its intact part.
    files: Vec<(PathBuf, u64)>,
}

impl Logs {
    fn read(folder: &Path) -> Result<Self, DiskError> {
        let mut logs = Self::default();
        let mut tear = None;
        for path in numbered_files(folder, "log").map_err(io_failure(folder))? {
            let file = fs::read(&path).map_err(io_failure(&path))?;
            let mut has_batches = false;
            let condition = wal_format::read(&file, Contents::Batches, |batch| {
                has_batches = true;
                logs.follow(batch);
            });
            let fault = |at| damaged(folder, unreadable(&path, at));
            if let Some(earlier) = tear.take_if(|_| has_batches) {
                return Err(earlier);
            }
            let length = match condition {
                Condition::Intact => file.len(),
                Condition::Damaged { intact_bytes } => return Err(fault(intact_bytes)),
                Condition::Torn { intact_bytes } => {
                    tear.get_or_insert(fault(intact_bytes));
                    intact_bytes
                }
            };
            logs.bytes += length as u64;
            logs.files.push((path, length as u64));
        }
        if logs.files.is_empty() {
            return Err(damaged(folder, "its write-ahead log, a .log file, is missing".into()));
        }
        Ok(logs)
    }

    fn follow(&mut self, batch: &[u8]) {
        let Some(sequences) = wal_format::sequences(batch) else { return };
        if self.next_sequence.is_none_or(|next| sequences.start > next) {
            self.unbroken_from = Some(sequences.start);
        }
        self.next_sequence = Some(sequences.end);
    }

    /// Also syncs the logs, which RocksDB does not do again for those that it keeps.
    fn cut_torn_ends(&self) -> io::Result<()> {
        for (path, length) in &self.files {
            let file = File::options().write(true).open(path)?;
            let torn_bytes = file.metadata()?.len().saturating_sub(*length);
            if torn_bytes > 0 {
                file.set_len(*length)?;
                let path = path.display();
                tracing::info!("dropped {torn_bytes} bytes of an unfinished write from {path}");
            }
            file.sync_all()?;
        }
        Ok(())
    }

    /// Writes the newest log over itself. A failed sync leaves its end in the page cache as if that
    /// were stored, and a second sync alone would not store it.
    fn write_last_again(&self) -> io::Result<()> {
        let Some((path, _)) = self.files.iter().rfind(|(_, length)| *length > 0) else {
            return Ok(());
        };
        let file = File::options().write(true).open(path)?;
        file.write_all_at(&fs::read(path)?, 0)?;
        file.sync_all()
    }
}

fn unreadable(log: &Path, offset: usize) -> String {
    format!("{} is unreadable at byte {offset}, and later writes follow", log.display())
}

/// The files called `NUMBER.extension`, oldest first.
pub(super) fn numbered_files(folder: &Path, extension: &str) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if file_number(&path).is_some() && path.extension().is_some_and(|it| it == extension) {
            files.push(path);
        }
    }
    files.sort_by_key(|path| file_number(path));
    Ok(files)
}

pub(super) fn file_number(path: &Path) -> Option<u64> {
    path.file_stem()?.to_str()?.parse().ok()
}
