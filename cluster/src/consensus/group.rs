//! One node's part in one Raft group.
//!
//! The caller drives a group in turns: [`RaftGroup::prepare`], [`RaftGroup::append`], and once
//! the journal has written, [`RaftGroup::on_written`]. Further turns may begin meanwhile.
//!
//! Every node has a part in every group. On a node without a replica the group is *blank*. It
//! accepts no entries, because every log starts from a snapshot, but it still votes, because the
//! others may count it as a voter.

use std::collections::VecDeque;

use keelmq_storage::StoreError;
use keelmq_storage::encoding::Encoded;
use keelmq_storage::ids::ShardId;
use keelmq_storage::journal::Record;
use keelmq_storage::store::{Appended, Storage};
use raft::eraftpb::{self, ConfChange, Entry, MessageType};
use raft::{RawNode, StateRole};

use super::bodies::Bodies;
use super::doubt::{Doubt, Finding, Loss, Surroundings, Testimony};
use super::election::{ELECTION_TICKS, ElectionTimer};
use super::log::{GroupConfig, GroupState, Log, LogPosition};
use super::message::{ConfigChange, ProtocolMessage, RaftMessage};
use super::peer_activity::PeerActivity;
use super::reconfigure::Goal;
use crate::ids::NodeId;
use crate::record;

/// A leadership transfer holds up proposals, so one that failed is not tried again at once.
const TRANSFER_PAUSE_TICKS: u64 = 4 * ELECTION_TICKS as u64;

/// While the disk hangs, messages are dropped once this many turns wait for it.
const MAX_UNWRITTEN_TURNS: usize = 4096;

/// A follower that has been behind its leader for this long has to catch up again.
const MAX_BEHIND_TICKS: u64 = 30;

pub(crate) struct RaftGroup {
    raft: RawNode<Log>,
    election: ElectionTimer,
    peers: PeerActivity,
    ticks: u64,
    /// The first tick in which leadership may be transferred again.
    next_transfer: u64,
    /// Once this entry is applied, a majority has stored that the last configuration change is
    /// committed.
    config_durable_at: u64,
    /// The turns that wait for the journal, the oldest first.
    unwritten: VecDeque<UnwrittenTurn>,
    /// The last of this group's records.
    appended: Appended,
    doubt: Option<Doubt>,
    /// Whether the next turn has to record that the doubt has ended.
    has_doubt_ended: bool,
    /// The messages about doubts, which go out with the next turn.
    unsent: Vec<(NodeId, RaftMessage)>,
    /// Whether its log has been seen to hold all that its leader had committed.
    is_current: bool,
    /// The tick since which the leader has had more committed with every entry that it has sent.
    behind_since: Option<u64>,
}

struct UnwrittenTurn {
    number: u64,
    after: Appended,
    /// They promise what only the disk can keep.
    messages: Vec<(NodeId, RaftMessage)>,
}

/// What the caller has to act on after [`RaftGroup::prepare`].
#[derive(Default)]
pub(crate) struct TurnOutput {
    /// Entries to apply, with their indexes. Those that belong to the group itself are empty.
    pub(crate) committed: Vec<(u64, Encoded)>,
    /// The last token of [`RaftGroup::confirm_leadership`] that a majority has answered.
    pub(crate) confirmed: Option<u64>,
}

impl RaftGroup {
    pub(crate) fn open(
        node: NodeId,
        state: GroupState,
        shard: ShardId,
        storage: Storage,
        seed: u64,
    ) -> Result<Self, StoreError> {
        let loss: Option<Loss> = record::load(&storage, &record::doubt_key(shard))?;
        let doubt = loss.map(|loss| Doubt::new(loss, seed));
        Self::with_log(node, Log::open(state, shard, storage)?, doubt, seed)
    }

    fn with_log(
        node: NodeId,
        log: Log,
        doubt: Option<Doubt>,
        seed: u64,
    ) -> Result<Self, StoreError> {
        let state = &log.state;
        let options = raft::Config {
            id: node.0,
            applied: state.applied,
            heartbeat_tick: 1,
            election_tick: ELECTION_TICKS,
            pre_vote: true,
            check_quorum: true,
            max_size_per_msg: 256 << 10,
            max_inflight_msgs: 16,
            // Followers serve nobody, so they can learn of a commit with the next message.
            skip_bcast_commit: true,
            ..raft::Config::default()
        };
        let is_sole_voter = state.config.voters == [node];
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let raft = RawNode::new(&options, log, &logger);
        let family = keelmq_storage::disk::Family::Meta;
        let mut raft = raft.map_err(|error| StoreError::inconsistent(family, error))?;
        if is_sole_voter && doubt.is_none() {
            _ = raft.campaign();
        }
        Ok(Self {
            raft,
            election: ElectionTimer::new(seed),
            peers: PeerActivity::default(),
            ticks: 0,
            next_transfer: 0,
            config_durable_at: 0,
            unwritten: VecDeque::new(),
            appended: Appended::default(),
            doubt,
            has_doubt_ended: false,
            unsent: Vec::new(),
            is_current: false,
            behind_since: None,
        })
    }

    /// Restarts from a snapshot at `position`. `records` must go to [`Self::append`] or be synced.
    pub(crate) fn install(
        &mut self,
        position: LogPosition,
        config: GroupConfig,
        records: &mut Vec<Record>,
    ) -> Result<(), StoreError> {
        self.replace(GroupState::at(position, config), position, records)
    }

    /// Becomes blank. A majority without this node holds the log up to `vote_floor`.
    pub(crate) fn make_blank(
        &mut self,
        vote_floor: LogPosition,
        records: &mut Vec<Record>,
    ) -> Result<(), StoreError> {
        self.replace(GroupState::default(), vote_floor, records)
    }

    fn replace(
        &mut self,
        mut state: GroupState,
        vote_floor: LogPosition,
        records: &mut Vec<Record>,
    ) -> Result<(), StoreError> {
        let (old, raft) = (self.raft.store(), &self.raft.raft);
        state.vote_floor = old.state.vote_floor.max(vote_floor).max(self.applied());
        if raft.term >= state.term {
            (state.term, state.vote) = (raft.term, raft.vote);
        }
        records.push(Record::Clear(old.shard));
        let log = Log::new(state, old.shard, old.storage.clone());
        let (doubt, has_doubt_ended) = (self.doubt.take(), self.has_doubt_ended);
        *self = Self::with_log(self.id(), log, doubt, self.election.next_seed())?;
        self.has_doubt_ended = has_doubt_ended;
        records.push(self.state_record());
        Ok(())
    }

    pub(crate) fn receive(&mut self, from: NodeId, message: RaftMessage) {
        match message {
            RaftMessage::Inquiry { token, sure_up_to } => self.testify(from, token, sure_up_to),
            RaftMessage::Testimony(token, testimony) => {
                if let Some(doubt) = self.doubt.as_mut().filter(|it| it.token == token) {
                    doubt.on_answer(from, *testimony);
                }
            }
            RaftMessage::Protocol(_)
                if self.is_silent() || self.unwritten.len() >= MAX_UNWRITTEN_TURNS => {}
            RaftMessage::Protocol(message) => {
                let (id, bodies) = (self.id(), self.raft.mut_store().bodies.get_mut());
                message.open(from, id, bodies).into_iter().for_each(|it| self.step(from, it));
            }
        }
    }

    fn step(&mut self, from: NodeId, mut message: eraftpb::Message) {
        self.peers.on_message(from, self.ticks);
        let floor = self.doubt.as_ref().and_then(|doubt| doubt.floor).unwrap_or_default();
        match message.msg_type {
            MessageType::MsgRequestVote | MessageType::MsgRequestPreVote
                if (LogPosition { term: message.log_term, index: message.index })
                    < self.state().vote_floor.max(floor) =>
            {
                return;
            }
            MessageType::MsgRequestPreVoteResponse | MessageType::MsgTimeoutNow
                if self.state().end() < floor =>
            {
                return;
            }
            MessageType::MsgRequestPreVoteResponse
                if !message.reject && self.election.is_deferring(self.ticks) =>
            {
                return;
            }
            // The leader may remember entries that this node has given up or lost.
            MessageType::MsgHeartbeat
                if self.raft.raft.raft_log.term(message.commit).ok()
                    != Some(message.commit_term)
                    || message.commit > self.last_index() =>
            {
                message.commit = 0
            }
            MessageType::MsgAppendResponse if message.term == self.term() => {
                if message.reject && message.reject_hint == 0 {
                    self.resume_replication(from, 0);
                } else if !message.reject && message.index > self.last_index() {
                    // Only damage to a majority leads here, and `raft` would panic.
                    return;
                }
            }
            _ => {}
        }
        let is_append = message.msg_type == MessageType::MsgAppend && message.term >= self.term();
        let leader_commit = is_append.then_some(message.commit);
        let answers = self.raft.raft.msgs.len();
        // The only errors are for messages from nodes that have left the group.
        _ = self.raft.step(message);
        match leader_commit.map(|it| it <= self.raft.raft.raft_log.committed) {
            Some(true) => (self.is_current, self.behind_since) = (true, None),
            Some(false) => _ = self.behind_since.get_or_insert(self.ticks),
            None => {}
        }

        // Two candidates at once would split the vote, so the one with the lower id defers.
        let has_granted = (self.raft.raft.msgs.iter().skip(answers))
            .any(|it| it.msg_type == MessageType::MsgRequestPreVoteResponse && !it.reject);
        if has_granted && (self.raft.raft.state != StateRole::PreCandidate || from > self.id()) {
            self.election.defer(self.ticks);
        }
    }

    pub(crate) fn tick(&mut self) {
        self.ticks += 1;
        let overdue = self.behind_since.take_if(|since| self.ticks > *since + MAX_BEHIND_TICKS);
        self.is_current = (self.is_current && overdue.is_none()) || self.is_elected();
        self.peers.on_tick(self.raft.raft.raft_log.committed);
        let timeout = self.election.timeout_ticks(self.raft.raft.election_elapsed);
        self.raft.raft.set_randomized_election_timeout(timeout);
        if !self.is_silent() {
            self.raft.tick();
        }
    }

    /// Stops leading, or campaigning, without waiting for a successor.
    pub(crate) fn step_down(&mut self) {
        if self.raft.raft.state != StateRole::Follower {
            self.raft.raft.become_follower(self.term(), raft::INVALID_ID);
        }
    }

    /// Whether `raft` would accept a proposal.
    pub(crate) fn takes_proposals(&self) -> bool {
        self.is_elected() && self.raft.raft.lead_transferee.is_none()
    }

    /// An entry must not start with the byte 1, which marks a configuration change.
    pub(crate) fn propose(&mut self, entry: Encoded) {
        let (index, term) = (self.last_index() + 1, self.term());
        let entry = self.raft.mut_store().bodies.get_mut().split(index, term, entry);
        let mut proposal = eraftpb::Message { from: self.id().0, ..Default::default() };
        (proposal.msg_type, proposal.entries) = (MessageType::MsgPropose, vec![entry].into());
        _ = self.raft.step(proposal);
    }

    /// Asks a majority whether this node still leads. Tokens must rise.
    pub(crate) fn confirm_leadership(&mut self, token: u64) {
        self.raft.read_index(token.to_le_bytes().into());
    }

    pub(crate) fn last_index(&self) -> u64 {
        self.raft.raft.raft_log.last_index()
    }

    pub(crate) fn has_work(&self) -> bool {
        self.raft.has_ready()
            || self.raft.store().has_failed()
            || self.has_doubt_ended
            || !self.unsent.is_empty()
    }

    /// Begins a turn. The caller passes `records` to [`Self::append`], and applies all that is
    /// committed.
    pub(crate) fn prepare(
        &mut self,
        records: &mut Vec<Record>,
        mut send: impl FnMut(NodeId, RaftMessage),
    ) -> Result<TurnOutput, StoreError> {
        let mut ready = self.raft.ready();
        let log = self.raft.mut_store();
        log.failure.take().map_or(Ok(()), Err)?;
        let bodies = log.bodies.take();
        let address = |mut message: eraftpb::Message| {
            if message.msg_type == MessageType::MsgHeartbeat {
                message.commit_term = log.state.term_of(message.commit).unwrap_or_default();
            }
            let to = NodeId(message.to);
            Some((to, RaftMessage::Protocol(ProtocolMessage::new(message, &bodies)?)))
        };
        self.unsent.drain(..).for_each(|(to, message)| send(to, message));
        // A leader's entries travel while it writes them.
        ready.take_messages().into_iter().filter_map(address).for_each(|(to, it)| send(to, it));
        let messages = ready.take_persisted_messages().into_iter().filter_map(address).collect();
        self.unwritten.push_back(UnwrittenTurn {
            number: ready.number(),
            after: self.appended,
            messages,
        });

        if let Some(hard) = ready.hs() {
            (log.state.term, log.state.vote, log.state.commit) =
                (hard.term, hard.vote, hard.commit);
        }
        log.append(ready.entries(), &bodies, records);
        let tokens =
            ready.take_read_states().into_iter().filter_map(|it| it.request_ctx.try_into().ok());
        let confirmed = tokens.map(u64::from_le_bytes).max();
        let (must_sync, committed) = (ready.must_sync(), ready.take_committed_entries());
        self.raft.advance_append_async(ready);
        let committed = committed.into_iter().map(|entry| self.apply(entry, &bodies)).collect();
        records.extend((must_sync || self.has_doubt_ended).then(|| self.state_record()));
        if std::mem::take(&mut self.has_doubt_ended) {
            records.push(Record::Value(record::doubt_key(self.raft.store().shard).into(), None));
        }
        Ok(TurnOutput { committed, confirmed })
    }

    /// Adds records to the journal, and returns whether there are any. The last turn and all later
    /// ones wait for them.
    pub(crate) fn append(&mut self, records: Vec<Record>) -> bool {
        let has_records = !records.is_empty();
        if has_records {
            self.appended = self.raft.store().storage.journal.append(records);
            self.unwritten.back_mut().into_iter().for_each(|turn| turn.after = self.appended);
        }
        has_records
    }

    /// Ends the turns whose records are durable.
    pub(crate) fn on_written(&mut self, mut send: impl FnMut(NodeId, RaftMessage)) {
        while let Some(UnwrittenTurn { number, messages, .. }) = self
            .unwritten
            .pop_front_if(|turn| self.raft.store().storage.journal.is_durable(turn.after))
        {
            self.raft.on_persist_ready(number);
            messages.into_iter().for_each(|(to, message)| send(to, message));
        }
    }

    /// Whether any of its records has yet to be written.
    pub(crate) fn is_writing(&self) -> bool {
        !self.unwritten.is_empty() || !self.raft.store().storage.journal.is_durable(self.appended)
    }

    pub(crate) fn state_record(&self) -> Record {
        self.raft.store().state_record()
    }

    fn apply(&mut self, entry: Entry, bodies: &Bodies) -> (u64, Encoded) {
        if let Some(change) = ConfigChange::of(&entry)
            && let Ok(conf) = self.raft.apply_conf_change(&change.for_raft())
        {
            let nodes = |mut ids: Vec<u64>| {
                ids.sort_unstable();
                ids.into_iter().map(NodeId).collect()
            };
            let (voters, learners) = (nodes(conf.voters), nodes(conf.learners));
            self.raft.mut_store().state.config =
                GroupConfig { voters, learners, since: entry.index };
            // The next entry carries the commit index to the followers' disks.
            self.config_durable_at = self.last_index() + 1;
            // A leader may apply its own removal, proposed by an earlier leader. `raft` would keep
            // it as a leader that accepts no entry.
            if self.is_elected() && !self.config().voters.contains(&self.id()) {
                self.step_down();
            }
        }
        self.raft.mut_store().set_applied(entry.index);
        self.raft.advance_apply_to(entry.index);
        (entry.index, bodies.join(&entry))
    }

    /// Deletes the entries up to `index`. A stored state must say that they are applied.
    pub(crate) fn trim(&mut self, index: u64) {
        self.raft.mut_store().trim(index);
    }

    /// The index of the entry before the first.
    pub(crate) fn base(&self) -> u64 {
        self.state().base.index
    }

    pub(crate) fn has_short_log(&self) -> bool {
        self.raft.store().is_short()
    }

    /// The term in which this node leads, once it has applied all that came before.
    pub(crate) fn leader_term(&self) -> Option<u64> {
        Some(self.term()).filter(|term| self.is_elected() && self.applied().term == *term)
    }

    pub(crate) fn is_elected(&self) -> bool {
        self.raft.raft.state == StateRole::Leader
    }

    pub(crate) fn leader(&self) -> Option<NodeId> {
        Some(NodeId(self.raft.raft.leader_id)).filter(|leader| leader.0 != raft::INVALID_ID)
    }

    pub(crate) fn term(&self) -> u64 {
        self.raft.raft.term
    }

    pub(crate) fn applied(&self) -> LogPosition {
        let index = self.state().applied;
        LogPosition { term: self.state().term_of(index).unwrap_or_default(), index }
    }

    /// Whether the log includes `position`, so that this node needs no snapshot to continue from
    /// there.
    pub(crate) fn reaches(&self, position: LogPosition) -> bool {
        let state = self.state();
        position.index <= state.commit || state.term_of(position.index) == Some(position.term)
    }

    pub(crate) fn config(&self) -> &GroupConfig {
        &self.state().config
    }

    /// The configuration, once a majority has stored that it is committed. From then on no election
    /// needs a node that it has removed.
    pub(crate) fn durable_config(&self) -> Option<&GroupConfig> {
        (self.state().applied >= self.config_durable_at).then(|| self.config())
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.state().is_blank()
    }

    fn state(&self) -> &GroupState {
        &self.raft.store().state
    }

    fn id(&self) -> NodeId {
        NodeId(self.raft.raft.id)
    }
}

/// What a node in [doubt](super::doubt) does, and what it is told.
impl RaftGroup {
    /// Weighs the answers so far, and asks again. Call it with every tick.
    pub(crate) fn review_doubt(&mut self, around: &Surroundings<'_>) {
        let (id, raft) = (self.id(), &mut self.raft.raft);
        let Some(doubt) = &mut self.doubt else { return };
        if let Some(Finding { term, floor, is_voter }) =
            doubt.weigh(id, &raft.store().state.config, around)
        {
            if doubt.floor.replace(floor).is_none() && term >= raft.term {
                raft.become_follower(term, raft::INVALID_ID);
                raft.vote = id.0;
            }
            let state = &mut raft.mut_store().state;
            if !is_voter || state.end() >= floor {
                if state.end() < floor {
                    state.vote_floor = state.vote_floor.max(floor);
                }
                (self.doubt, self.has_doubt_ended) = (None, true);
                return;
            }
        }
        let (token, sure_up_to) =
            (doubt.token, doubt.floor.is_none().then_some(raft.raft_log.committed));
        let inquiry = |to: &NodeId| (*to, RaftMessage::Inquiry { token, sure_up_to });
        self.unsent.extend(around.peers.iter().map(inquiry));
    }

    fn testify(&mut self, to: NodeId, token: u64, sure_up_to: Option<u64>) {
        // A leader would go on from the last entry that the node had acknowledged.
        sure_up_to
            .into_iter()
            .for_each(|index| self.resume_replication(to, index.min(self.last_index())));
        let end =
            LogPosition { term: self.raft.raft.raft_log.last_term(), index: self.last_index() };
        let (end, config) = (end.max(self.state().vote_floor), self.config().clone());
        let loss = self.doubt.as_ref().map(|doubt| doubt.loss);
        let testimony = Box::new(Testimony { term: self.term(), end, config, loss });
        self.unsent.push((to, RaftMessage::Testimony(token, testimony)));
    }

    pub(crate) fn is_in_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    /// Whether it takes no part in the group, because it waits for answers.
    pub(crate) fn is_silent(&self) -> bool {
        self.doubt.as_ref().is_some_and(|doubt| doubt.floor.is_none())
    }

    /// Whether it has started again without any data, and has yet to catch up.
    pub(crate) fn has_lost_all(&self) -> bool {
        self.doubt.as_ref().is_some_and(|doubt| doubt.loss == Loss::Total)
    }

    /// Whether only `keelmq cluster recover` can end its silence.
    pub(crate) fn is_hopeless(&self) -> bool {
        self.doubt.as_ref().is_some_and(|doubt| doubt.is_hopeless)
    }

    /// The voters whose answers it waits for.
    pub(crate) fn awaited(&self) -> &[NodeId] {
        self.doubt.as_ref().filter(|_| self.is_silent()).map_or(&[], |doubt| &doubt.awaited)
    }

    /// Whether it has caught up with a leader since the start or [`Self::forget_currency`], and keeps up.
    pub(crate) fn is_current(&self) -> bool {
        (self.is_current || self.is_elected()) && !self.is_blank() && !self.is_in_doubt()
    }

    pub(crate) fn forget_currency(&mut self) {
        self.is_current = false;
    }
}

/// What only a leader does.
impl RaftGroup {
    /// Takes one step towards `goal`, if this node leads.
    pub(crate) fn reconfigure(&mut self, goal: &Goal<'_>) {
        if self.leader_term().is_none()
            || !self.takes_proposals()
            || self.raft.raft.has_pending_conf()
        {
            return;
        }
        if let Some(change) = goal.next_change(self.config(), self.id(), |node| self.keeps_up(node))
        {
            _ = self.raft.propose_conf_change(change.value(), ConfChange::default());
        } else if self.last_index() < self.config_durable_at {
            self.propose(Encoded::default());
        } else if let Some(successor) =
            self.successor(goal.preferred_leaders).filter(|_| self.ticks >= self.next_transfer)
        {
            self.next_transfer = self.ticks + TRANSFER_PAUSE_TICKS;
            self.raft.transfer_leader(successor.0);
        }
    }

    /// The best of `preferred_leaders` that could take over now, unless that is this node.
    pub(crate) fn successor(&self, preferred_leaders: &[NodeId]) -> Option<NodeId> {
        let can_lead = |node: &NodeId| self.config().voters.contains(node) && self.keeps_up(*node);
        preferred_leaders.iter().copied().find(can_lead).filter(|successor| *successor != self.id())
    }

    fn keeps_up(&self, node: NodeId) -> bool {
        let matched = self.raft.raft.prs().get(node.0).map_or(0, |progress| progress.matched);
        node == self.id() || self.peers.keeps_up(node, matched, self.ticks)
    }

    /// The peers that need entries from before the start of the log. A new leader serves them even
    /// before its first commit, because that commit may need them.
    pub(crate) fn peers_needing_snapshot(&self) -> impl Iterator<Item = NodeId> {
        let base = self.state().base.index;
        let behind =
            self.raft.raft.prs().iter().filter(move |(_, progress)| progress.next_idx <= base);
        behind
            .map(|(id, _)| NodeId(*id))
            .filter(|node| self.is_elected() && self.peers.is_responsive(*node, self.ticks))
    }

    /// Continues to replicate to a peer that has reported that its log ends at `index`.
    pub(crate) fn resume_replication(&mut self, node: NodeId, index: u64) {
        let is_leader = self.is_elected();
        if let Some(progress) = self.raft.raft.mut_prs().get_mut(node.0).filter(|_| is_leader) {
            progress.become_probe();
            (progress.matched, progress.next_idx) = (progress.matched.min(index), index + 1);
            self.raft.raft.send_append(node.0);
        }
    }

    /// The index up to which every peer has the log, as far as a leader knows.
    pub(crate) fn replicated(&self) -> u64 {
        self.raft.raft.prs().iter().map(|(_, progress)| progress.matched).min().unwrap_or(0)
    }

    /// How many committed entries `node` lacks, as far as a leader knows. `None` if it has no
    /// replica, or has not answered this leader.
    pub(crate) fn lag(&self, node: NodeId) -> Option<u64> {
        let progress = self.raft.raft.prs().get(node.0)?;
        let has_replica = progress.matched > 0 && progress.next_idx > self.state().base.index;
        has_replica.then(|| self.raft.raft.raft_log.committed.saturating_sub(progress.matched))
    }
}
