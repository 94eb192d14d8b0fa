//! What differs between the lanes of a lone node and those of a cluster's.

use std::task::Waker;
use std::time::Duration;

use super::context::LaneContext;
use super::outgoing::Outgoing;
use crate::error::StoreError;
use crate::ids::{ProposerId, ShardId};
use crate::notice::NoticeSink;
use crate::replica::Replica;
use crate::store::ShardRequest;

/// Brings the batches for a lane's shards into their logs, and owns the replicas that apply them.
pub trait Replication {
    /// `waker` gives the lane a turn.
    fn set_waker(&mut self, _waker: &Waker) {}

    /// Takes in what has happened outside the lane. It is called after the lane has emptied its
    /// inbox, and before it acts on what was there.
    fn begin_turn(&mut self, _lane: &mut LaneContext) -> Result<(), StoreError> {
        Ok(())
    }

    /// Takes the request of one of this node's proposers.
    fn submit(
        &mut self,
        from: ProposerId,
        shard: ShardId,
        request: ShardRequest,
        lane: &mut LaneContext,
    );

    /// Logs and applies what it can, and adds the shards that this has changed to `lane.changed`.
    fn advance(&mut self, lane: &mut LaneContext) -> Result<(), StoreError>;

    /// Sends the workers their notices, and has the journal written. Returns how long the lane can
    /// wait if nothing wakes it.
    fn end_turn(&mut self, lane: &mut LaneContext) -> Duration;

    fn replica(&mut self, shard: ShardId) -> &mut Replica;

    /// A replica, and where its notices go while it leads.
    fn with_sink<'a>(
        &'a mut self,
        shard: ShardId,
        outgoing: &'a mut Outgoing,
    ) -> (&'a mut Replica, impl NoticeSink);

    /// Whether this node's routes are fit to say where the entries of a shard's outbox go.
    fn may_forward(&self, _shard: ShardId) -> bool {
        true
    }

    fn checkpoint(&mut self, shard: ShardId);

    /// The disk has a checkpoint of `shard` that covers its log up to `index`.
    fn on_checkpointed(&mut self, shard: ShardId, index: u64, lane: &LaneContext);

    /// Whether it has done all that it can do without the other nodes.
    fn is_settled(&self) -> bool;
}
