//! Upgrades a folder of format 1, whose database also holds what now belongs in the journal.
//!
//! 1. The logs and the node's own keys are copied to a new journal. The database is only read.
//! 2. The manifest is marked with format 2. Until then the old release may run on the folder again,
//!    so a journal that an earlier attempt has left is worth nothing.
//! 3. The copied keys are deleted from the database, at this start or at the next.

use bytes::Bytes;

use super::Error;
use super::data_dir::{DATABASE, DataDir, DataDirError, RESERVE, failed_at};
use super::journal_dir::JournalDir;
use crate::checkpoint::{ReadOnly, Volume, reserve_bytes, volume};
use crate::disk::{Disk, DiskError, Durability, Family, Scan, Snapshot, Write, key_after};
use crate::encoding::Encoded;
use crate::format::FORMAT;
use crate::ids::ShardId;
use crate::journal::{self, Record};

/// The keys in `meta` that move to the journal.
const NODE_KEYS: [&[u8]; 4] = [b"\xffclock", b"\xffcluster", b"\xffnode", b"\xffroster"];

/// Past every shard's keys.
const END: &[u8] = &[0xff];

const BATCH_BYTES: usize = 1 << 20;

/// For the manifest, and for what RocksDB writes when it opens.
const SPARE_BYTES: u64 = 512 << 10;

/// Steps 1 and 2.
pub(super) fn upgrade(dir: &DataDir, journal_dir: &JournalDir) -> Result<(), Error> {
    let database = dir.path().join(DATABASE);
    // The old release's first start was cut short.
    if !database.exists() {
        journal_dir.remove()?;
        journal_dir.open(Durability::Os, &Default::default())?;
        return Ok(dir.record()?);
    }
    upgrade_from(&ReadOnly::open(&database, &[Family::Log, Family::Meta])?, dir, journal_dir)
}

pub(super) fn upgrade_from(
    source: &dyn Snapshot,
    dir: &DataDir,
    journal_dir: &JournalDir,
) -> Result<(), Error> {
    // An old manifest may have been put back after step 3. The journal then has the only copy.
    if !has_keys_to_move(source)? && journal_dir.has_segments()? {
        return Ok(dir.record()?);
    }
    journal_dir.remove()?;
    check_room(source, dir, journal_dir)?;
    let copy = || {
        let journal = journal_dir.open(Durability::Os, &Default::default())?;
        for_each_batch(source, |records| journal.write(records))?;
        journal.seal()
    };
    copy().inspect_err(|_| _ = journal_dir.remove())?;
    dir.record()?;
    tracing::info!(
        was = 1,
        "the data folder now has format {FORMAT}, which an earlier KeelMQ refuses"
    );
    Ok(())
}

/// Every commit of format 1 stores the clock.
pub(super) fn has_keys_to_move(source: &dyn Snapshot) -> Result<bool, DiskError> {
    let mut is_found = false;
    source.scan(Family::Meta, END, &[0xff, 0xff], &mut |key, _| {
        is_found |= NODE_KEYS.contains(&key);
        Scan::Next
    })?;
    Ok(is_found)
}

/// Step 3. It writes nothing once that is done.
pub(super) fn delete_moved_keys(disk: &dyn Disk) -> Result<(), DiskError> {
    let mut writes = Vec::new();
    disk.scan(Family::Log, &[], END, &mut |_, _| {
        writes.push(Write::DeleteRange { family: Family::Log, from: vec![], until: END.into() });
        Scan::Stop
    })?;
    for key in NODE_KEYS {
        let delete = Write::Delete { family: Family::Meta, key: key.into() };
        writes.extend(disk.get(Family::Meta, key)?.map(|_| delete));
    }
    if writes.is_empty() { Ok(()) } else { disk.write(&writes, Durability::Fsync) }
}

/// The journal has to fit beside a whole reserve, which the start that follows may need.
fn check_room(source: &dyn Snapshot, dir: &DataDir, journal_dir: &JournalDir) -> Result<(), Error> {
    let mut weight = 0;
    for_each_batch(source, |records| {
        weight += records.iter().map(|record| record.weight() as u64).sum::<u64>();
        Ok(())
    })?;
    let path = dir.path();
    let Volume { total_bytes, free_bytes } = volume(path).map_err(failed_at(path))?;
    let journal_bytes = journal::file_bytes_for(weight, journal_dir.capacity_bytes);
    let needed_bytes = journal_bytes + SPARE_BYTES + reserve_bytes(total_bytes);
    let room_bytes =
        free_bytes.saturating_add(path.join(RESERVE).metadata().map_or(0, |it| it.len()));
    match needed_bytes.saturating_sub(room_bytes) {
        0 => Ok(()),
        missing_bytes => {
            Err(DataDirError::NoRoomToUpgrade { path: path.into(), missing_bytes }.into())
        }
    }
}

/// Shows `visit` all that belongs in the journal, about [`BATCH_BYTES`] at a time.
fn for_each_batch(
    source: &dyn Snapshot,
    mut visit: impl FnMut(&[Record]) -> Result<(), DiskError>,
) -> Result<(), DiskError> {
    let mut next = Some(Vec::new());
    while let Some(from) = next.take() {
        let (mut records, mut bytes) = (Vec::new(), 0);
        source.scan(Family::Log, &from, END, &mut |key, value| {
            records.extend(entry(key, value).inspect(|record| bytes += record.weight()));
            next = (bytes >= BATCH_BYTES).then(|| key_after(key));
            if next.is_some() { Scan::Stop } else { Scan::Next }
        })?;
        visit(&records)?;
    }
    let mut values = Vec::new();
    source.scan(Family::Meta, &[], &[0xff, 0xff], &mut |key, value| {
        // A shard's Raft state is copied, and stays in the database as well.
        if matches!(key, [_, 1]) || NODE_KEYS.contains(&key) {
            values.push(Record::Value(key.into(), Some(Bytes::copy_from_slice(value))));
        }
        Scan::Next
    })?;
    visit(&values)
}

/// Format 1 stores no term with an entry.
fn entry(key: &[u8], value: &[u8]) -> Option<Record> {
    let (&shard, index) = key.split_first()?;
    let index = u64::from_be_bytes(index.try_into().ok()?);
    let entry = Encoded { bytes: Bytes::copy_from_slice(value), bodies: Vec::new() };
    Some(Record::Entry { shard: ShardId(shard), index, term: 0, entry })
}
