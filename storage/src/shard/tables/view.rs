//! Reads and changes a shard's keys. The changes stay in memory until a checkpoint takes them.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::layers::Layers;
use super::merge::{self, Visit};
use crate::disk::{Disk, DiskError, Family, Scan, Write};
use crate::error::StoreError;
use crate::format;
use crate::ids::ShardId;

/// `None` is a deletion.
type Changes = BTreeMap<Vec<u8>, Option<Bytes>>;

/// What a change takes in memory beyond its key and value.
const CHANGE_OVERHEAD: usize = 96;

pub(crate) struct Tables {
    pub(crate) shard: ShardId,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) layers: Layers,
    changes: [Changes; Family::ALL.len()],
    /// Roughly the bytes that the next checkpoint frees from memory.
    pub(crate) weight: usize,
    /// Roughly how many keys it writes: the changes, and the entries that queues hold in memory.
    pub(crate) keys: usize,
}

impl Tables {
    pub(crate) fn new(shard: ShardId, disk: Arc<dyn Disk>) -> Self {
        Self {
            shard,
            disk,
            layers: Layers::default(),
            changes: Default::default(),
            weight: 0,
            keys: 0,
        }
    }

    pub(crate) fn key(&self, numbers: &[u64], rest: &[u8]) -> Vec<u8> {
        format::key(self.shard, numbers, rest)
    }

    pub(crate) fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        let change = self.changes[family as usize].get(key).cloned();
        match change.or_else(|| self.layers.get(family, key)) {
            Some(change) => Ok(change),
            None => Ok(self.disk.get(family, key)?),
        }
    }

    pub(crate) fn load<T: DeserializeOwned>(
        &self,
        family: Family,
        key: &[u8],
    ) -> Result<Option<T>, StoreError> {
        self.get(family, key)?.map(|value| format::decode(family, &value)).transpose()
    }

    pub(crate) fn put(&mut self, family: Family, key: Vec<u8>, value: impl Into<Bytes>) {
        let value = value.into();
        self.weight += CHANGE_OVERHEAD + key.len() + value.len();
        self.keys += usize::from(self.changes[family as usize].insert(key, Some(value)).is_none());
    }

    pub(crate) fn delete(&mut self, family: Family, key: Vec<u8>) {
        self.weight += CHANGE_OVERHEAD + key.len();
        self.keys += usize::from(self.changes[family as usize].insert(key, None).is_none());
    }

    /// Counts an entry that a queue holds in memory.
    #[inline]
    pub(crate) fn hold(&mut self, weight: usize) {
        (self.weight, self.keys) = (self.weight + weight, self.keys + 1);
    }

    #[inline]
    pub(crate) fn let_go(&mut self, weight: usize) {
        (self.weight, self.keys) = (self.weight - weight, self.keys - 1);
    }

    /// Shows `visit` the keys in `from..until`, in order.
    pub(crate) fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<Scan, StoreError>,
    ) -> Result<(), StoreError> {
        let changes_from = |from: &[u8]| {
            let range = (Bound::Included(from), Bound::Excluded(until));
            let changes = self.changes[family as usize].range::<[u8], _>(range);
            changes.map(|(key, change)| (&key[..], change.as_deref()))
        };
        let mut failure = None;
        let mut visit = |key: &[u8], value: &[u8]| {
            visit(key, value).unwrap_or_else(|error| {
                failure = Some(error);
                Scan::Stop
            })
        };
        let scan_below = |visit: Visit<'_>| self.scan_checkpoint(family, from, until, visit);
        merge::scan((from, until), changes_from, scan_below, &mut visit)?;
        failure.map_or(Ok(()), Err)
    }

    /// Scans the keys as they were at the last checkpoint.
    pub(crate) fn scan_checkpoint(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: Visit<'_>,
    ) -> Result<(), DiskError> {
        let scan_disk = |visit: Visit<'_>| self.disk.scan(family, from, until, visit);
        self.layers.scan(family, (from, until), &scan_disk, visit)
    }

    /// Shows `visit` every key of this shard in `family`.
    pub(crate) fn scan_all(
        &self,
        family: Family,
        visit: impl FnMut(&[u8], &[u8]) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        self.scan_range(family, (self.key(&[], &[]), format::end_of(self.shard)), visit)
    }

    /// Shows `visit` every key in `from..until`.
    pub(crate) fn scan_range(
        &self,
        family: Family,
        (from, until): (Vec<u8>, Vec<u8>),
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        self.scan(family, &from, &until, |key, value| visit(key, value).map(|()| Scan::Next))
    }

    /// Moves the changes to `batch`.
    pub(crate) fn drain_into(&mut self, batch: &mut Vec<Write>) {
        for family in Family::ALL {
            let changes = std::mem::take(&mut self.changes[family as usize]);
            batch.extend(changes.into_iter().map(|(key, change)| match change {
                Some(value) => Write::Put { family, key, value },
                None => Write::Delete { family, key },
            }));
        }
        (self.weight, self.keys) = (0, 0);
    }
}
