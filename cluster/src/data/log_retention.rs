//! How much of a shard's Raft log is kept for replicas that are behind.

use std::collections::VecDeque;

/// At most this much log is kept for a replica that is behind. Past that it is sent a snapshot.
const KEPT_LOG_BYTES: u64 = 32 << 20;

/// The distance between two entries at which the kept log can be trimmed.
const MARK_BYTES: u64 = 1 << 20;

/// How far back the log is needed.
#[derive(Default)]
pub(super) struct LogRetention {
    /// Every replica has the entries up to this one.
    replicated: u64,
    /// The size of the entries applied since the start.
    bytes: u64,
    /// Entries at which the log may be cut, and `bytes` after each.
    marks: VecDeque<(u64, u64)>,
}

impl LogRetention {
    pub(super) fn on_applied(&mut self, index: u64, len: usize, replicated: u64) {
        self.replicated = self.replicated.max(replicated);
        self.bytes += len as u64;
        if self.marks.back().is_none_or(|&(_, bytes)| bytes + MARK_BYTES <= self.bytes) {
            self.marks.push_back((index, self.bytes));
        }
    }

    /// The last entry that can be deleted, after a checkpoint at `applied`.
    pub(super) fn trim_index(&mut self, applied: u64, is_low_on_space: bool) -> u64 {
        let mut trim_index = if is_low_on_space { applied } else { self.replicated.min(applied) };
        while let Some(&(index, bytes)) = self.marks.front()
            && (index <= trim_index || bytes + KEPT_LOG_BYTES <= self.bytes)
        {
            trim_index = trim_index.max(index);
            self.marks.pop_front();
        }
        trim_index
    }
}
