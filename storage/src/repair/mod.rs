//! Makes a store consistent after some of its keys were lost, or went back to older values.
//!
//! Where the evidence leaves a choice, a repair delivers a message again rather than lose it.
//!
//! It runs after `checkpoint/salvage.rs` has made the database readable. Start at `shard`.

mod checkpoint;
mod draft;
mod queues;
mod report;
mod shard;

use std::sync::Arc;

pub use self::report::RepairReport;
use self::shard::RepairedShard;
use crate::disk::{Disk, Durability, Family, Write};
use crate::error::StoreError;
use crate::format::{CLOCK_KEY, decode, encode};
use crate::ids::ShardId;
use crate::time;
use crate::time::ClockReading;

/// Repairs the store in one atomic write, or writes nothing if it is consistent. No engine may be
/// using `disk`.
pub fn repair(disk: Arc<dyn Disk>, shards: u8) -> Result<RepairReport, StoreError> {
    let shards = ShardId::all(shards).map(|id| RepairedShard::load(id, disk.clone()));
    let mut shards: Vec<RepairedShard> = shards.collect::<Result<_, _>>()?;
    RepairedShard::reconcile(&mut shards);

    let (mut report, mut batch) = (RepairReport::default(), Vec::new());
    let clock = disk.get(Family::Meta, CLOCK_KEY)?;
    let now = shards.iter().map(RepairedShard::now).max().unwrap_or_default();
    // Only a store that never committed has no clock. The downtime is unknown, and counts as none.
    if clock.map_or(now.0 > 0, |value| decode::<ClockReading>(Family::Meta, &value).is_err()) {
        let value = encode(&ClockReading { now, wall: time::wall() });
        batch.push(Write::Put { family: Family::Meta, key: CLOCK_KEY.into(), value: value.into() });
        report.records_corrected += 1;
    }
    for shard in shards {
        report.add(shard.finish(&mut batch)?);
    }
    if !batch.is_empty() {
        disk.write(&batch, Durability::Fsync)?;
    }
    Ok(report)
}
