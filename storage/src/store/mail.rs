//! What proposers and lanes send each other within a node.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::completion::Completion;
use crate::ids::{Incarnation, ProposerId, ShardId, ShardSet};
use crate::log::Batch;
use crate::notice::{DeliveryCursor, Notice};
use crate::policy::Declaration;
use crate::proposer::WaitId;
use crate::query::{Query, QueryId};
use crate::request::Request;

pub(crate) enum LaneInput {
    Shard(ProposerId, ShardId, ShardRequest),
    /// For the lane's own proposer.
    Proposer(ProposerMail),
    /// Replaces the node's declaration. The lane drops the completion once its shards have it.
    Declare(Arc<Declaration>, Completion),
}

/// What a proposer asks of a shard. A lane takes these in the order in which they are posted, so a
/// worker that has posted a batch knows that all later ones, from any worker, land behind it.
pub enum ShardRequest {
    Batch(Batch),
    Ask(QueryId, Query),
    /// Somebody now waits for a batch that was sent to linger.
    Hurry,
    /// Answers the [`ProposerInput::NewLeader`] with this number. It says where each connection's
    /// deliveries go on.
    Resume(u64, Vec<DeliveryCursor>),
}

pub enum ProposerMail {
    /// The node has a new lease, in a cluster with this many shards.
    Begin(Incarnation, u8),
    /// The node holds the cluster's routes, so it may take requests.
    Serve,
    /// The node has lost its lease, or the store has failed.
    End,
    /// From a thread that has no proposer of its own.
    Request(Box<Request>),
    /// These are dropped if the node is no longer that incarnation.
    Inputs(Incarnation, Vec<ProposerInput>),
}

impl ProposerMail {
    /// Whether the requests that a worker has gathered must be submitted before this.
    pub fn follows_requests(&self) -> bool {
        match self {
            Self::Inputs(_, inputs) => inputs
                .iter()
                .any(|it| matches!(it, ProposerInput::FlushRetained(..) | ProposerInput::Down(_))),
            Self::Begin(..) | Self::Serve | Self::End | Self::Request(_) => true,
        }
    }
}

pub enum ProposerInput {
    Notice(ShardId, Notice),
    /// The lane follows another leader, and has sent it the batches that are not applied. The
    /// number counts the leaders.
    NewLeader(ShardId, u64),
    /// The shard's leader has resigned, or lost its lease.
    Leaderless(ShardId),
    /// The shard has been without a leader for longer than any election takes, and this is repeated
    /// while it is. The lane withdraws all publishes that the proposer has proposed to it so far.
    Down(ShardId),
    /// One part of each of these waits is done.
    Finished(Vec<WaitId>),
    /// The proposer drops the completion once its retained updates so far are applied.
    FlushRetained(FlushScope, Completion),
}

/// What a flush of retained updates waits for besides those, and what it leaves out.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FlushScope {
    /// All the batches for these shards.
    pub queues: ShardSet,
    /// Nothing that needs one of these, which are down.
    pub skipped: ShardSet,
}

/// Flushes that are about to begin. Those that leave out the same shards are made as one.
pub struct Flushes<T>(Vec<(FlushScope, Vec<T>)>);

impl<T> Flushes<T> {
    pub fn add(&mut self, scope: FlushScope, wait: T) {
        match self.0.iter_mut().find(|(it, _)| it.skipped == scope.skipped) {
            Some((shared, waits)) => {
                shared.queues.extend(scope.queues);
                waits.push(wait);
            }
            None => self.0.push((scope, vec![wait])),
        }
    }

    pub fn take(&mut self) -> Vec<(FlushScope, Vec<T>)> {
        std::mem::take(&mut self.0)
    }
}

impl<T> Default for Flushes<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}
