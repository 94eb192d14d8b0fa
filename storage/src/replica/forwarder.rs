//! Forwards a leader's outbox to its targets, and tells each proposer when its batches are applied
//! and when they are settled: a batch is settled once all that it posted is in its targets.

use std::collections::VecDeque;

use crate::ids::{Incarnation, ShardId};
use crate::log::{Command, OutboxEntry, OutboxSeq};
use crate::notice::{Notice, NoticeSink};
use crate::proposer::{LeaderTask, Proposer, Urgency, Waiter};
use crate::request::Host;
use crate::route::Targets;
use crate::shard::{Outbox, OutboxItem, Shard};

#[derive(Default)]
pub(crate) struct Forwarder {
    /// The batches of the log entry that is being applied.
    accepted: Vec<(Incarnation, u64)>,
    /// Applied batches, each after the number of the last outbox entry that it waits for.
    unsettled: VecDeque<(u64, Incarnation, u64)>,
    /// The last outbox entry that has been routed, and the last that has been forwarded.
    routed: u64,
    forwarded: u64,
    /// By shard, the last entry that was forwarded to it.
    forwarded_to: Vec<u64>,
    /// The runs of entries that are on their way, and whether each has arrived.
    under_way: VecDeque<(LeaderTask, bool)>,
    /// The entries up to this one are in all their targets.
    confirmed: u64,
}

impl Forwarder {
    /// Has the next [`Self::acknowledge`] answer this batch.
    pub(crate) fn accept(&mut self, incarnation: Incarnation, batch: u64) {
        self.accepted.push((incarnation, batch));
    }

    /// Answers the batches that have just been applied.
    pub(super) fn acknowledge(&mut self, outbox: &Outbox, sink: &mut impl NoticeSink) {
        // A confirmation that the previous leader proposed may be applied under this one.
        let confirmed = self.confirmed.max(outbox.confirmed());
        while let Some((_, incarnation, batch)) =
            self.unsettled.pop_front_if(|it| it.0 <= confirmed)
        {
            sink.send(incarnation, Notice::Settled(batch));
        }
        for (incarnation, batch) in self.accepted.drain(..) {
            if outbox.last() <= confirmed {
                sink.send(incarnation, Notice::Settled(batch));
            } else {
                sink.send(incarnation, Notice::Applied(batch));
                self.unsettled.push_back((outbox.last(), incarnation, batch));
            }
        }
    }

    /// Proposes the new entries of the outbox to their targets.
    pub(crate) fn forward(&mut self, shard: &Shard, proposer: &mut Proposer, host: &mut impl Host) {
        let (source, outbox) = (shard.id(), shard.outbox());
        if outbox.last() <= self.forwarded {
            return;
        }
        self.route_new(shard, proposer, host);

        let ready = || outbox.after(self.forwarded).take_while(|(_, it)| it.unrouted().is_none());
        let Some((last, _)) = ready().last() else { return };
        let task = LeaderTask::Forward { after: self.forwarded, last: *last };
        let (pipeline, publishes) = proposer.for_leader();
        let wait = pipeline.waits.begin(Waiter::LeaderTask(source, task));
        for (number, item) in ready() {
            let mut seq = |target: ShardId| {
                if self.forwarded_to.len() <= target.index() {
                    self.forwarded_to.resize(target.index() + 1, 0);
                }
                let after = std::mem::replace(&mut self.forwarded_to[target.index()], *number);
                OutboxSeq { source, number: *number, after }
            };
            match item {
                OutboxItem::Entry(OutboxEntry { message, targets, .. }) => {
                    let mut targets = targets.clone().unwrap_or_default();
                    targets
                        .relays
                        .iter_mut()
                        .for_each(|it| it.outbox_entry = Some((source, *number)));
                    publishes.forward(pipeline, message, targets, wait, seq);
                }
                OutboxItem::ShardMessages(to, messages) => {
                    let target = to.shard(pipeline.batcher.shards());
                    let command = Command::ShardMessages(seq(target), messages.clone());
                    pipeline.batcher.propose(target, command, Urgency::Now);
                    pipeline.await_latest(target, wait);
                }
            }
        }
        self.forwarded = *last;
        self.under_way.push_back((task, false));
        proposer.finish(wait, host);
    }

    /// Proposes targets for the wills, delayed messages and dead letters that have none. Each is
    /// forwarded only once its targets are in the log, or the next leader could pick a second
    /// member of a group.
    fn route_new(&mut self, shard: &Shard, proposer: &mut Proposer, host: &mut impl Host) {
        let (pipeline, publishes) = proposer.for_leader();
        for (number, item) in shard.outbox().after(self.routed) {
            let Some(will) = item.unrouted() else { continue };
            let targets = Box::new(route_will(will, pipeline.batcher.incarnation, host));
            let retains = targets.retain;
            pipeline.batcher.propose(shard.id(), Command::Routed(*number, targets), Urgency::Now);
            if retains {
                publishes.mark_retained(pipeline, shard.id());
            }
        }
        self.routed = shard.outbox().last();
    }

    /// Records that a run of entries has arrived. Returns what the proposers are to be told.
    pub(crate) fn on_done(
        &mut self,
        shard: &Shard,
        task: LeaderTask,
        proposer: &mut Proposer,
    ) -> Vec<(Incarnation, Notice)> {
        if let Some((_, has_arrived)) = self.under_way.iter_mut().find(|(it, _)| *it == task) {
            *has_arrived = true;
        }
        let before = self.confirmed;
        while let Some((LeaderTask::Forward { last, .. }, _)) =
            self.under_way.pop_front_if(|(_, has_arrived)| *has_arrived)
        {
            self.confirmed = last;
        }
        if self.confirmed > before {
            let outbox = shard.outbox();
            let is_awaited = outbox.is_congested() || !outbox.can_assign();
            let urgency = if is_awaited { Urgency::Now } else { Urgency::Linger };
            proposer.propose(shard.id(), Command::Forwarded(self.confirmed), urgency);
        }
        let confirmed = self.confirmed.max(shard.outbox().confirmed());
        let settled = std::iter::from_fn(|| self.unsettled.pop_front_if(|it| it.0 <= confirmed));
        settled.map(|(_, incarnation, batch)| (incarnation, Notice::Settled(batch))).collect()
    }
}

fn route_will(will: &OutboxEntry, here: Incarnation, host: &mut impl Host) -> Targets {
    let OutboxEntry { message, author, .. } = will;
    let is_allowed = author.as_ref().is_none_or(|it| host.allows_will(it, message.topic()));
    if is_allowed { host.publish_will(message, here) } else { Targets::default() }
}
