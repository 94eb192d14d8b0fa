//! Sends a shard to another node while it is in use, a chunk at a time.
//!
//! A shard's keys change only at checkpoints. The transfer reads them in order, and sends again any
//! key that a checkpoint changes after it was read. So it holds no RocksDB snapshot, and it ends at
//! the latest checkpoint rather than at the one that it began with.

use serde::{Deserialize, Serialize};

use crate::disk::{Family, Write};
use crate::error::StoreError;
use crate::format;
use crate::ids::ShardId;
use crate::shard::Tables;
use crate::snapshot::KeyCursor;

/// A transfer is given up if this many bytes of changes gather between two chunks.
const MAX_CHANGED_BYTES: usize = 32 << 20;

pub(crate) struct SnapshotTransfer {
    cursor: KeyCursor,
    /// What checkpoints have changed among the keys that were already read.
    changes: Vec<Write>,
    changed_bytes: usize,
}

/// The receiver writes all chunks in order, onto a wiped shard.
#[derive(Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub writes: Vec<Write>,
    /// With the last chunk, the receiver stands at the sender's [`super::Replica::applied`].
    pub is_last: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("the shard changes faster than it is copied")]
    Outrun,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl SnapshotTransfer {
    pub(crate) fn new(shard: ShardId) -> Self {
        Self { cursor: KeyCursor::new(shard), changes: Vec::new(), changed_bytes: 0 }
    }

    /// The caller adds a checkpoint to the last chunk.
    pub(super) fn next_chunk(&mut self, tables: &Tables) -> Result<Chunk, TransferError> {
        if self.changed_bytes > MAX_CHANGED_BYTES {
            return Err(TransferError::Outrun);
        }
        let mut writes = std::mem::take(&mut self.changes);
        self.changed_bytes = 0;
        let read = self.cursor.read(&mut writes, |family, from, until, visit| {
            tables.scan_checkpoint(family, from, until, visit)
        });
        read.map_err(StoreError::from)?;
        Ok(Chunk { writes, is_last: self.cursor.is_done() })
    }

    pub(super) fn follow(&mut self, checkpoint: &[Write]) {
        for write in checkpoint {
            let (family, key) = write.place();
            if self.cursor.has_passed(family, key) {
                self.changed_bytes += write.size();
                self.changes.push(write.clone());
            }
        }
        if self.changed_bytes > MAX_CHANGED_BYTES {
            self.changes = Vec::new();
        }
    }
}

/// Deletes a shard's checkpoint.
pub fn wipe(shard: ShardId) -> Vec<Write> {
    let (from, until) = (format::key(shard, &[], &[]), format::end_of(shard));
    let range = |family| Write::DeleteRange { family, from: from.clone(), until: until.clone() };
    Family::ALL.map(range).into()
}
