//! What this node stores of a shard, and how that is replaced: adopted by a cluster, deleted, or
//! received as a snapshot.
//!
//! The journal and the checkpoints are written apart, and the group's state in the journal decides.
//! While that is blank, the checkpoint counts for nothing. So a new checkpoint is written before the
//! state that describes it, and a blank state before the old checkpoint is deleted.

use std::collections::VecDeque;
use std::mem::replace;

use keelmq_storage::StoreError;
use keelmq_storage::disk::Durability;
use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::log::LogEntry;
use keelmq_storage::replica::{Chunk, Replica, wipe};
use keelmq_storage::store::{SpaceLevel, Storage};

use super::retention::LogRetention;
use super::snapshot::{Arrival, CHUNKS_IN_FLIGHT, IncomingSnapshot, ReceivedChunk};
use crate::consensus::{GroupConfig, GroupState, LogPosition, RaftGroup};
use crate::data::message::{ShardTraffic, TransferStep};
use crate::ids::NodeId;
use crate::record;

pub(super) struct LocalCopy {
    pub(super) raft: RaftGroup,
    pub(super) replica: Replica,
    pub(super) retention: LogRetention,
    /// Whether the journal holds a state for its group.
    pub(super) is_adopted: bool,
    /// Set when `replica` has become another one, and records wait to be committed.
    pub(super) is_replaced: bool,
    incoming: IncomingSnapshot,
    /// The transfers whose chunks were deleted unanswered. Their senders wait until they are refused.
    displaced: Vec<(Incarnation, u64)>,
    storage: Storage,
}

impl LocalCopy {
    /// The log of a node that was alone is all committed. Its group is blank until it is adopted.
    pub(super) fn open(
        id: ShardId,
        node: NodeId,
        storage: &Storage,
        seed: u64,
    ) -> Result<Self, StoreError> {
        let state: Option<GroupState> = record::load(storage, &record::group_key(id))?;
        // Deletes the chunks of a snapshot that was still arriving.
        if state.as_ref().is_some_and(GroupState::is_blank) {
            storage.disk.write(&wipe(id), Durability::Os)?;
        }
        let mut replica = Replica::load(id, storage)?;
        // A checkpoint may be ahead of the group's record.
        let checkpointed = replica.applied().min(state.as_ref().map_or(0, |state| state.applied));
        replica.replay(state.as_ref().map(|state| state.applied))?;
        Ok(Self {
            is_adopted: state.is_some(),
            raft: RaftGroup::open(node, state.unwrap_or_default(), id, storage.clone(), seed)?,
            replica,
            retention: LogRetention { checkpointed, ..LogRetention::default() },
            is_replaced: false,
            incoming: IncomingSnapshot::None,
            displaced: Vec::new(),
            storage: storage.clone(),
        })
    }

    /// The first half of putting the founder's data under Raft. The checkpoints must be flushed
    /// before the second.
    pub(super) fn prepare_founding(&mut self) -> Result<(), StoreError> {
        // Index zero means blank, so even an empty shard needs one applied entry.
        self.replica.apply_silently(LogEntry::default())?;
        self.replica.checkpoint();
        Ok(())
    }

    pub(super) fn found(&mut self, node: NodeId) -> Result<(), StoreError> {
        let position = LogPosition { term: 1, index: self.replica.applied() };
        self.replica.release_checkpoints();
        self.install(position, GroupConfig::sole_voter(node))
    }

    /// Deletes the replica. A majority without this node holds the log up to `vote_floor`.
    pub(super) fn discard(&mut self, vote_floor: LogPosition) -> Result<(), StoreError> {
        let (id, mut records) = (self.replica.id(), Vec::new());
        self.raft.make_blank(vote_floor, &mut records)?;
        self.raft.append(records);
        self.storage.checkpoints.submit_writes(wipe(id));
        self.replica = Replica::blank(id, &self.storage);
        self.on_replaced();
        Ok(())
    }

    fn install(&mut self, position: LogPosition, config: GroupConfig) -> Result<(), StoreError> {
        let mut records = Vec::new();
        self.raft.install(position, config, &mut records)?;
        self.raft.append(records);
        self.on_replaced();
        Ok(())
    }

    fn on_replaced(&mut self) {
        if let IncomingSnapshot::Arriving(it) = replace(&mut self.incoming, IncomingSnapshot::None)
            && !it.unanswered.is_empty()
        {
            self.displaced.push((it.from, it.number));
        }
        self.retention = LogRetention::default();
        (self.is_adopted, self.is_replaced) = (true, true);
    }

    /// The group's state goes ahead, so that the log can be trimmed as soon as the checkpoint is written.
    pub(super) fn checkpoint(&mut self) {
        if self.is_adopted {
            self.raft.append(vec![self.raft.state_record()]);
        }
        self.replica.checkpoint();
    }

    pub(super) fn on_checkpointed(&mut self, index: u64) {
        self.retention.checkpointed = index.min(self.raft.applied().index);
        self.retention.trim(self.replica.id(), &mut self.raft, &self.storage);
    }

    /// Whether the disk has a replica, or a part of one that will never be whole.
    pub(super) fn takes_space(&self) -> bool {
        !self.raft.is_blank() || matches!(self.incoming, IncomingSnapshot::Abandoned)
    }

    pub(super) fn forget(&mut self, gone: Incarnation) {
        if matches!(&self.incoming, IncomingSnapshot::Arriving(it) if it.from == gone) {
            self.incoming = IncomingSnapshot::Abandoned;
        }
    }

    /// Accepting deletes this replica. That is safe: `position` is committed and this log does not
    /// reach it, so a majority holds it without this node.
    pub(super) fn on_offer(
        &mut self,
        (from, number): (Incarnation, u64),
        term: u64,
        position: LogPosition,
    ) -> Result<TransferStep, StoreError> {
        if self.raft.reaches(position) {
            return Ok(TransferStep::Done(position.index));
        }
        if term < self.raft.term() {
            return Ok(TransferStep::Refused);
        }
        // The old replica may be what fills the volume.
        if self.is_out_of_space() {
            if self.takes_space() {
                self.discard(position)?;
            }
            return Ok(TransferStep::Refused);
        }
        self.discard(position)?;
        let unanswered = VecDeque::new();
        self.incoming = IncomingSnapshot::Arriving(Arrival { from, number, unanswered });
        Ok(TransferStep::Credit(CHUNKS_IN_FLIGHT))
    }

    /// Returns the reply if it refuses the chunk. Otherwise [`Self::next_reply`] will have one.
    pub(super) fn on_chunk(
        &mut self,
        (from, number): (Incarnation, u64),
        Chunk { writes, is_last }: Chunk,
        end: (LogPosition, GroupConfig),
    ) -> Result<Option<TransferStep>, StoreError> {
        let is_out_of_space = self.is_out_of_space();
        let arrival = match &mut self.incoming {
            IncomingSnapshot::Arriving(it) if (it.from, it.number) == (from, number) => it,
            _ => return Ok(Some(TransferStep::Refused)),
        };
        if is_out_of_space {
            let shard = self.replica.id().0;
            tracing::error!(shard, "the disk is too full for a snapshot of a shard");
            return self.discard(LogPosition::default()).map(|()| Some(TransferStep::Refused));
        }
        let writes = self.storage.checkpoints.submit_writes(writes);
        arrival.unanswered.push_back(ReceivedChunk { writes, end: is_last.then_some(end) });
        Ok(None)
    }

    /// Space that is merely low is enough, or a full cluster could never rebuild a replica.
    fn is_out_of_space(&self) -> bool {
        self.storage.journal.space().level == SpaceLevel::Critical
    }

    pub(super) fn has_unanswered_chunks(&self) -> bool {
        matches!(&self.incoming, IncomingSnapshot::Arriving(it) if !it.unanswered.is_empty())
    }

    /// Answers the next chunk that has been written. The last one makes the snapshot this node's
    /// replica, which waits for the disk.
    pub(super) fn next_reply(&mut self) -> Result<Option<(Incarnation, ShardTraffic)>, StoreError> {
        if let Some((from, number)) = self.displaced.pop() {
            return Ok(Some((from, ShardTraffic::Snapshot(number, TransferStep::Refused))));
        }
        let IncomingSnapshot::Arriving(Arrival { from, number, ref mut unanswered }) =
            self.incoming
        else {
            return Ok(None);
        };
        let Some(chunk) = unanswered.pop_front_if(|it| it.writes.is_written()) else {
            return Ok(None);
        };
        let reply = match chunk.end {
            None => TransferStep::Credit(1),
            Some((position, config)) => {
                self.replica = Replica::load(self.replica.id(), &self.storage)?;
                self.install(position, config)?;
                self.storage.journal.flush()?;
                tracing::info!(shard = self.replica.id().0, "received a snapshot of a shard");
                TransferStep::Done(position.index)
            }
        };
        Ok(Some((from, ShardTraffic::Snapshot(number, reply))))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use keelmq_storage::disk::{Disk, Retry, SimulatedDisk};
    use keelmq_storage::journal::{Journal, Options, SimulatedFiles};

    use super::*;

    #[test]
    fn a_sender_that_waits_for_credit_is_refused_when_another_takes_its_place() {
        let disk = Arc::new(SimulatedDisk::new());
        let (durability, bodies) = (Durability::Fsync, disk.bodies().clone());
        let options = Options { durability, capacity_bytes: 4 << 20, bodies, seed: 1 };
        let journal = Journal::open(Arc::new(SimulatedFiles::default()), options).unwrap();
        let storage = Storage::new(disk, journal, Retry::never());
        let mut copy = LocalCopy::open(ShardId(0), NodeId(1), &storage, 1).unwrap();

        let (first, position) = ((Incarnation(2), 7), LogPosition { term: 1, index: 5 });
        copy.on_offer(first, 1, position).unwrap();
        let chunk = Chunk { writes: Vec::new(), is_last: false };
        copy.on_chunk(first, chunk, (position, GroupConfig::default())).unwrap();
        assert!(copy.next_reply().unwrap().is_none());

        copy.on_offer((Incarnation(3), 1), 2, position).unwrap();
        let refusal = copy.next_reply().unwrap();
        assert!(
            matches!(
                refusal,
                Some((Incarnation(2), ShardTraffic::Snapshot(7, TransferStep::Refused)))
            ),
            "{refusal:?}"
        );
    }
}
