//! One node's part in a Raft group, for a shard or for the council.
//!
//! A turn is [`Group::prepare`], one synced write for all groups, and [`Group::persisted`].
//!
//! Every node has a part in every group. Without a copy it is blank: it takes no entry, since a
//! log never starts from nothing, but it still votes, in case the others count on it.

mod log;
mod message;
mod steer;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use keelmq_storage::StoreError;
use keelmq_storage::disk::{Disk, Write};
use keelmq_storage::ids::ShardId;
use raft::eraftpb::{self, Entry, MessageType};
use raft::{RawNode, StateRole};

use self::log::Log;
pub(crate) use self::log::{Point, Seats, State};
use self::message::Change;
pub(crate) use self::message::RaftMessage;
pub(crate) use self::steer::Goal;
use crate::NodeId;

/// An election starts after one to two times this many ticks of silence.
const ELECTION_TICKS: usize = 5;

/// A node that backs a candidate does not stand against it for up to this many ticks.
const BACKING_TICKS: u64 = 2;

pub(crate) struct Group {
    raft: RawNode<Log>,
    /// For election timeouts, which `raft` would draw from a source that no seed controls.
    random: fastrand::Rng,
    election_ticks: usize,
    ticks: u64,
    /// The tick in which each peer was last heard.
    heard: BTreeMap<NodeId, u64>,
    /// The commit index at the last two ticks, the older first.
    past_commits: [u64; 2],
    next_handover: u64,
    backs_until: u64,
    /// Once this entry is applied, a majority has stored that the seats have changed.
    seats_known_at: u64,
    /// The number of the turn that is being written, and the messages that wait for it.
    unpersisted: Option<(u64, Vec<eraftpb::Message>)>,
}

/// What a turn has brought.
#[derive(Default)]
pub(crate) struct Progress {
    /// Entries to apply, with their indexes. Those that belong to the group itself are empty.
    pub(crate) committed: Vec<(u64, Bytes)>,
    /// The last token of [`Group::confirm_lead`] that a majority has answered.
    pub(crate) confirmed: Option<u64>,
}

impl Group {
    pub(crate) fn open(
        node: NodeId,
        state: State,
        shard: ShardId,
        disk: Arc<dyn Disk>,
        seed: u64,
    ) -> Result<Self, StoreError> {
        let config = raft::Config {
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
        let is_sole_voter = state.seats.voters == [node];
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let raft = RawNode::new(&config, Log::open(state, shard, disk)?, &logger);
        let family = keelmq_storage::disk::Family::Meta;
        let mut raft = raft.map_err(|error| StoreError::inconsistent(family, error))?;
        if is_sole_voter {
            _ = raft.campaign();
        }
        Ok(Self {
            raft,
            random: fastrand::Rng::with_seed(seed),
            election_ticks: ELECTION_TICKS,
            ticks: 0,
            heard: BTreeMap::new(),
            past_commits: [0; 2],
            next_handover: 0,
            backs_until: 0,
            seats_known_at: 0,
            unpersisted: None,
        })
    }

    /// Starts afresh from a copy that stands at `point`. `writes` must be synced before the next turn.
    pub(crate) fn install(
        &mut self,
        point: Point,
        seats: Seats,
        writes: &mut Vec<Write>,
    ) -> Result<(), StoreError> {
        self.replace(State::at(point, seats), point, writes)
    }

    /// Becomes blank. A majority without this node holds the log up to `floor`.
    pub(crate) fn forget(
        &mut self,
        floor: Point,
        writes: &mut Vec<Write>,
    ) -> Result<(), StoreError> {
        self.replace(State::default(), floor, writes)
    }

    fn replace(
        &mut self,
        mut state: State,
        floor: Point,
        writes: &mut Vec<Write>,
    ) -> Result<(), StoreError> {
        let (old, raft) = (self.raft.store(), &self.raft.raft);
        state.floor = old.state.floor.max(floor).max(self.applied());
        if raft.term >= state.term {
            (state.term, state.vote) = (raft.term, raft.vote);
        }
        writes.push(keelmq_storage::log::delete(old.shard, 0..u64::MAX));
        *self = Self::open(self.id(), state, old.shard, old.disk.clone(), self.random.u64(..))?;
        self.raft.store().save(writes);
        Ok(())
    }

    pub(crate) fn receive(&mut self, from: NodeId, message: RaftMessage) {
        let Some(mut message) = message.open(from, self.id()) else { return };
        self.heard.insert(from, self.ticks);
        match message.msg_type {
            MessageType::MsgRequestVote | MessageType::MsgRequestPreVote
                if (Point { term: message.log_term, index: message.index })
                    < self.state().floor =>
            {
                return;
            }
            MessageType::MsgRequestPreVoteResponse
                if !message.reject && self.ticks < self.backs_until =>
            {
                return;
            }
            // The leader may remember entries that this node has given up.
            MessageType::MsgHeartbeat if self.state().is_blank() => message.commit = 0,
            MessageType::MsgAppendResponse
                if message.reject && message.reject_hint == 0 && message.term == self.term() =>
            {
                self.go_on_from(from, 0);
            }
            _ => {}
        }
        let answers = self.raft.raft.msgs.len();
        // The only errors are for messages from nodes that have left the group.
        _ = self.raft.step(message);

        // Two that stand at once would split the vote, so the lower id gives way.
        let is_backing = (self.raft.raft.msgs.iter().skip(answers))
            .any(|it| it.msg_type == MessageType::MsgRequestPreVoteResponse && !it.reject);
        if is_backing && (self.raft.raft.state != StateRole::PreCandidate || from > self.id()) {
            self.backs_until = self.ticks + BACKING_TICKS;
        }
    }

    pub(crate) fn tick(&mut self) {
        self.ticks += 1;
        self.past_commits = [self.past_commits[1], self.raft.raft.raft_log.committed];
        if self.raft.raft.election_elapsed == 0 {
            self.election_ticks = self.random.usize(ELECTION_TICKS..2 * ELECTION_TICKS);
        }
        self.raft.raft.set_randomized_election_timeout(self.election_ticks);
        self.raft.tick();
    }

    /// Whether [`Self::propose`] would be heard.
    pub(crate) fn takes_proposals(&self) -> bool {
        self.is_elected() && self.raft.raft.lead_transferee.is_none()
    }

    /// An entry must not start with the byte 1.
    pub(crate) fn propose(&mut self, entry: Vec<u8>) {
        _ = self.raft.propose(Vec::new(), entry);
    }

    /// Asks a majority whether this node still leads. Tokens must rise.
    pub(crate) fn confirm_lead(&mut self, token: u64) {
        self.raft.read_index(token.to_le_bytes().into());
    }

    pub(crate) fn has_work(&self) -> bool {
        self.raft.has_ready()
    }

    /// Begins a turn. The caller applies all that is committed before it goes on.
    pub(crate) fn prepare(
        &mut self,
        writes: &mut Vec<Write>,
        send: impl FnMut(NodeId, RaftMessage),
    ) -> Result<Progress, StoreError> {
        if let Some(error) = self.raft.store().failure.take() {
            return Err(error);
        }
        if !self.raft.has_ready() {
            return Ok(Progress::default());
        }
        let mut ready = self.raft.ready();
        // A leader's entries travel while it writes them.
        dispatch(ready.take_messages(), send);
        let (entries, committed) = (ready.take_entries(), ready.take_committed_entries());
        let tokens =
            ready.take_read_states().into_iter().filter_map(|it| it.request_ctx.try_into().ok());
        let confirmed = tokens.map(u64::from_le_bytes).max();
        let (must_sync, log) = (ready.must_sync(), self.raft.mut_store());
        if let Some(hard) = ready.hs() {
            (log.state.term, log.state.vote, log.state.commit) =
                (hard.term, hard.vote, hard.commit);
        }
        log.append(entries, writes);
        self.unpersisted = Some((ready.number(), ready.take_persisted_messages()));
        self.raft.advance_append_async(ready);

        let committed = committed.into_iter().map(|entry| self.apply(entry)).collect();
        if must_sync {
            self.raft.store().save(writes);
        }
        Ok(Progress { committed, confirmed })
    }

    /// Ends a turn whose writes are on disk.
    pub(crate) fn persisted(&mut self, send: impl FnMut(NodeId, RaftMessage)) {
        if let Some((number, messages)) = self.unpersisted.take() {
            self.raft.on_persist_ready(number);
            dispatch(messages, send);
        }
    }

    fn apply(&mut self, entry: Entry) -> (u64, Bytes) {
        if let Some(change) = Change::of(&entry)
            && let Ok(conf) = self.raft.apply_conf_change(&change.for_raft())
        {
            let nodes = |mut ids: Vec<u64>| {
                ids.sort_unstable();
                ids.into_iter().map(NodeId).collect()
            };
            let (voters, learners) = (nodes(conf.voters), nodes(conf.learners));
            self.raft.mut_store().state.seats = Seats { voters, learners, since: entry.index };
            // The next entry carries the commit index to the followers' disks.
            self.seats_known_at = self.raft.raft.raft_log.last_index() + 1;
            // A leader may inherit its own removal. `raft` would let it stay, and take no entry.
            if self.is_elected() && !self.seats().voters.contains(&self.id()) {
                self.raft.raft.become_follower(self.term(), raft::INVALID_ID);
            }
        }
        self.raft.mut_store().set_applied(entry.index);
        self.raft.advance_apply_to(entry.index);
        (entry.index, entry.data)
    }

    /// Deletes the entries up to `index`, or up to the last that is applied.
    pub(crate) fn trim(&mut self, index: u64, writes: &mut Vec<Write>) {
        let log = self.raft.mut_store();
        log.trim(index.min(log.state.applied), writes);
        log.save(writes);
    }

    /// The term in which this node leads, once it has applied all that came before.
    pub(crate) fn lead(&self) -> Option<u64> {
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

    pub(crate) fn applied(&self) -> Point {
        let index = self.state().applied;
        Point { term: self.state().term_of(index).unwrap_or_default(), index }
    }

    /// Whether the log reaches `point`, so that entries can take this node on from there.
    pub(crate) fn reaches(&self, point: Point) -> bool {
        let state = self.state();
        point.index <= state.commit || state.term_of(point.index) == Some(point.term)
    }

    pub(crate) fn seats(&self) -> &Seats {
        &self.state().seats
    }

    /// The seats, once a node that has lost its own can go without stalling an election.
    pub(crate) fn known_seats(&self) -> Option<&Seats> {
        (self.state().applied >= self.seats_known_at).then(|| self.seats())
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.state().is_blank()
    }

    fn state(&self) -> &State {
        &self.raft.store().state
    }

    fn id(&self) -> NodeId {
        NodeId(self.raft.raft.id)
    }
}

fn dispatch(messages: Vec<eraftpb::Message>, mut send: impl FnMut(NodeId, RaftMessage)) {
    for message in messages {
        let to = NodeId(message.to);
        RaftMessage::new(message).into_iter().for_each(|message| send(to, message));
    }
}
