//! The way from this node's desk to one shard's leader, whoever that is.
//!
//! Batches are kept until they are applied. A new leader is sent all of them again, and the shard
//! skips those that it has.

use std::collections::VecDeque;

use bytes::Bytes;
use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::log::Batch;
use keelmq_storage::notice::Notice;
use keelmq_storage::proposer::Proposer;

use super::letter::{Errand, Letter};
use super::post::Post;

const DOWN_TICKS: u64 = 30;

pub(super) struct Lane {
    shard: ShardId,
    /// Who leads in `term`. `None` once that one has lost its lease.
    leader: Option<Incarnation>,
    term: u64,
    leaderless_ticks: u64,
    unapplied: VecDeque<(u64, Bytes)>,
}

impl Lane {
    pub(super) fn new(shard: ShardId) -> Self {
        Self { shard, leader: None, term: 0, leaderless_ticks: 0, unapplied: VecDeque::new() }
    }

    pub(super) fn send_batch(&mut self, batch: &Batch, post: &mut Post) {
        let mut bytes = Vec::new();
        batch.encode_into(post.origin, &mut bytes);
        let bytes = Bytes::from(bytes);
        self.unapplied.push_back((batch.number, bytes.clone()));
        self.send(Errand::Batch(bytes), post);
    }

    pub(super) fn send(&self, errand: Errand, post: &mut Post) {
        if let Some(leader) = self.leader {
            post.send(leader, Letter::ToLeader(self.shard, self.term, errand));
        }
    }

    /// A leader that has taken a new lease announces the same term again.
    pub(super) fn follow(
        &mut self,
        leader: Incarnation,
        term: u64,
        proposer: &Proposer,
        post: &mut Post,
    ) {
        if (term, Some(leader)) <= (self.term, self.leader) {
            return;
        }
        (self.leader, self.term) = (Some(leader), term);
        self.send(Errand::Resume(proposer.cursors(self.shard)), post);
        for (_, bytes) in &self.unapplied {
            self.send(Errand::Batch(bytes.clone()), post);
        }
        for (id, query) in proposer.unanswered(self.shard) {
            self.send(Errand::Ask(id, query.clone()), post);
        }
    }

    /// Whether `notice` comes from the leader that this lane follows.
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
