//! A shard's view of the disk: the last checkpoint, under the changes made since.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;

use crate::disk::{Disk, Family, Scan, Write};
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
    changes: [Changes; Family::ALL.len()],
    /// Roughly the bytes that the next checkpoint frees from memory or saves a recovery from
    /// reading.
    pub(crate) weight: usize,
    /// Roughly how many keys it writes: the changes, and the entries that queues hold in memory.
    pub(crate) keys: usize,
}

impl Tables {
    pub(crate) fn new(shard: ShardId, disk: Arc<dyn Disk>) -> Self {
        Self { shard, disk, changes: Default::default(), weight: 0, keys: 0 }
    }

    pub(crate) fn key(&self, numbers: &[u64], rest: &[u8]) -> Vec<u8> {
        format::key(self.shard, numbers, rest)
    }

    pub(crate) fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        match self.changes[family as usize].get(key) {
            Some(change) => Ok(change.clone()),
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

    /// Shows `visit` the keys in `from..until`, in order.
    pub(crate) fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: impl FnMut(&[u8], &[u8]) -> Result<Scan, StoreError>,
    ) -> Result<(), StoreError> {
        if from >= until {
            return Ok(());
        }
        let changes = &self.changes[family as usize];
        let ahead = range(changes, from, until);
        let mut merge = Merge { changes, ahead, until, visit, end: None };
        self.disk.scan(family, from, until, &mut |key, value| merge.stored(key, value))?;
        while merge.end.is_none()
            && let Some((key, change)) = merge.ahead.next()
        {
            merge.show(key, change.as_deref());
        }
        merge.end.unwrap_or(Ok(()))
    }

    /// Shows `visit` every key of this shard in `family`.
    pub(crate) fn scan_all(
        &self,
        family: Family,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        self.scan(family, &self.key(&[], &[]), &format::end_of(self.shard), |key, value| {
            visit(key, value).map(|()| Scan::Next)
        })
    }

    /// Moves the changes to `batch`, which must be written before the next read.
    pub(super) fn drain_into(&mut self, batch: &mut Vec<Write>) {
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

type Ahead<'a> = Peekable<std::collections::btree_map::Range<'a, Vec<u8>, Option<Bytes>>>;

fn range<'a>(changes: &'a Changes, from: &[u8], until: &[u8]) -> Ahead<'a> {
    changes.range::<[u8], _>((Bound::Included(from), Bound::Excluded(until))).peekable()
}

/// Interleaves the changes with a scan of the disk.
struct Merge<'a, V> {
    changes: &'a Changes,
    ahead: Ahead<'a>,
    until: &'a [u8],
    visit: V,
    end: Option<Result<(), StoreError>>,
}

impl<V: FnMut(&[u8], &[u8]) -> Result<Scan, StoreError>> Merge<'_, V> {
    fn stored(&mut self, key: &[u8], value: &[u8]) -> Scan {
        while let Some((changed, change)) = self.ahead.next_if(|(changed, _)| &changed[..] <= key) {
            match self.show(changed, change.as_deref()) {
                Scan::Next if changed != key => {}
                Scan::Seek(to) if &to[..] <= key => {}
                step => return step,
            }
        }
        self.show(key, Some(value))
    }

    fn show(&mut self, key: &[u8], value: Option<&[u8]>) -> Scan {
        let Some(value) = value else { return Scan::Next };
        match (self.visit)(key, value) {
            Ok(Scan::Next) => Scan::Next,
            Ok(Scan::Seek(to)) if &to[..] < self.until => {
                self.ahead = range(self.changes, &to, self.until);
                Scan::Seek(to)
            }
            end => {
                self.end = Some(end.map(drop));
                Scan::Stop
            }
        }
    }
}
