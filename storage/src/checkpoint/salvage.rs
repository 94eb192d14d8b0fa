//! Copying what is readable out of a damaged database into a new one.
//!
//! RocksDB's own repair is only a last resort here. It discards a whole table for one bad block,
//! the rest of a log's block for one bad byte, and logged changes to a family without tables.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rocksdb::{DB, DBRawIterator, WriteBatch};

use super::column::{Change, Column};
use super::database::Database;
use super::errors::{io_failure, rocks_failure};
use super::ingestion;
use super::options::{self, Sizes};
use super::recovery::{file_number, numbered_files, open_tables};
use super::relink::Links;
use super::wal_format::{self, Condition, Contents};
use crate::disk::{DiskError, Durability, Family, key_after};
use crate::folder::data_dir::{self, DATABASE, SALVAGED_DATABASE};

const WORKSPACE: &str = "salvage.tmp";
const BATCH_BYTES: usize = 256 << 10;

/// Replaces the database in `folder`, keeps the old one unchanged, and returns an account.
pub(super) fn rebuild(folder: &Path, sizes: Sizes, cause: &str) -> Result<String, DiskError> {
    let (old, workspace) = (folder.join(DATABASE), folder.join(WORKSPACE));
    let (new, salvaged) = (workspace.join("new"), folder.join(SALVAGED_DATABASE));
    // Either may be left from a salvage that was cut short.
    let _ = (fs::remove_dir_all(&workspace), fs::remove_dir_all(&salvaged));
    let result = copy_database(&old, &new, sizes).and_then(|findings| {
        let aside = unused_name(folder);
        data_dir::rename(&new, &salvaged)
            .and_then(|()| data_dir::rename(&old, &aside))
            .and_then(|()| data_dir::rename(&salvaged, &old))
            .map_err(io_failure(folder))?;
        Ok(format!(
            "The data was damaged: {cause}.\n{}\nThe old files are in {}; delete that folder once \
             you no longer need them.",
            findings.join("\n"),
            aside.display()
        ))
    });
    let _ = fs::remove_dir_all(&workspace);
    result
}

fn unused_name(folder: &Path) -> PathBuf {
    let mut names = (1u64..).map(|number| folder.join(format!("damaged-{number}")));
    names.find(|name| !name.exists()).expect("a folder holds finitely many names")
}

fn copy_database(old: &Path, new: &Path, sizes: Sizes) -> Result<Vec<String>, DiskError> {
    let logs = numbered_files(old, "log").map_err(io_failure(old))?;
    let mut copy =
        Salvage { target: Database::create(new, sizes)?, batch: Vec::new(), batch_bytes: 0 };
    let mut findings = Vec::new();

    let mut gaps = Vec::new();
    let tables = match open_tables(old, sizes, first_sequence(&logs)?) {
        Ok(tables) => {
            for family in Family::ALL.into_iter().filter(|it| tables.has_column(Column::Of(*it))) {
                gaps.extend(copy.copy_around_damage(&tables, family)?);
            }
            findings.extend(gaps.iter().map(Gap::describe));
            Some(tables)
        }
        Err(DiskError::Damaged { .. }) => {
            findings.push("The list of tables was rebuilt from the tables themselves.".into());
            gaps.extend(Family::ALL.map(|family| Gap { family, from: Vec::new(), until: None }));
            None
        }
        Err(unavailable) => return Err(unavailable),
    };
    // One bad block also hides what other tables hold in its range of keys.
    let repair = || Repaired::build(old, new, sizes);
    let mut repaired = (!gaps.is_empty()).then(repair).transpose()?;
    if let Some(repaired) = &repaired {
        gaps.iter().try_for_each(|gap| copy.fill(&repaired.tables, gap))?;
    }
    copy.commit()?;
    for log in &logs {
        findings.extend(replay(log, &copy.target)?);
    }

    // Only now is it known which bodies are wanted.
    let mut links = Links::read(&copy.target)?;
    tables.iter().try_for_each(|tables| links.fetch(tables))?;
    if !links.are_whole() {
        let built = repaired.take().map_or_else(repair, Ok)?;
        let repaired = repaired.insert(built);
        links.fetch(&repaired.tables)?;
        links.fetch(&repaired.ingested)?;
    }
    for name in repaired.iter().flat_map(|it| &it.unreadable) {
        findings.push(format!("The table {name} could not be read in full."));
    }
    if let lost @ 1.. = links.settle()? {
        findings.push(format!("Messages whose content was lost: {lost}."));
    }
    copy.target.flush()?;
    findings.push("All else that could be read was kept.".into());
    Ok(findings)
}

fn first_sequence(logs: &[PathBuf]) -> Result<Option<u64>, DiskError> {
    let Some(log) = logs.first() else { return Ok(None) };
    let mut first = None;
    let file = fs::read(log).map_err(io_failure(log))?;
    let condition = wal_format::read(&file, Contents::Batches, |batch| {
        first = first.or(wal_format::sequence(batch));
    });
    // A log that has lost its first batch says nothing about the tables.
    Ok(first.filter(|_| condition != Condition::Damaged { intact_bytes: 0 }))
}

/// Writes the whole batches of `log` to `target`, and reports any that are not.
fn replay(log: &Path, target: &Database) -> Result<Option<String>, DiskError> {
    let file = fs::read(log).map_err(io_failure(log))?;
    let (mut batches, mut written) = (0, Ok(()));
    let condition = wal_format::read(&file, Contents::Batches, |batch| {
        if written.is_ok() {
            written = target.rocks.write(WriteBatch::from_data(batch));
            batches += 1;
        }
    });
    written.map_err(rocks_failure(target.path()))?;
    let (Condition::Torn { intact_bytes } | Condition::Damaged { intact_bytes }) = condition else {
        return Ok(None);
    };
    let name = log.file_name().unwrap_or_default().display();
    Ok(Some(format!(
        "The log {name} lost at least one write, the first at byte {intact_bytes}; {batches} \
         others were kept."
    )))
}

/// The old tables, read without the manifest.
struct Repaired {
    tables: Database,
    /// The tables of bodies that were ingested. Repair rejects them, since they name no column.
    ingested: Database,
    /// The names of the tables that are in neither.
    unreadable: Vec<String>,
}

impl Repaired {
    /// Works in folders beside `new`.
    fn build(old: &Path, new: &Path, sizes: Sizes) -> Result<Self, DiskError> {
        let tables = repair_tables(old, &new.with_file_name("repaired"), sizes)?;
        let ingested = Database::create(&new.with_file_name("ingested"), sizes)?;
        let mut unreadable = Vec::new();
        for table in numbered_files(&tables.path().join("lost"), "sst").unwrap_or_default() {
            // RocksDB adopts no table that a flush or a compaction has written.
            if ingestion::adopt(&ingested, vec![table.clone()]).is_err() {
                unreadable.push(table.file_name().unwrap_or_default().display().to_string());
            }
        }
        Ok(Self { tables, ingested, unreadable })
    }
}

/// Has RocksDB build a database at `path` from the tables of `old` that are wholly readable.
fn repair_tables(old: &Path, path: &Path, sizes: Sizes) -> Result<Database, DiskError> {
    // Repair knows a column only from its tables, so each gets one that deletes an unused key.
    let empty = Database::create(path, sizes)?;
    let deletions: Vec<_> = Column::all().map(|it| Change::delete(it, &[0xff; 64])).collect();
    empty.write(&deletions, Durability::Os)?;
    empty.flush()?;
    drop(empty);
    link_tables(old, path).map_err(io_failure(path))?;
    DB::repair(&options::database(sizes), path).map_err(rocks_failure(path))?;
    Database::open_tables(path, sizes)
}

/// Adds the tables of `old` to those in `new`, which are renumbered to make way.
fn link_tables(old: &Path, new: &Path) -> io::Result<()> {
    let (tables, own) = (numbered_files(old, "sst")?, numbered_files(new, "sst")?);
    let highest = tables.iter().chain(&own).filter_map(|it| file_number(it)).max().unwrap_or(0);
    for (number, table) in (highest + 1..).zip(own) {
        fs::rename(table, new.join(format!("{number:06}.sst")))?;
    }
    for table in tables {
        let link = new.join(table.file_name().unwrap_or_default());
        fs::hard_link(&table, &link).or_else(|_| fs::copy(&table, &link).map(drop))?;
    }
    Ok(())
}

/// Keys that could not be read.
struct Gap {
    family: Family,
    from: Vec<u8>,
    until: Option<Vec<u8>>,
}

impl Gap {
    fn describe(&self) -> String {
        let family = self.family.name();
        format!("A run of `{family}` entries was unreadable; some are lost or out of date.")
    }
}

struct Salvage {
    target: Database,
    batch: Vec<Change<'static>>,
    batch_bytes: usize,
}

impl Salvage {
    fn copy_around_damage(
        &mut self,
        source: &Database,
        family: Family,
    ) -> Result<Vec<Gap>, DiskError> {
        let mut gaps = Vec::new();
        let mut from = Vec::new();
        let mut cursor = source.bulk_cursor(family);
        loop {
            cursor.seek(&from);
            while let Some((key, value)) = cursor.item() {
                self.put(family, key, value)?;
                from = key_after(key);
                cursor.next();
            }
            if cursor.status().is_ok() {
                return Ok(gaps);
            }
            let landing = seek_past_damage(&mut cursor, &from);
            // The seek may have overshot, so walk back to the damage.
            let mut until = landing.clone();
            while let Some((key, value)) = cursor.item().filter(|(key, _)| **key >= *from) {
                self.put(family, key, value)?;
                until = Some(key.to_vec());
                cursor.prev();
            }
            gaps.push(Gap { family, from, until });
            let Some(landing) = landing else { return Ok(gaps) };
            from = key_after(&landing);
        }
    }

    fn fill(&mut self, source: &Database, gap: &Gap) -> Result<(), DiskError> {
        if !source.has_column(Column::Of(gap.family)) {
            return Ok(());
        }
        let mut cursor = source.bulk_cursor(gap.family);
        cursor.seek(&gap.from);
        let is_in_gap = |key: &[u8]| gap.until.as_deref().is_none_or(|until| key < until);
        while let Some((key, value)) = cursor.item().filter(|(key, _)| is_in_gap(key)) {
            self.put(gap.family, key, value)?;
            cursor.next();
        }
        cursor.status().map_err(rocks_failure(source.path()))
    }

    fn put(&mut self, family: Family, key: &[u8], value: &[u8]) -> Result<(), DiskError> {
        self.batch.push(Change::put(family, key.to_vec(), value.to_vec()));
        self.batch_bytes += key.len() + value.len();
        if self.batch_bytes < BATCH_BYTES { Ok(()) } else { self.commit() }
    }

    fn commit(&mut self) -> Result<(), DiskError> {
        self.batch_bytes = 0;
        self.target.write(&std::mem::take(&mut self.batch), Durability::Os).map(drop)
    }
}

/// Tries ever longer jumps from `from` until one lands on a readable key, which it returns. If
/// none does, it leaves the cursor on the last key, should that be readable.
fn seek_past_damage(cursor: &mut DBRawIterator, from: &[u8]) -> Option<Vec<u8>> {
    let from = key_after(from);
    for depth in (0..from.len()).rev() {
        for byte in (from[depth]..=u8::MAX).skip(1) {
            cursor.seek([&from[..depth], &[byte]].concat());
            if let Some(key) = cursor.key() {
                return Some(key.to_vec());
            }
        }
    }
    cursor.seek_to_last();
    None
}
