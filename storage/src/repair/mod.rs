//! Makes a store consistent after some of its keys were lost, or went back to older values.
//!
//! Where the evidence leaves a choice, a repair delivers a message again rather than lose it.
//!
//! It runs once the journal and the database have been salvaged. Start at `shard`.

mod backlogs;
mod checkpoint;
mod directory;
mod draft;
mod queues;
mod report;
mod shard;
mod wills;

pub use self::report::RepairReport;
use self::shard::RepairedShard;
use crate::disk::{Durability, Family, Write};
use crate::error::StoreError;
use crate::format::{CLOCK_KEY, SYNC_POINT_KEY, decode};
use crate::ids::ShardId;
use crate::store::{Storage, clock_record};
use crate::time;
use crate::time::ClockReading;

/// Repairs the store in one atomic write, or writes nothing if it is consistent. No lane may be using
/// `storage`.
pub fn repair(storage: &Storage, shards: u8) -> Result<RepairReport, StoreError> {
    repair_recovered(storage, shards, false)
}

/// The same for a store whose shards come from several replicas. That of the directory may be
/// consistent, and yet lack the latest changes.
pub fn repair_recovered(
    storage: &Storage,
    shards: u8,
    is_directory_behind: bool,
) -> Result<RepairReport, StoreError> {
    let shards = ShardId::all(shards).map(|id| RepairedShard::load(id, storage));
    let mut shards: Vec<RepairedShard> = shards.collect::<Result<_, _>>()?;
    RepairedShard::reconcile(&mut shards);

    let (mut report, mut batch) = (RepairReport::default(), Vec::new());
    let clock = storage.journal.value(CLOCK_KEY);
    let now = shards.iter().map(RepairedShard::now).max().unwrap_or_default();
    // Only a store that never committed has no clock. The downtime is unknown, and counts as none.
    if clock.map_or(now.0 > 0, |value| decode::<ClockReading>(Family::Meta, &value).is_err()) {
        storage.journal.append([clock_record(ClockReading { now, wall: time::wall() })]);
        storage.journal.flush()?;
        report.records_corrected += 1;
    }
    match storage.check_journal_age() {
        Err(error) if error.damage().is_some() => {
            batch.push(Write::Delete { family: Family::Meta, key: SYNC_POINT_KEY.into() });
            report.journal_has_lost_writes = true;
        }
        checked => checked?,
    }
    let may_lack_changes = is_directory_behind || report.journal_has_lost_writes;
    for shard in shards {
        report.add(shard.finish(may_lack_changes, &mut batch)?);
    }
    if !batch.is_empty() {
        storage.disk.write(&batch, Durability::Fsync)?;
    }
    Ok(report)
}
