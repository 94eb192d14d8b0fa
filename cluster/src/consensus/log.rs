//! A group's log as `raft` reads it: the latest entries from memory, and older ones from the journal.

use std::cell::RefCell;
use std::collections::VecDeque;

use keelmq_storage::StoreError;
use keelmq_storage::disk::Family;
use keelmq_storage::encoding::Encoded;
use keelmq_storage::ids::ShardId;
use keelmq_storage::journal::Record;
use keelmq_storage::store::Storage;
use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};
use serde::{Deserialize, Serialize};

use super::bodies::Bodies;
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

/// All that is stored of a group beside its entries. It is in the same write of the journal.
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
    recent: VecDeque<Encoded>,
    recent_bytes: usize,
    /// Those of the entries that `raft` has been given since the last turn.
    pub(super) bodies: RefCell<Bodies>,
    pub(super) shard: ShardId,
    pub(super) storage: Storage,
    /// `raft` has no way to pass an error of the disk on.
    pub(super) failure: RefCell<Option<StoreError>>,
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
    /// A log without entries, whatever the journal still holds.
    pub(super) fn new(state: GroupState, shard: ShardId, storage: Storage) -> Self {
        let (recent, recent_bytes, bodies, failure) = Default::default();
        Self { state, recent, recent_bytes, bodies, shard, storage, failure }
    }

    pub(super) fn open(
        state: GroupState,
        shard: ShardId,
        storage: Storage,
    ) -> Result<Self, StoreError> {
        let mut log = Self::new(state, shard, storage);
        let GroupState { applied, last, base, .. } = log.state;
        // The stored base may be older than the last trim.
        let run = log.storage.journal.indexes(shard).pop().filter(|run| run.end == last + 1);
        log.trim(base.index.max(run.map_or(last, |run| run.start - 1)).min(applied));
        log.recent = log.storage.journal.read(shard, applied + 1..last + 1, usize::MAX)?.into();
        log.recent_bytes = log.recent.iter().map(weight).sum();
        if log.recent.len() as u64 != last - applied {
            return Err(missing_entries());
        }
        Ok(log)
    }

    /// Adds entries, in place of any from their first index on.
    pub(super) fn append(&mut self, entries: &[Entry], bodies: &Bodies, records: &mut Vec<Record>) {
        let Some(first) = entries.first().map(|entry| entry.index) else { return };
        self.state.terms.retain(|start| start.index < first);
        for _ in first..=self.state.last {
            self.recent_bytes -= self.recent.pop_back().as_ref().map_or(0, weight);
        }
        for raft_entry @ &Entry { index, term, .. } in entries {
            if self.state.terms.last().unwrap_or(&self.state.base).term != term {
                self.state.terms.push(LogPosition { term, index });
            }
            self.state.last = index;
            let entry = bodies.join(raft_entry);
            self.recent_bytes += weight(&entry);
            self.recent.push_back(entry.clone());
            records.push(Record::Entry { shard: self.shard, index, term, entry });
        }
    }

    pub(super) fn set_applied(&mut self, index: u64) {
        self.state.applied = index;
        while self.recent_bytes > RECENT_BYTES && self.first_recent() <= index {
            self.evict();
        }
    }

    /// Deletes the entries up to `index`. A stored state must say that they are applied.
    pub(super) fn trim(&mut self, index: u64) {
        let Some(term) = self.state.term_of(index) else { return };
        self.state.base = LogPosition { term, index };
        self.state.terms.retain(|start| start.index > index);
        while self.first_recent() <= index {
            self.evict();
        }
        self.storage.journal.trim(self.shard, index);
    }

    pub(super) fn state_record(&self) -> Record {
        record::put(&record::group_key(self.shard), &self.state)
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.borrow().is_some()
    }

    /// Whether it is so short that all of it is in memory.
    pub(super) fn is_short(&self) -> bool {
        self.first_recent() == self.state.base.index + 1
    }

    fn first_recent(&self) -> u64 {
        self.state.last + 1 - self.recent.len() as u64
    }

    fn evict(&mut self) {
        self.recent_bytes -= self.recent.pop_front().as_ref().map_or(0, weight);
    }

    fn read(&self, from: u64, until: u64, max_bytes: usize) -> Result<Vec<Encoded>, StoreError> {
        let first_recent = self.first_recent();
        if from < first_recent {
            let entries =
                self.storage.journal.read(self.shard, from..until.min(first_recent), max_bytes)?;
            return if entries.is_empty() { Err(missing_entries()) } else { Ok(entries) };
        }
        let mut bytes = 0;
        let wanted =
            self.recent.range((from - first_recent) as usize..(until - first_recent) as usize);
        let fits = |entry: &&Encoded| {
            let had_room = bytes < max_bytes;
            bytes += entry.weight();
            had_room
        };
        Ok(wanted.take_while(fits).cloned().collect())
    }
}

fn weight(entry: &Encoded) -> usize {
    size_of::<Encoded>() + entry.weight()
}

fn missing_entries() -> StoreError {
    StoreError::inconsistent(Family::Log, "entries are missing")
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
        let entries = self.read(low, high, max_bytes).map_err(|error| {
            self.failure.replace(Some(error));
            StorageError::Compacted
        })?;
        let (bodies, term) =
            (&mut *self.bodies.borrow_mut(), |at| self.state.term_of(at).unwrap_or(0));
        Ok((low..)
            .zip(entries)
            .map(|(index, entry)| bodies.split(index, term(index), entry))
            .collect())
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
