//! Stores a publish for very many queues a few shards at a time. Others' commands then wait for one
//! slice of it, and not for all.

use super::batcher::Urgency;
use super::pipeline::Pipeline;
use super::waiter::{WaitId, Waiter};
use crate::ids::ShardId;
use crate::log::Command;
use crate::request::SLICE_QUEUES;
use crate::route::ShardPublish;

pub(crate) struct Slices {
    parts: std::vec::IntoIter<(ShardId, ShardPublish)>,
    shards_at_once: usize,
    /// That of the whole publish.
    wait: WaitId,
}

impl Slices {
    /// They take over one part of `wait`.
    pub(super) fn new(parts: Vec<(ShardId, ShardPublish)>, queues: u32, wait: WaitId) -> Self {
        let shards_at_once = (parts.len() * SLICE_QUEUES as usize / queues as usize).max(1);
        Self { parts: parts.into_iter(), shards_at_once, wait }
    }

    /// Proposes the next slice. Returns a wait for the caller to finish.
    pub(super) fn advance(mut self: Box<Self>, pipeline: &mut Pipeline) -> WaitId {
        let (slice, whole) =
            (Vec::from_iter(self.parts.by_ref().take(self.shards_at_once)), self.wait);
        let next = match self.parts.len() {
            0 => whole,
            _ => pipeline.waits.begin(Waiter::Slices(self)),
        };
        for (shard, publish) in slice {
            pipeline.batcher.propose(shard, Command::Store(publish), Urgency::Now);
            // If the shard goes down, the publish fails by the first of these.
            pipeline.await_latest(shard, whole);
            pipeline.await_latest(shard, next);
        }
        next
    }
}
