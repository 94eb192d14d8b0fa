//! Copies a shard to another node while it is in use, a piece at a time.
//!
//! A shard's keys change only at checkpoints. The copy walks them in order, and repeats whatever a
//! checkpoint changes behind it. So it needs no snapshot, and ends at the latest checkpoint rather
//! than at the one that it began with.

use serde::{Deserialize, Serialize};

use super::Replica;
use crate::disk::{Family, Scan, Write};
use crate::{ShardId, StoreError, format};

const PIECE_BYTES: usize = 512 << 10;

/// A copy is given up if the shard changes this much faster than its pieces are taken.
const MAX_BACKLOG_BYTES: usize = 32 << 20;

/// All that a checkpoint writes, except the header.
const FAMILIES: [Family; 7] = [
    Family::Sessions,
    Family::Inflight,
    Family::Outbox,
    Family::Timers,
    Family::Retained,
    Family::Messages,
    Family::Queues,
];

pub(super) struct Copying {
    /// The first key that has not been read: an index into [`FAMILIES`], and the key there.
    cursor: (usize, Vec<u8>),
    backlog: Vec<Write>,
    backlog_bytes: usize,
}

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
        let (start, end) = (format::key(self.id(), &[], &[]), format::end_of(self.id()));
        let fresh =
            || Copying { cursor: (0, start.clone()), backlog: Vec::new(), backlog_bytes: 0 };
        let mut copying = self.copying.take().unwrap_or_else(fresh);
        if copying.backlog_bytes > MAX_BACKLOG_BYTES {
            return Err(CopyError::Outrun);
        }
        let (mut writes, mut bytes) = (std::mem::take(&mut copying.backlog), 0);
        copying.backlog_bytes = 0;
        while let Some(&family) = FAMILIES.get(copying.cursor.0)
            && bytes < PIECE_BYTES
        {
            let mut next = (copying.cursor.0 + 1, start.clone());
            let scanned = self.disk.scan(family, &copying.cursor.1, &end, &mut |key, value| {
                if bytes >= PIECE_BYTES {
                    next = (copying.cursor.0, key.to_vec());
                    return Scan::Stop;
                }
                bytes += key.len() + value.len();
                writes.push(Write::Put { family, key: key.to_vec(), value: value.to_vec() });
                Scan::Next
            });
            scanned.map_err(StoreError::from)?;
            copying.cursor = next;
        }
        let is_last = copying.cursor.0 == FAMILIES.len();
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

impl Copying {
    pub(super) fn follow(&mut self, checkpoint: &[Write]) {
        for write in checkpoint {
            let (Write::Put { family, key, .. }
            | Write::Delete { family, key }
            | Write::DeleteRange { family, from: key, .. }) = write;
            let index = FAMILIES.iter().position(|copied| copied == family);
            if index.is_some_and(|index| (index, key) < (self.cursor.0, &self.cursor.1)) {
                self.backlog_bytes += write.size();
                self.backlog.push(write.clone());
            }
        }
        if self.backlog_bytes > MAX_BACKLOG_BYTES {
            self.backlog = Vec::new();
        }
    }
}
