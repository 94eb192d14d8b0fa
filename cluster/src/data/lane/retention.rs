//! How much of a shard's Raft log is kept for replicas that are behind.

use keelmq_storage::ids::ShardId;
use keelmq_storage::journal::Record;
use keelmq_storage::store::Storage;

use crate::consensus::RaftGroup;

/// Entries are kept until the journal has written this many times its capacity after them. A replica
/// that is further behind is sent a snapshot.
const KEPT_CAPACITIES: u64 = 2;

/// How far back the log is needed.
#[derive(Default)]
pub(super) struct LogRetention {
    /// Every replica has the entries up to this one.
    pub(super) replicated: u64,
    /// The disk has a checkpoint of those up to this one.
    pub(super) checkpointed: u64,
    /// How much the journal had been given to write when the log was last moved.
    pub(super) moved_at: Option<u64>,
}

impl LogRetention {
    /// Deletes the entries that nobody needs, or that are too old to keep.
    pub(super) fn trim(&self, shard: ShardId, raft: &mut RaftGroup, storage: &Storage) {
        // A replica that has run out of space takes no more entries, and needs a snapshot instead.
        let is_low = || {
            self.replicated < self.checkpointed
                && (storage.disk.is_low_on_space()
                    || storage.replica_space.critical().contains(shard))
        };
        raft.trim(if is_low() {
            self.checkpointed
        } else {
            self.replicated.min(self.checkpointed)
        });
        let max_age = KEPT_CAPACITIES * storage.journal.capacity_bytes();
        while storage.journal.age_bytes(shard) > max_age && raft.base() < self.checkpointed {
            raft.trim(raft.base() + (self.checkpointed - raft.base()).div_ceil(8));
        }
    }

    /// The journal reuses no segment that holds an entry. So a short log is moved to its end, and so
    /// is one that is too old and cannot be trimmed, as when its group has no majority. Returns
    /// whether that has appended a record.
    pub(super) fn keep_young(
        &mut self,
        shard: ShardId,
        raft: &mut RaftGroup,
        storage: &Storage,
    ) -> bool {
        if storage.replica_space.critical().contains(shard) && raft.base() < self.checkpointed {
            self.trim(shard, raft, storage);
        }
        let (journal, capacity) = (&storage.journal, storage.journal.capacity_bytes());
        // Logs that take most of the journal by themselves are as old after a move as before it.
        let is_just_moved =
            self.moved_at.is_some_and(|at| journal.written_bytes() - at < capacity / 2);
        if journal.age_bytes(shard) <= capacity / 4 * 3 || raft.is_writing() || is_just_moved {
            return false;
        }
        if !raft.has_short_log() {
            self.trim(shard, raft, storage);
        }
        let must_move =
            raft.has_short_log() || journal.age_bytes(shard) > KEPT_CAPACITIES * capacity;
        let has_moved = must_move && raft.append(vec![Record::Rewrite(shard)]);
        self.moved_at = has_moved.then(|| journal.written_bytes());
        has_moved
    }
}
