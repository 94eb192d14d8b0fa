//! Sends the batches and queries of this node's proposer to one shard's leader, whoever that is.
//!
//! Batches are kept until they are applied. A new leader is sent all of them again, and the shard
//! skips those that it has.

use std::collections::VecDeque;

use bytes::Bytes;
use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::log::Batch;
use keelmq_storage::notice::Notice;
use keelmq_storage::proposer::Proposer;

use super::message::{LeaderRequest, PeerMessage};
use super::peers::PeerChannels;

/// A shard counts as down after this many ticks without a leader.
const DOWN_TICKS: u64 = 30;

pub(super) struct ShardClient {
    shard: ShardId,
    /// The leader in `term`. `None` once it has lost its lease.
    leader: Option<Incarnation>,
    term: u64,
    leaderless_ticks: u64,
    unapplied: VecDeque<(u64, Bytes)>,
}

impl ShardClient {
    pub(super) fn new(shard: ShardId) -> Self {
        Self { shard, leader: None, term: 0, leaderless_ticks: 0, unapplied: VecDeque::new() }
    }

    pub(super) fn send_batch(&mut self, batch: &Batch, channels: &mut PeerChannels) {
        let mut bytes = Vec::new();
        batch.encode_into(channels.incarnation, &mut bytes);
        let bytes = Bytes::from(bytes);
        self.unapplied.push_back((batch.number, bytes.clone()));
        self.send(LeaderRequest::Batch(bytes), channels);
    }

    pub(super) fn send(&self, request: LeaderRequest, channels: &mut PeerChannels) {
        if let Some(leader) = self.leader {
            channels.send(leader, PeerMessage::ToLeader(self.shard, self.term, request));
        }
    }

    /// Switches to a new leader, and resends all that is unanswered. A leader that has taken a new
    /// lease announces the same term again.
    pub(super) fn follow(
        &mut self,
        leader: Incarnation,
        term: u64,
        proposer: &Proposer,
        channels: &mut PeerChannels,
    ) {
        if (term, Some(leader)) <= (self.term, self.leader) {
            return;
        }
        (self.leader, self.term) = (Some(leader), term);
        self.send(LeaderRequest::Resume(proposer.cursors(self.shard)), channels);
        for (_, bytes) in &self.unapplied {
            self.send(LeaderRequest::Batch(bytes.clone()), channels);
        }
        for (id, query) in proposer.unanswered(self.shard) {
            self.send(LeaderRequest::Ask(id, query.clone()), channels);
        }
    }

    /// Whether `notice` comes from the current leader. If so, drops the batches that it confirms.
    #[inline]
    pub(super) fn accept(&mut self, from: Incarnation, term: u64, notice: &Notice) -> bool {
        let is_leader = (self.leader, self.term) == (Some(from), term);
        if let (true, Notice::Resumed(last) | Notice::Applied(last) | Notice::Settled(last)) =
            (is_leader, notice)
        {
            while self.unapplied.pop_front_if(|(number, _)| *number <= *last).is_some() {}
        }
        is_leader
    }

    pub(super) fn tick(&mut self) {
        self.leaderless_ticks = if self.leader.is_some() { 0 } else { self.leaderless_ticks + 1 };
    }

    /// Whether it has been without a leader for longer than any election takes.
    pub(super) fn is_down(&self) -> bool {
        self.leader.is_none() && self.leaderless_ticks > DOWN_TICKS
    }

    pub(super) fn forget(&mut self, gone: Incarnation) {
        self.leader.take_if(|leader| *leader == gone);
    }
}
