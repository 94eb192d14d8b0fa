//! Writes the bodies of a large batch straight into tables, which RocksDB then adopts.
//!
//! They pass through neither the write-ahead log nor a write buffer. Their numbers follow all
//! earlier ones, so the tables overlap none and go to the last level. No compaction touches them
//! there until some of their bodies are deleted.
//!
//! The rest of the batch is logged afterwards, and that is when it takes effect. If it never does,
//! the next opening deletes the bodies.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rocksdb::{IngestExternalFileOptions, LiveFile, SstFileWriter};

use super::column::{Change, Column};
use super::database::Database;
use super::errors::{io_failure, rocks_failure};
use super::placement::{self, Plan};
use super::pointer::BodyNumber;
use super::recovery::{OPENING_BYTES, file_number, numbered_files};
use super::{options, space};
use crate::disk::DiskError;
use crate::folder::data_dir;

/// The extension of a table that RocksDB has not adopted yet. Its name is its first key.
const UNFINISHED: &str = "bodies";

/// Stores the bodies that `plan` ingests, durably, and returns how many bytes they took.
pub(super) fn ingest(database: &Database, plan: &Plan<'_>) -> Result<u64, DiskError> {
    if plan.ingested.is_empty() {
        return Ok(0);
    }
    let (tables, bytes) = write_tables(database, plan)?;
    check_room(database.path(), plan).map_err(io_failure(database.path()))?;
    // With a snapshot open, the tables take a sequence number. The gap that this leaves in the
    // write-ahead log shows recovery that the manifest must list them.
    let _snapshot = database.rocks.snapshot();
    adopt(database, tables).map(|()| bytes)
}

/// Moves `tables` of bodies into the database.
pub(super) fn adopt(database: &Database, tables: Vec<PathBuf>) -> Result<(), DiskError> {
    let mut options = IngestExternalFileOptions::default();
    options.set_move_files(true);
    let bodies = database.column(Column::Bodies);
    let adopted = database.rocks.ingest_external_file_cf_opts(bodies, &options, tables);
    adopted.map_err(rocks_failure(database.path()))
}

fn write_tables(database: &Database, plan: &Plan<'_>) -> Result<(Vec<PathBuf>, u64), DiskError> {
    let options = options::ingested_tables(database.sizes);
    let mut bodies = plan.ingested.iter().peekable();
    let (mut tables, mut bytes) = (Vec::new(), 0);
    while let Some((first, _)) = bodies.peek() {
        let first = u64::from_be_bytes(first.key());
        let path = database.path().join(format!("{first}.{UNFINISHED}"));
        let mut table = SstFileWriter::create(&options);
        table.open(&path).map_err(rocks_failure(database.path()))?;
        while table.file_size() < database.sizes.table_bytes()
            && let Some((number, body)) = bodies.next()
        {
            table.put(number.key(), body).map_err(rocks_failure(database.path()))?;
        }
        table.finish().map_err(rocks_failure(database.path()))?;
        bytes += table.file_size();
        tables.push(path);
    }
    Ok((tables, bytes))
}

/// Only an open database can delete the tables that it has adopted. So they must not take the room
/// that the rest of the batch needs, or that opening does.
fn check_room(folder: &Path, plan: &Plan<'_>) -> io::Result<()> {
    let logged_bytes = plan.changes.iter().map(Change::size_bound).sum::<usize>() as u64;
    if space::volume(folder)?.free_bytes < logged_bytes + 2 * OPENING_BYTES {
        return Err(rustix::io::Errno::NOSPC.into());
    }
    Ok(())
}

/// Deletes the tables that a failure has left unfinished, unless `live` lists them. If the manifest
/// cannot be synced, RocksDB deletes its links to the tables, though the entry may have landed.
pub(super) fn settle_unfinished(folder: &Path, live: &[LiveFile]) -> io::Result<()> {
    for table in numbered_files(folder, UNFINISHED)? {
        let first = file_number(&table).map(|number| number.to_be_bytes().to_vec());
        let bytes = table.metadata()?.len();
        let listed = live.iter().find(|it| it.start_key == first && it.size as u64 == bytes);
        match listed.map(|it| folder.join(it.name.trim_matches('/'))) {
            Some(name) if !name.exists() => data_dir::rename(&table, &name)?,
            _ => fs::remove_file(table)?,
        }
    }
    Ok(())
}

/// Deletes the tables of a batch that was cut short after they were adopted.
pub(super) fn delete_orphans(database: &Database) -> Result<(), DiskError> {
    let first = BodyNumber::after(placement::numbered(database)?, true).key();
    let bodies = database.column(Column::Bodies);
    let deleted = database.rocks.delete_file_in_range_cf(bodies, first, [0xff; 8]);
    deleted.map_err(rocks_failure(database.path()))
}
