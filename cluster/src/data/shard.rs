//! This node's part in one shard: its Raft group, its replica, and its state as the leader.

use std::sync::Arc;

use keelmq_storage::StoreError;
use keelmq_storage::cluster::NodeHost;
use keelmq_storage::disk::{Disk, Durability, Write};
use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::log::LogEntry;
use keelmq_storage::replica::{Chunk, Replica, wipe};
use keelmq_storage::time::Timestamp;

use super::leader::{LeaderState, NullSink};
use super::log_retention::LogRetention;
use super::message::{PeerMessage, RouteSource, TransferStep};
use super::peers::PeerChannels;
use super::routes::{RouteTable, update_of};
use super::snapshot::{CHUNKS_IN_FLIGHT, IncomingSnapshot, SnapshotSender};
use crate::consensus::{Goal, GroupConfig, GroupState, LogPosition, RaftGroup, TurnOutput};
use crate::ids::NodeId;
use crate::record;
use crate::view::{LeaderReport, View};

pub(super) struct Shard {
    pub(super) raft: RaftGroup,
    pub(super) replica: Replica,
    pub(super) leader: Option<LeaderState>,
    /// The last token with which an earlier [`LeaderState`] confirmed its leadership.
    last_token: u64,
    retention: LogRetention,
    pub(super) sender: SnapshotSender,
    incoming: IncomingSnapshot,
    disk: Arc<dyn Disk>,
    durability: Durability,
}

impl Shard {
    /// The log of a node that was alone is all committed. Its group is blank until [`Self::adopt`].
    pub(super) fn open(
        id: ShardId,
        node: NodeId,
        disk: Arc<dyn Disk>,
        durability: Durability,
        seed: u64,
    ) -> Result<Self, StoreError> {
        let state: Option<GroupState> = record::load(&*disk, &record::group_key(id))?;
        // Deletes the chunks of a snapshot that was still arriving.
        if let Some(blank) = state.as_ref().filter(|state| state.is_blank()) {
            let mut writes = Vec::new();
            wipe(id, &mut writes);
            writes.push(record::put(&record::group_key(id), blank));
            disk.write(&writes, Durability::Os)?;
        }
        let mut replica = Replica::load(id, disk.clone(), durability)?;
        replica.replay(state.as_ref().map_or(u64::MAX, |state| state.applied))?;
        Ok(Self {
            raft: RaftGroup::open(node, state.unwrap_or_default(), id, disk.clone(), seed)?,
            retention: LogRetention::default(),
            replica,
            leader: None,
            last_token: 0,
            sender: SnapshotSender::default(),
            incoming: IncomingSnapshot::None,
            disk,
            durability,
        })
    }

    /// Puts the shard under Raft. The founder's data becomes its first replica, and on other nodes
    /// it starts blank.
    pub(super) fn adopt(
        &mut self,
        node: NodeId,
        is_founder: bool,
        writes: &mut Vec<Write>,
    ) -> Result<(), StoreError> {
        if !is_founder {
            return self.discard(LogPosition::default());
        }
        // Index zero means blank, so even an empty shard needs one applied entry.
        self.replica.apply(LogEntry::default(), &mut NullSink)?;
        self.replica.checkpoint(writes);
        let position = LogPosition { term: 1, index: self.replica.applied() };
        self.retention = LogRetention::default();
        self.raft.install(position, GroupConfig::sole_voter(node), writes)
    }

    /// Deletes the replica. A majority without this node holds the log up to `vote_floor`.
    fn discard(&mut self, vote_floor: LogPosition) -> Result<(), StoreError> {
        let mut writes = Vec::new();
        wipe(self.id(), &mut writes);
        self.raft.make_blank(vote_floor, &mut writes)?;
        self.reload(&writes)
    }

    /// Writes `writes`, and loads the replica from the disk again.
    fn reload(&mut self, writes: &[Write]) -> Result<(), StoreError> {
        self.resign();
        self.sender.stop(&mut self.replica);
        self.disk.write(writes, Durability::Fsync)?;
        self.replica = Replica::load(self.id(), self.disk.clone(), self.durability)?;
        (self.retention, self.incoming) = (LogRetention::default(), IncomingSnapshot::None);
        Ok(())
    }

    /// Applies the committed entries, and answers the queries that a majority has confirmed.
    pub(super) fn apply(
        &mut self,
        output: TurnOutput,
        now: Timestamp,
        channels: Option<&mut PeerChannels>,
        host: &mut impl NodeHost,
    ) -> Result<(), StoreError> {
        if self.leader.as_ref().is_some_and(|leader| self.raft.leader_term() != Some(leader.term)) {
            self.resign();
        }
        let mut leading = self.leader.as_mut().zip(channels);
        // A checkpoint may be ahead of the group's record.
        let applied = self.replica.applied();
        for (index, value) in output.committed.into_iter().filter(|(index, _)| *index > applied) {
            let entry = LogEntry::decode(&value)?;
            self.retention.on_applied(index, value.len(), entry.replicated);
            if let Some((leader, channels)) = &mut leading {
                let mut sink = leader.sink(channels);
                self.replica.apply(entry, &mut sink)?;
                sink.push_routes();
            } else {
                self.replica.apply(entry, &mut NullSink)?;
            }
        }
        match leading.zip(output.confirmed) {
            Some(((leader, channels), token)) => {
                leader.answer(token, &mut self.replica, now, channels, host)
            }
            None => Ok(()),
        }
    }

    /// Begins to lead, if the group has elected this node.
    pub(super) fn start_leading(
        &mut self,
        channels: &mut PeerChannels,
        routes: &mut RouteTable,
        host: &mut impl NodeHost,
    ) {
        let Some(term) = self.raft.leader_term().filter(|_| self.leader.is_none()) else { return };
        // The previous leader's last changes of route may have reached nobody.
        let (source, version) = (RouteSource::Shard(self.id()), self.replica.route_version());
        if routes.version(source) < version {
            let mut all = Vec::new();
            self.replica.routes(|change| {
                let (route, demand) = update_of(change);
                all.extend(demand.map(|demand| (route, demand)));
            });
            routes.replace(source, version, all, host);
        }
        self.leader = Some(LeaderState::new(&mut self.replica, term, self.last_token, channels));
    }

    /// Stops leading. A snapshot transfer continues, because all that it holds is committed.
    pub(super) fn resign(&mut self) {
        if let Some(leader) = self.leader.take() {
            self.last_token = leader.resign(&mut self.replica);
        }
    }

    pub(super) fn checkpoint(&mut self, writes: &mut Vec<Write>) {
        self.replica.checkpoint(writes);
        let trim_index =
            self.retention.trim_index(self.replica.applied(), self.disk.is_low_on_space());
        self.raft.trim(trim_index, writes);
    }

    /// Takes a step towards the shard's placement, and deletes a replica that no longer belongs
    /// here. `eligible` are the nodes that may lead.
    pub(super) fn reconfigure(
        &mut self,
        node: NodeId,
        view: &View,
        eligible: &[NodeId],
    ) -> Result<(), StoreError> {
        let Some(placement) = view.metadata.shards.get(self.id().index()) else { return Ok(()) };
        let wanted = &placement.wanted;
        let preferred_leaders = &self.preferred_leaders(node, view, eligible);
        self.raft.reconfigure(&Goal { voters: wanted, learners: &[], preferred_leaders });

        let has_data = !self.raft.is_blank() || self.incoming == IncomingSnapshot::Abandoned;
        let is_unassigned = !wanted.contains(&node) && !placement.config.contains(node);
        if has_data && is_unassigned && self.raft.config().since <= placement.config.since {
            tracing::info!(shard = self.id().0, "deleting this node's replica of a shard");
            self.discard(placement.as_of)?;
        }
        Ok(())
    }

    /// Who should lead, the best first: where the shard belongs, then this node, then any voter.
    pub(super) fn preferred_leaders(
        &self,
        node: NodeId,
        view: &View,
        eligible: &[NodeId],
    ) -> Vec<NodeId> {
        let wanted =
            view.metadata.shards.get(self.id().index()).into_iter().flat_map(|it| &it.wanted);
        let all = wanted
            .filter(|id| !view.unsteady.contains(id))
            .chain([&node])
            .chain(&self.raft.config().voters);
        all.copied().filter(|id| eligible.contains(id)).collect()
    }

    pub(super) fn leader_report(&self) -> Option<LeaderReport> {
        self.raft.leader_term()?;
        let GroupConfig { voters, learners, .. } = self.raft.config();
        Some(LeaderReport {
            shard: self.id(),
            applied: self.raft.applied(),
            config: self.raft.durable_config().cloned(),
            lags: voters.iter().chain(learners).map(|node| (*node, self.raft.lag(*node))).collect(),
            copied_bytes: self.sender.sent_bytes(),
        })
    }

    pub(super) fn id(&self) -> ShardId {
        self.replica.id()
    }

    /// Drops all that concerns a peer whose lease has ended.
    pub(super) fn forget(&mut self, gone: Incarnation) {
        self.leader.iter_mut().for_each(|leader| leader.forget(gone));
        if self.sender.receiver() == Some(gone) {
            self.sender.stop(&mut self.replica);
        }
        if matches!(self.incoming, IncomingSnapshot::Arriving(from, _) if from == gone) {
            self.incoming = IncomingSnapshot::Abandoned;
        }
    }

    pub(super) fn on_transfer_step(
        &mut self,
        from: Incarnation,
        number: u64,
        step: TransferStep,
        channels: &mut PeerChannels,
    ) -> Result<(), StoreError> {
        let reply = match step {
            TransferStep::Offer(term, position) => self.on_offer(from, number, term, position)?,
            TransferStep::Chunk(chunk, position, config) => {
                self.on_chunk(from, number, chunk, position, config)?
            }
            reply => {
                let Self { sender, raft, replica, .. } = self;
                sender.on_reply(from, number, &reply, raft, replica, channels);
                return Ok(());
            }
        };
        channels.send(from, PeerMessage::Snapshot(self.id(), number, reply));
        Ok(())
    }

    /// Accepting deletes this replica. That is safe: `position` is committed and this log does not
    /// reach it, so a majority holds it without this node.
    fn on_offer(
        &mut self,
        from: Incarnation,
        number: u64,
        term: u64,
        position: LogPosition,
    ) -> Result<TransferStep, StoreError> {
        if self.raft.reaches(position) {
            return Ok(TransferStep::Done(position.index));
        }
        if term < self.raft.term() || self.disk.is_low_on_space() {
            return Ok(TransferStep::Refused);
        }
        self.discard(position)?;
        self.incoming = IncomingSnapshot::Arriving(from, number);
        Ok(TransferStep::Credit(CHUNKS_IN_FLIGHT))
    }

    fn on_chunk(
        &mut self,
        from: Incarnation,
        number: u64,
        chunk: Chunk,
        position: LogPosition,
        config: GroupConfig,
    ) -> Result<TransferStep, StoreError> {
        let Chunk { mut writes, is_last } = chunk;
        if self.incoming != IncomingSnapshot::Arriving(from, number) {
            return Ok(TransferStep::Refused);
        }
        if self.disk.is_low_on_space() {
            tracing::error!(shard = self.id().0, "the disk is too full for a snapshot of a shard");
            return self.discard(LogPosition::default()).map(|()| TransferStep::Refused);
        }
        if !is_last {
            self.disk.write(&writes, Durability::Os)?;
            return Ok(TransferStep::Credit(1));
        }
        self.raft.install(position, config, &mut writes)?;
        self.reload(&writes)?;
        tracing::info!(shard = self.id().0, "received a snapshot of a shard");
        Ok(TransferStep::Done(position.index))
    }
}
