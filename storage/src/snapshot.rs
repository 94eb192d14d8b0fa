//! Reads all the stored keys of a shard in bounded steps, for a backup or for another replica.

use serde::{Deserialize, Serialize};

use crate::admin::Totals;
use crate::disk::{DiskError, Family, Scan, Write};
use crate::format;
use crate::ids::ShardId;

const CHUNK_BYTES: usize = 512 << 10;

/// All that a checkpoint writes, except the header.
const FAMILIES: [Family; 9] = [
    Family::Directory,
    Family::Sessions,
    Family::Inflight,
    Family::Outbox,
    Family::Timers,
    Family::Delayed,
    Family::Retained,
    Family::Messages,
    Family::Queues,
];

/// A pass over a shard's keys in [`FAMILIES`], whatever they mean.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyCursor {
    shard: ShardId,
    /// The first key that has not been read: an index into [`FAMILIES`], and the key there.
    next: (usize, Vec<u8>),
}

type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Scan;

impl KeyCursor {
    pub(crate) fn new(shard: ShardId) -> Self {
        Self { shard, next: (0, format::key(shard, &[], &[])) }
    }

    /// Adds the next chunk's worth of keys to `writes`.
    pub(crate) fn read(
        &mut self,
        writes: &mut Vec<Write>,
        scan: impl Fn(Family, &[u8], &[u8], Visit<'_>) -> Result<(), DiskError>,
    ) -> Result<(), DiskError> {
        let (end, mut bytes) = (format::end_of(self.shard), 0);
        while let Some(&family) = FAMILIES.get(self.next.0)
            && bytes < CHUNK_BYTES
        {
            let mut next = (self.next.0 + 1, format::key(self.shard, &[], &[]));
            scan(family, &self.next.1, &end, &mut |key, value| {
                if bytes >= CHUNK_BYTES {
                    next = (self.next.0, key.to_vec());
                    return Scan::Stop;
                }
                bytes += key.len() + value.len();
                writes.push(Write::Put { family, key: key.to_vec(), value: value.to_vec().into() });
                Scan::Next
            })?;
            self.next = next;
        }
        Ok(())
    }

    pub(crate) fn is_done(&self) -> bool {
        self.next.0 == FAMILIES.len()
    }

    /// Whether `key` has been read already.
    pub(crate) fn has_passed(&self, family: Family, key: &[u8]) -> bool {
        let index = FAMILIES.iter().position(|known| *known == family);
        index.is_some_and(|index| (index, key) < (self.next.0, &self.next.1))
    }
}

/// Where the reading of a snapshot goes on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SnapshotCursor {
    Header,
    Keys(KeyCursor),
    /// Nothing more is wanted.
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotPage {
    pub(crate) writes: Vec<Write>,
    /// Of the whole snapshot.
    pub(crate) totals: Totals,
    /// `None` on the last page, after which the leader has dropped the snapshot.
    pub(crate) next: Option<SnapshotCursor>,
}
