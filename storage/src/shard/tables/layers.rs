//! A shard's checkpoints that are on their way to the disk. Reads look at them first.

use std::sync::Arc;

use bytes::Bytes;

use super::merge::{self, Change, Visit};
use crate::disk::{DiskError, Family, Write};
use crate::store::Checkpoint;

#[derive(Clone, Default)]
pub(crate) struct Layers {
    /// The oldest first. The writes of each are in order of family and key, and none deletes a range.
    unwritten: Vec<Arc<Checkpoint>>,
    /// The last entry of the log that the released ones cover, until that is taken.
    covered: Option<u64>,
}

impl Layers {
    /// Puts a shard's `writes` into the order that a layer needs. Of two for one key, the later stays.
    pub(crate) fn sort(writes: &mut Vec<Write>) {
        writes.sort_by(|a, b| a.place().cmp(&b.place()));
        writes.dedup_by(|later, earlier| {
            let is_same = later.place() == earlier.place();
            if is_same {
                std::mem::swap(later, earlier);
            }
            is_same
        });
    }

    pub(crate) fn push(&mut self, checkpoint: Arc<Checkpoint>) {
        self.unwritten.push(checkpoint);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.unwritten.is_empty() && self.covered.is_none()
    }

    /// Drops those that the disk has now.
    pub(crate) fn release(&mut self) {
        let written = self.unwritten.iter().take_while(|it| it.is_written()).count();
        self.covered =
            self.unwritten.drain(..written).map(|it| it.covers).fold(self.covered, Option::max);
    }

    /// Releases, and returns how far the log is covered now, if that is news.
    pub(crate) fn take_covered(&mut self) -> Option<u64> {
        self.release();
        self.covered.take()
    }

    /// `None` if no layer changes the key.
    pub(super) fn get(&self, family: Family, key: &[u8]) -> Option<Option<Bytes>> {
        self.unwritten.iter().rev().find_map(|layer| {
            let index = layer.writes.binary_search_by(|it| it.place().cmp(&(family, key))).ok()?;
            Some(value_of(&layer.writes[index]).cloned())
        })
    }

    /// Scans `range` of `family`. `scan_disk` scans the same under all layers.
    pub(crate) fn scan(
        &self,
        family: Family,
        range: (&[u8], &[u8]),
        scan_disk: &dyn Fn(Visit<'_>) -> Result<(), DiskError>,
        visit: Visit<'_>,
    ) -> Result<(), DiskError> {
        scan(&self.unwritten, family, range, scan_disk, visit)
    }
}

fn scan(
    layers: &[Arc<Checkpoint>],
    family: Family,
    range: (&[u8], &[u8]),
    scan_disk: &dyn Fn(Visit<'_>) -> Result<(), DiskError>,
    visit: Visit<'_>,
) -> Result<(), DiskError> {
    let Some((top, below)) = layers.split_last() else { return scan_disk(visit) };
    let index_of = |key: &[u8]| top.writes.partition_point(|it| it.place() < (family, key));
    let changes_from =
        |from: &[u8]| top.writes[index_of(from)..index_of(range.1)].iter().map(change);
    merge::scan(range, changes_from, |visit| scan(below, family, range, scan_disk, visit), visit)
}

fn change(write: &Write) -> Change<'_> {
    (write.place().1, value_of(write).map(|value| &value[..]))
}

fn value_of(write: &Write) -> Option<&Bytes> {
    if let Write::Put { value, .. } = write { Some(value) } else { None }
}
