//! A group's log as `raft` reads it: the latest entries from memory, and older ones from the store.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;

use keelmq_storage::disk::{Disk, Family, Write};
use keelmq_storage::ids::ShardId;
use keelmq_storage::{StoreError, log};
use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};
use serde::{Deserialize, Serialize};

use super::message::{entry, value_of};
use crate::ids::NodeId;
use crate::record;

/// Applied entries stay in memory up to this size, for followers that are a little behind.
const RECENT_BYTES: usize = 256 << 10;

/// The term and index of an entry. Of two logs, the one that ends at the greater position is the
/// more up to date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LogPosition {
    pub(crate) term: u64,
    pub(crate) index: u64,
}

/// A Raft configuration: the voters and learners of a group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GroupConfig {
    pub(crate) voters: Vec<NodeId>,
    pub(crate) learners: Vec<NodeId>,
    /// The index of the entry that made this configuration.
    pub(crate) since: u64,
}

/// All that is stored of a group beside its entries. It is written together with them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct GroupState {
    pub(super) term: u64,
    pub(super) vote: u64,
    pub(super) commit: u64,
    pub(crate) applied: u64,
    pub(crate) config: GroupConfig,
    /// The entry before the first. Its index is zero only if the node has no replica.
    pub(super) base: LogPosition,
    /// The first entry of each term after the base.
    pub(super) terms: Vec<LogPosition>,
    pub(super) last: u64,
    /// How far this node's log reached before it deleted its replica. It votes for no candidate
    /// whose log ends sooner.
    pub(super) vote_floor: LogPosition,
}

pub(super) struct Log {
    pub(super) state: GroupState,
    /// The end of the log, with all that has not been applied.
    recent: VecDeque<Entry>,
    recent_bytes: usize,
    pub(super) shard: ShardId,
    pub(super) disk: Arc<dyn Disk>,
    /// `raft` has no way to pass an error of the disk on.
    pub(super) failure: Cell<Option<StoreError>>,
}

impl GroupConfig {
    pub(crate) fn sole_voter(node: NodeId) -> Self {
        Self { voters: vec![node], ..Self::default() }
    }

    pub(crate) fn contains(&self, node: NodeId) -> bool {
        self.voters.contains(&node) || self.learners.contains(&node)
    }
}

impl GroupState {
    /// The state right after a snapshot at `position`.
    pub(crate) fn at(position: LogPosition, config: GroupConfig) -> Self {
        let LogPosition { term, index } = position;
        Self {
            term,
            commit: index,
            applied: index,
            config,
            base: position,
            last: index,
            ..Self::default()
        }
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.base.index == 0
    }

    pub(crate) fn end(&self) -> LogPosition {
        LogPosition { term: self.terms.last().unwrap_or(&self.base).term, index: self.last }
    }

    pub(super) fn term_of(&self, index: u64) -> Option<u64> {
        let start =
            self.terms.iter().rev().find(|start| start.index <= index).unwrap_or(&self.base);
        (self.base.index..=self.last).contains(&index).then_some(start.term)
    }
}

impl Log {
    pub(super) fn open(
        state: GroupState,
        shard: ShardId,
        disk: Arc<dyn Disk>,
    ) -> Result<Self, StoreError> {
        let mut log = Self {
            state,
            recent: VecDeque::new(),
            recent_bytes: 0,
            shard,
            disk,
            failure: Cell::new(None),
        };
        let GroupState { applied, last, .. } = log.state;
        if applied < last {
            log.recent = log.read(applied + 1, last + 1, usize::MAX)?.into();
            log.recent_bytes = log.recent.iter().map(weight).sum();
        }
        if log.recent.len() as u64 != last - applied {
            return Err(StoreError::inconsistent(Family::Log, "entries are missing"));
        }
        Ok(log)
    }

    /// Adds entries, in place of any from their first index on.
    pub(super) fn append(&mut self, entries: Vec<Entry>, writes: &mut Vec<Write>) {
        let Some(first) = entries.first().map(|entry| entry.index) else { return };
        if first <= self.state.last {
            writes.push(log::delete(self.shard, first..self.state.last + 1));
            self.state.terms.retain(|start| start.index < first);
            while let Some(replaced) = self.recent.pop_back_if(|entry| entry.index >= first) {
                self.recent_bytes -= weight(&replaced);
            }
        }
        for entry in entries {
            if self.state.terms.last().unwrap_or(&self.state.base).term != entry.term {
                self.state.terms.push(LogPosition { term: entry.term, index: entry.index });
            }
            self.state.last = entry.index;
            writes.push(log::put(self.shard, entry.index, value_of(&entry).to_vec()));
            self.recent_bytes += weight(&entry);
            self.recent.push_back(entry);
        }
    }

    pub(super) fn set_applied(&mut self, index: u64) {
        self.state.applied = index;
        while self.recent_bytes > RECENT_BYTES
            && let Some(old) = self.recent.pop_front_if(|entry| entry.index <= index)
        {
            self.recent_bytes -= weight(&old);
        }
    }

    /// Deletes the entries up to `index`, which have been applied.
    pub(super) fn trim(&mut self, index: u64, writes: &mut Vec<Write>) {
        let Some(term) = self.state.term_of(index).filter(|_| index > self.state.base.index) else {
            return;
        };
        self.state.base = LogPosition { term, index };
        self.state.terms.retain(|start| start.index > index);
        while let Some(old) = self.recent.pop_front_if(|entry| entry.index <= index) {
            self.recent_bytes -= weight(&old);
        }
        writes.push(log::trim(self.shard, index));
    }

    pub(super) fn save(&self, writes: &mut Vec<Write>) {
        writes.push(record::put(&record::group_key(self.shard), &self.state));
    }

    fn read(&self, from: u64, until: u64, max_bytes: usize) -> Result<Vec<Entry>, StoreError> {
        let values = log::read(&*self.disk, self.shard, from..until, max_bytes)?;
        let term = |index| self.state.term_of(index).unwrap_or_default();
        Ok((from..)
            .zip(values)
            .map(|(index, value)| entry(index, term(index), value.into()))
            .collect())
    }
}

fn weight(entry: &Entry) -> usize {
    size_of::<Entry>() + entry.data.len()
}

impl raft::Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        let GroupState { term, vote, commit, ref config, .. } = self.state;
        let ids = |nodes: &[NodeId]| nodes.iter().map(|node| node.0).collect::<Vec<_>>();
        let hard_state = HardState { term, vote, commit, ..HardState::default() };
        Ok(RaftState::new(
            hard_state,
            ConfState::from((ids(&config.voters), ids(&config.learners))),
        ))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.state.base.index {
            return Err(StorageError::Compacted.into());
        }
        let max_bytes = max_size.into().map_or(usize::MAX, |size| size as usize);
        let first_recent = self.recent.front().map_or(self.state.last + 1, |entry| entry.index);
        if low < first_recent {
            return self.read(low, high.min(first_recent), max_bytes).map_err(|error| {
                self.failure.set(Some(error));
                StorageError::Compacted.into()
            });
        }
        let mut bytes = 0;
        let wanted =
            self.recent.range((low - first_recent) as usize..(high - first_recent) as usize);
        let fits = |entry: &&Entry| {
            let had_room = bytes < max_bytes;
            bytes += entry.data.len();
            had_room
        };
        Ok(wanted.take_while(fits).cloned().collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        let is_trimmed = index < self.state.base.index;
        let error = if is_trimmed { StorageError::Compacted } else { StorageError::Unavailable };
        self.state.term_of(index).ok_or(error.into())
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.state.base.index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.state.last)
    }

    /// Snapshots are transferred outside `raft`, so that they can be streamed.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}
