//! Splits a publish, or an entry of an outbox, into commands for shards and relays for nodes, and
//! remembers where retained updates are still on their way.

use foldhash::HashMap;

use super::batcher::Urgency;
use super::pipeline::{Output, Pipeline};
use super::waiter::{WaitId, Waiter};
use crate::ids::{SessionHandle, ShardId, ShardSet};
use crate::log::{Command, OutboxEntry, OutboxSeq, SessionCommand};
use crate::message::Message;
use crate::request::{Publish, Reply};
use crate::route::Targets;

/// Once this many flushes wait, further ones are dropped while any shard is down.
const MAX_FLUSHES: usize = 1024;

pub(crate) struct Publishes {
    /// By shard, the last batch with a retained update.
    last_retained: Vec<u64>,
    /// The client ids with a retained update in an outbox, and the batch that posted it.
    via_outbox: HashMap<Box<[u8]>, (ShardId, u64)>,
    /// How many `FlushRetained` requests are unanswered.
    flushes: usize,
}

impl Publishes {
    pub(crate) fn new(shards: u8) -> Self {
        Self { last_retained: vec![0; shards.into()], via_outbox: HashMap::default(), flushes: 0 }
    }

    #[inline]
    pub(crate) fn publish(&mut self, pipeline: &mut Pipeline, publish: Publish) -> WaitId {
        let Publish { message, mut targets, claim, receipt } = publish;
        let urgency = if receipt.ticket.is_some() { Urgency::Now } else { Urgency::Linger };
        let wait = pipeline.waits.begin(Waiter::Receipt(receipt));
        if let Some((handle, packet_id)) = claim {
            let retained = targets.retain.then(|| message.clone());
            let entry = (!targets.is_empty()).then(|| OutboxEntry::routed(message, targets));
            let command = Command::Session(handle, SessionCommand::Receive(packet_id, entry));
            self.post(pipeline, handle.session.shard, command, retained.as_ref(), urgency, wait);
            return wait;
        }
        if targets.retain && self.must_use_outbox(pipeline, &message) {
            targets.retain = false;
            let update = Targets { retain: true, ..Targets::default() };
            let command = Command::Post(OutboxEntry::routed(message.clone(), update));
            let shard = pipeline.batcher.shard_of(message.parts().publisher);
            self.post(pipeline, shard, command, Some(&message), urgency, wait);
        }
        self.send(pipeline, &message, targets, urgency, wait, |_| None);
        wait
    }

    /// Proposes an outbox entry to its targets. `seq` gives its sequence number for each shard.
    pub(crate) fn forward(
        &mut self,
        pipeline: &mut Pipeline,
        message: &Message,
        targets: Targets,
        wait: WaitId,
        mut seq: impl FnMut(ShardId) -> OutboxSeq,
    ) {
        self.send(pipeline, message, targets, Urgency::Now, wait, |shard| Some(seq(shard)));
    }

    /// Records that the last command for `shard` holds a retained update. Its live recipients are
    /// already chosen, so a later subscriber must find it in the store, and reads wait for it.
    #[inline]
    pub(crate) fn mark_retained(&mut self, pipeline: &Pipeline, shard: ShardId) {
        self.last_retained[shard.index()] = pipeline.batcher.latest_batch(shard);
    }

    pub(super) fn await_retained_everywhere(
        &mut self,
        pipeline: &mut Pipeline,
        queues: ShardSet,
        wait: WaitId,
    ) {
        self.await_retained(pipeline, queues, wait);
        let wait = pipeline.waits.extend(wait);
        pipeline.outputs.push_back(Output::FlushPeers(queues, wait));
    }

    pub(super) fn await_retained(
        &mut self,
        pipeline: &mut Pipeline,
        queues: ShardSet,
        wait: WaitId,
    ) {
        for shard in pipeline.batcher.shard_ids() {
            pipeline.flush_batch(shard, self.last_retained[shard.index()], wait);
        }
        for shard in queues.iter() {
            pipeline.batcher.hurry_batch(shard, pipeline.batcher.latest_batch(shard));
            pipeline.await_latest(shard, wait);
        }
    }

    /// Begins a `FlushRetained` request. [`Self::on_flushed`] must be called when its wait ends.
    pub(crate) fn flush(
        &mut self,
        pipeline: &mut Pipeline,
        reader: Option<SessionHandle>,
        reply: Reply<()>,
    ) -> WaitId {
        let queues = reader.iter().map(|handle| handle.session.shard).collect();
        self.flushes += 1;
        let wait = pipeline.waits.begin(Waiter::Flush(reply));
        self.await_retained_everywhere(pipeline, queues, wait);
        wait
    }

    pub(super) fn on_flushed(&mut self) {
        self.flushes -= 1;
    }

    /// Whether a flush would wait for `shard`. What other nodes and the outboxes wait for cannot be
    /// seen from here, so once very many flushes are unanswered, every shard counts.
    pub(super) fn flush_needs(&self, pipeline: &Pipeline, shard: ShardId) -> bool {
        pipeline.waits.settled(shard) < self.last_retained[shard.index()]
            || self.flushes >= MAX_FLUSHES
    }

    pub(super) fn on_settled(&mut self, shard: ShardId, batch: u64) {
        if !self.via_outbox.is_empty() {
            self.via_outbox.retain(|_, (via, posted)| *via != shard || *posted > batch);
        }
    }

    #[inline]
    fn send(
        &mut self,
        pipeline: &mut Pipeline,
        message: &Message,
        targets: Targets,
        urgency: Urgency,
        wait: WaitId,
        mut seq: impl FnMut(ShardId) -> Option<OutboxSeq>,
    ) {
        for (shard, publish) in targets.split_by_shard(message, pipeline.batcher.shards()) {
            let retains = publish.retain;
            let command = match seq(shard) {
                Some(seq) => Command::Forward(seq, publish),
                None => Command::Store(publish),
            };
            pipeline.batcher.propose(shard, command, urgency);
            let batch = pipeline.batcher.latest_batch(shard);
            if retains {
                self.mark_retained(pipeline, shard);
            }
            pipeline.waits.await_applied(shard, batch, wait);
        }
        for relay in targets.relays {
            let wait = pipeline.waits.extend(wait);
            pipeline.outputs.push_back(Output::Relay(message.clone(), relay, wait));
        }
    }

    /// Proposes a command that posts to the outbox of `shard`. `retained` is its retained update.
    #[inline]
    fn post(
        &mut self,
        pipeline: &mut Pipeline,
        shard: ShardId,
        command: Command,
        retained: Option<&Message>,
        urgency: Urgency,
        wait: WaitId,
    ) {
        pipeline.batcher.propose(shard, command, urgency);
        let batch = pipeline.batcher.latest_batch(shard);
        if let Some(message) = retained {
            self.mark_retained(pipeline, shard);
            if pipeline.batcher.is_alone() {
                self.via_outbox.insert(message.parts().publisher.into(), (shard, batch));
            }
        }
        pipeline.waits.await_settled(shard, batch, wait);
    }

    /// A client's retained updates must apply in order, and its QoS 2 messages and its will pass
    /// through its shard's outbox. So its other updates must take that way too: always in a
    /// cluster, and on a lone node while an earlier update is in the outbox.
    fn must_use_outbox(&self, pipeline: &Pipeline, message: &Message) -> bool {
        !pipeline.batcher.is_alone() || self.via_outbox.contains_key(message.parts().publisher)
    }
}
