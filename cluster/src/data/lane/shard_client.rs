//! Takes the batches and queries of this node's proposers to one shard's leader, whoever that is, and
//! brings the notices back.
//!
//! Batches are kept until they are applied. A new leader is sent all of them again, in the same
//! order, and the shard skips those that it has.
//!
//! When the shard is down, the clients' publishes are taken out of those batches, and their
//! connections are closed. If the shard has a publish already, it stays ahead of all later ones.
//! Otherwise it never arrives. So a client can connect again at once, on any node, and keep its order.

use std::collections::{BTreeSet, VecDeque};

use keelmq_storage::encoding::{Encoded, Encoder};
use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::lane::Outgoing;
use keelmq_storage::log::Batch;
use keelmq_storage::notice::Notice;
use keelmq_storage::store::{ProposerInput, ShardRequest};

use crate::data::message::LeaderRequest;

/// A shard counts as down after this many ticks without a leader.
const DOWN_TICKS: u64 = 30;

pub(super) struct ShardClient {
    shard: ShardId,
    /// The leader in `term`. `None` once it has lost its lease.
    leader: Option<Incarnation>,
    term: u64,
    /// How many leaders it has followed.
    followed: u64,
    leaderless_ticks: u64,
    /// Each with the index of its proposer and its number.
    unapplied: VecDeque<(u16, u64, Encoded)>,
    /// What the leader has yet to be sent.
    unsent: Vec<LeaderRequest>,
    /// `None` unless the shard has been down.
    outage: Option<Outage>,
}

/// A proposer's publishes are withdrawn until it has heard of a leader after the outage.
struct Outage {
    /// How many leaders had been followed before.
    followed: u64,
    /// The proposers that have heard.
    resumed: BTreeSet<u16>,
}

impl ShardClient {
    pub(super) fn new(shard: ShardId) -> Self {
        let (leader, term, followed, leaderless_ticks, unapplied, unsent) = Default::default();
        Self { shard, leader, term, followed, leaderless_ticks, unapplied, unsent, outage: None }
    }

    /// Returns whether it must go out at once. Without a leader only a batch is kept, since the
    /// proposers repeat their queries for each new one.
    pub(super) fn submit(&mut self, proposer: u16, request: ShardRequest) -> bool {
        if let (ShardRequest::Resume(number, _), Some(outage)) = (&request, &mut self.outage) {
            outage.resumed.extend((*number > outage.followed).then_some(proposer));
        }
        let (request, is_urgent) = match request {
            ShardRequest::Batch(mut batch) => {
                if self.outage.as_ref().is_some_and(|it| !it.resumed.contains(&proposer)) {
                    batch.withdraw_publishes();
                }
                let encoded = encode(&batch);
                self.unapplied.push_back((proposer, batch.number, encoded.clone()));
                (LeaderRequest::Batch(encoded), batch.is_urgent)
            }
            ShardRequest::Ask(id, query) => (LeaderRequest::Ask(proposer, id, query), true),
            ShardRequest::Resume(number, cursors) if number == self.followed => {
                (LeaderRequest::Resume(proposer, cursors), true)
            }
            ShardRequest::Resume(..) | ShardRequest::Hurry => return true,
        };
        self.unsent.extend(self.leader.map(|_| request));
        is_urgent
    }

    /// The leader, its term, and what it has yet to be sent.
    pub(super) fn take_unsent(&mut self) -> Option<(Incarnation, u64, Vec<LeaderRequest>)> {
        let leader = self.leader.filter(|_| !self.unsent.is_empty())?;
        Some((leader, self.term, std::mem::take(&mut self.unsent)))
    }

    /// Switches to a new leader. A leader that has taken a new lease announces the same term again.
    pub(super) fn follow(&mut self, leader: Incarnation, term: u64, outgoing: &mut Outgoing) {
        if (term, Some(leader)) <= (self.term, self.leader) {
            return;
        }
        (self.leader, self.term, self.leaderless_ticks) = (Some(leader), term, 0);
        self.followed += 1;
        self.unsent =
            self.unapplied.iter().map(|(.., it)| LeaderRequest::Batch(it.clone())).collect();
        outgoing.broadcast(|| ProposerInput::NewLeader(self.shard, self.followed));
    }

    pub(super) fn follows(&self, leader: Incarnation, term: u64) -> bool {
        (self.leader, self.term) == (Some(leader), term)
    }

    /// Passes a notice of the current leader on, and drops the batches that it confirms.
    #[inline]
    pub(super) fn on_notice(&mut self, proposer: u16, notice: Notice, outgoing: &mut Outgoing) {
        if let Notice::Resumed(last) | Notice::Applied(last) | Notice::Settled(last) = notice
            && let Some(at) = self.unapplied.iter().position(|it| (it.0, it.1) == (proposer, last))
        {
            // The shard applies a node's batches in the order in which they are here.
            self.unapplied.drain(..=at);
        }
        outgoing.send(proposer.into(), ProposerInput::Notice(self.shard, notice));
    }

    pub(super) fn tick(&mut self, outgoing: &mut Outgoing) {
        self.leaderless_ticks += u64::from(self.leader.is_none());
        if self.leader.is_some() || !self.leaderless_ticks.is_multiple_of(DOWN_TICKS) {
            return;
        }
        if self.leaderless_ticks == DOWN_TICKS {
            self.outage = Some(Outage { followed: self.followed, resumed: BTreeSet::new() });
            for (.., encoded) in &mut self.unapplied {
                let Some(mut batch) = Batch::decode(self.shard, encoded) else { continue };
                batch.withdraw_publishes();
                *encoded = encode(&batch);
            }
        }
        outgoing.broadcast(|| ProposerInput::Down(self.shard));
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unapplied.is_empty()
    }

    pub(super) fn on_resigned(&mut self, leader: Incarnation, term: u64, outgoing: &mut Outgoing) {
        if self.follows(leader, term) {
            self.forget(leader, outgoing);
        }
    }

    pub(super) fn forget(&mut self, gone: Incarnation, outgoing: &mut Outgoing) {
        if self.leader.take_if(|leader| *leader == gone).is_some() {
            self.unsent.clear();
            outgoing.broadcast(|| ProposerInput::Leaderless(self.shard));
        }
    }
}

fn encode(batch: &Batch) -> Encoded {
    let mut encoder = Encoder::default();
    batch.encode_into(&mut encoder);
    encoder.finish()
}
