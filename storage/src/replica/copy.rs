//! Copies a shard to another node while it is in use, a piece at a time.
//!
//! A shard's keys change only at checkpoints. The copy walks them in order, and repeats whatever a
//! checkpoint changes behind it. So it needs no snapshot, and ends at the latest checkpoint rather
//! than at the one that it began with.

use serde::{Deserialize, Serialize};

use super::Replica;
use crate::disk::{DiskError, Family, Scan, Write};
use crate::{ShardId, StoreError, format};

const PIECE_BYTES: usize = 512 << 10;

/// A copy is given up if the shard changes this much faster than its pieces are taken.
const MAX_BACKLOG_BYTES: usize = 32 << 20;

/// All that a checkpoint writes, except the header.
const FAMILIES: [Family; 8] = [
    Family::Sessions,
    Family::Inflight,
    Family::Outbox,
    Family::Timers,
    Family::Delayed,
    Family::Retained,
    Family::Messages,
    Family::Queues,
];

pub(super) struct Copying {
    walk: Walk,
    backlog: Vec<Write>,
    backlog_bytes: usize,
}

/// A pass over a shard's keys in [`FAMILIES`], whatever they mean.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Walk {
    shard: ShardId,
    /// The first key that has not been read: an index into [`FAMILIES`], and the key there.
    cursor: (usize, Vec<u8>),
}

type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Scan;

/// The receiver writes all pieces in order, onto a wiped shard.
#[derive(Debug, Serialize, Deserialize)]
pub struct Piece {
    pub writes: Vec<Write>,
    /// With the last piece, the copy stands at the sender's [`Replica::applied`].
    pub is_last: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error("the shard changes faster than it is copied")]
    Outrun,
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Deletes all that is stored of a shard.
pub fn wipe(shard: ShardId, writes: &mut Vec<Write>) {
    let (from, until) = (format::key(shard, &[], &[]), format::end_of(shard));
    let range = |family| Write::DeleteRange { family, from: from.clone(), until: until.clone() };
    writes.extend(Family::ALL.map(range));
}

impl Replica {
    /// Begins a copy, or goes on with it. No checkpoint may be waiting to be written.
    pub fn next_piece(&mut self) -> Result<Piece, CopyError> {
        let fresh = Copying { walk: Walk::new(self.id()), backlog: Vec::new(), backlog_bytes: 0 };
        let mut copying = self.copying.take().unwrap_or(fresh);
        if copying.backlog_bytes > MAX_BACKLOG_BYTES {
            return Err(CopyError::Outrun);
        }
        let mut writes = std::mem::take(&mut copying.backlog);
        copying.backlog_bytes = 0;
        let read = copying.walk.read(&mut writes, |family, from, until, visit| {
            self.disk.scan(family, from, until, visit)
        });
        read.map_err(StoreError::from)?;
        let is_last = copying.walk.is_done();
        if is_last {
            let mut checkpoint = Vec::new();
            self.checkpoint(&mut checkpoint);
            self.disk.write(&checkpoint, self.durability).map_err(StoreError::from)?;
            writes.append(&mut checkpoint);
        } else {
            self.copying = Some(copying);
        }
        Ok(Piece { writes, is_last })
    }

    pub fn stop_copying(&mut self) {
        self.copying = None;
    }
}

impl Walk {
    pub(super) fn new(shard: ShardId) -> Self {
        Self { shard, cursor: (0, format::key(shard, &[], &[])) }
    }

    /// Adds the next piece's worth of keys to `writes`.
    pub(super) fn read(
        &mut self,
        writes: &mut Vec<Write>,
        scan: impl Fn(Family, &[u8], &[u8], Visit<'_>) -> Result<(), DiskError>,
    ) -> Result<(), DiskError> {
        let (end, mut bytes) = (format::end_of(self.shard), 0);
        while let Some(&family) = FAMILIES.get(self.cursor.0)
            && bytes < PIECE_BYTES
        {
            let mut next = (self.cursor.0 + 1, format::key(self.shard, &[], &[]));
            scan(family, &self.cursor.1, &end, &mut |key, value| {
                if bytes >= PIECE_BYTES {
                    next = (self.cursor.0, key.to_vec());
                    return Scan::Stop;
                }
                bytes += key.len() + value.len();
                writes.push(Write::Put { family, key: key.to_vec(), value: value.to_vec() });
                Scan::Next
            })?;
            self.cursor = next;
        }
        Ok(())
    }

    pub(super) fn is_done(&self) -> bool {
        self.cursor.0 == FAMILIES.len()
    }
}

impl Copying {
    pub(super) fn follow(&mut self, checkpoint: &[Write]) {
        let cursor = &self.walk.cursor;
        for write in checkpoint {
            let (Write::Put { family, key, .. }
            | Write::Delete { family, key }
            | Write::DeleteRange { family, from: key, .. }) = write;
            let index = FAMILIES.iter().position(|copied| copied == family);
            if index.is_some_and(|index| (index, key) < (cursor.0, &cursor.1)) {
                self.backlog_bytes += write.size();
                self.backlog.push(write.clone());
            }
        }
        if self.backlog_bytes > MAX_BACKLOG_BYTES {
            self.backlog = Vec::new();
        }
    }
}
