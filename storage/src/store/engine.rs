//! The store of a node that is alone: its proposer and its shards, joined without a network.
//!
//! An entry is committed as soon as it is on this node's disk. The engine has no thread and is told
//! the time, so a simulation can run it.

use std::sync::Arc;

use super::commit_thread::Machine;
use super::committer::Committer;
use crate::disk::{Disk, Durability, Family};
use crate::error::StoreError;
use crate::format::CLUSTER_KEY;
use crate::ids::{Incarnation, QueueKey, ShardId};
use crate::log;
use crate::log::{Command, LogEntry};
use crate::notice::{Notice, NoticeSink};
use crate::policy::{Declaration, Declarer};
use crate::proposer::{Output, Proposer, Urgency};
use crate::replica::Replica;
use crate::request::{Host, Publish, Request};
use crate::route::RouteChange;
use crate::time::{ClockReading, Timestamp};

pub struct Engine<H> {
    committer: Committer,
    proposer: Proposer,
    replicas: Vec<Replica>,
    host: H,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// From 1 to 64, and the same at every start.
    pub shards: u8,
    pub durability: Durability,
    pub declaration: Arc<Declaration>,
}

impl<H: Host> Engine<H> {
    /// Recovers every shard and announces its routes. When this returns, the wills of the
    /// connections that a crash cut off are stored, unless they have a delay.
    ///
    /// `wall` is the date in milliseconds. The returned reading is where the broker's clock
    /// resumes.
    pub fn open(
        disk: Arc<dyn Disk>,
        settings: Settings,
        mut host: H,
        wall: Timestamp,
    ) -> Result<(Self, ClockReading), StoreError> {
        if disk.get(Family::Meta, CLUSTER_KEY)?.is_some() {
            return Err(StoreError::Clustered);
        }
        let (committer, time) = Committer::open(disk.clone(), settings.durability, wall)?;
        let mut proposer = Proposer::new(Incarnation::ALONE, settings.shards);
        proposer.set_time(time.now);
        let mut replicas = Vec::new();
        for id in ShardId::all(settings.shards) {
            let mut replica = Replica::load(id, disk.clone(), settings.durability)?;
            replica.replay(u64::MAX)?;
            replica.routes(|change| host.route(change));
            replica.start_leading();
            replicas.push(replica);
        }
        let is_known = |id: ShardId, it: &Declaration| {
            replicas[id.index()].shard().backlogs.settings.has_only(it)
        };
        proposer.declare(Declarer::default(), &settings.declaration, is_known);
        for replica in replicas.iter().filter(|it| it.shard().sessions.has_connections()) {
            proposer.propose(replica.id(), Command::Restart, Urgency::Now);
        }
        let mut engine = Self { committer, proposer, replicas, host };
        engine.poll_replicas(time.now, false)?;
        engine.commit(time)?;
        engine.commit_all(time)?;
        Ok((engine, time))
    }

    fn commit_all(&mut self, time: ClockReading) -> Result<(), StoreError> {
        while self.proposer.due().is_some() {
            self.commit(time)?;
        }
        Ok(())
    }

    /// Writes every shard's commands in one batch, applies them and answers.
    fn commit(&mut self, time: ClockReading) -> Result<(), StoreError> {
        let (mut writes, mut entries) = (Vec::new(), Vec::<(ShardId, LogEntry)>::new());
        for id in self.committer.due_checkpoints(time.now, self.replicas.iter()).iter() {
            let replica = &mut self.replicas[id.index()];
            replica.checkpoint(&mut writes);
            writes.push(log::trim(id, replica.applied()));
        }
        for mut batch in self.proposer.take_batches() {
            let (id, replica) = (batch.shard, &mut self.replicas[batch.shard.index()]);
            replica.check_read_access(&mut batch, &mut self.host);
            let earlier = entries.iter().filter(|(other, _)| *other == id).count() as u64;
            let (value, entry) = batch.into_entry(time.now);
            writes.push(log::put(id, replica.applied() + earlier + 1, value));
            entries.push((id, entry));
        }
        // Answers that need no commit do not wait for this one.
        self.host.flush();
        self.committer.commit(writes, time)?;

        for (shard, entry) in entries {
            let sink = &mut LocalSink { shard, proposer: &mut self.proposer, host: &mut self.host };
            self.replicas[shard.index()].apply(entry, sink)?;
        }
        self.poll_replicas(time.now, false)
    }

    /// Lets the shards propose what they have to, and handles the proposer's outputs.
    fn poll_replicas(&mut self, now: Timestamp, is_housekeeping: bool) -> Result<(), StoreError> {
        self.handle_outputs(now)?;
        for replica in &mut self.replicas {
            replica.propose_due(&mut self.proposer, now, is_housekeeping)?;
            replica.forward(&mut self.proposer, &mut self.host);
            let (shard, proposer, host) = (replica.id(), &mut self.proposer, &mut self.host);
            replica.watch_queues(is_housekeeping, &mut LocalSink { shard, proposer, host });
        }
        self.handle_outputs(now)
    }

    #[inline]
    fn handle_outputs(&mut self, now: Timestamp) -> Result<(), StoreError> {
        let Self { proposer, replicas, host, .. } = self;
        while let Some(output) = proposer.take_output() {
            match output {
                Output::Ask(shard, id) => {
                    let Some(query) = proposer.query(id).cloned() else { continue };
                    let answer = replicas[shard.index()].answer(query, now, host)?;
                    proposer.on_notice(shard, Notice::Answer(id, Box::new(answer)), host);
                }
                Output::Done(shard, task) => {
                    for (_, notice) in replicas[shard.index()].on_done(task, proposer) {
                        proposer.on_notice(shard, notice, host);
                    }
                }
                // There are no other nodes.
                Output::Relay(.., wait) | Output::Announce(wait) | Output::FlushPeers(_, wait) => {
                    proposer.finish(wait, host);
                }
                Output::Flushed(_) => {}
            }
        }
        Ok(())
    }
}

impl<H: Host> Machine for Engine<H> {
    #[inline]
    fn submit(&mut self, request: Request, now: Timestamp) -> Result<(), StoreError> {
        let Self { proposer, replicas, host, .. } = self;
        proposer.set_time(now);
        match request {
            Request::Connect(connect, reply) => {
                let id = proposer.shard_of(connect.client_id.as_bytes());
                let may_be_known = replicas[id.index()].shard().sessions.knows(&connect.client_id)
                    || proposer.has_connects_under_way();
                if connect.needs_record() || may_be_known {
                    proposer.submit(Request::Connect(connect, reply), host);
                } else {
                    proposer.connect_unrecorded(id, reply, host);
                }
            }
            Request::Progress(handle, ..) => {
                if replicas[handle.session.shard.index()].shard().sessions.has_waiting(handle) {
                    proposer.hurry();
                }
                proposer.submit(request, host);
            }
            // A stream takes QoS 0, whose commit would otherwise linger.
            Request::Publish(Publish { ref targets, receipt, .. }) if receipt.ticket.is_none() => {
                let is_followed =
                    |it: &QueueKey| replicas[it.shard.index()].shard().backlogs.is_followed(it.id);
                if targets.backlogs.iter().any(is_followed) {
                    proposer.hurry();
                }
                proposer.submit(request, host);
            }
            _ => proposer.submit(request, host),
        }
        self.handle_outputs(now)
    }

    fn step(&mut self, time: ClockReading) -> Result<Timestamp, StoreError> {
        self.proposer.set_time(time.now);
        let is_housekeeping = self.committer.run_housekeeping(time, self.replicas.iter_mut())?;
        self.poll_replicas(time.now, is_housekeeping)?;
        if self.committer.is_due() || self.proposer.due().is_some_and(|due| due <= time.now) {
            self.commit(time)?;
        }
        self.host.flush();
        let deadlines = self.replicas.iter().filter_map(Replica::deadline);
        Ok(deadlines
            .chain(self.proposer.due())
            .fold(self.committer.next_housekeeping(), Timestamp::min))
    }

    /// Commits all that has been submitted and checkpoints it, so that the next start is quick.
    fn stop(&mut self, time: ClockReading) -> Result<bool, StoreError> {
        self.commit_all(time)?;
        self.committer.checkpoint_all();
        self.commit(time).map(|()| true)
    }
}

/// Passes a leader's notices straight to the proposer and the host in the same process.
struct LocalSink<'a, H> {
    shard: ShardId,
    proposer: &'a mut Proposer,
    host: &'a mut H,
}

impl<H: Host> NoticeSink for LocalSink<'_, H> {
    #[inline]
    fn send(&mut self, _: Incarnation, notice: Notice) {
        self.proposer.on_notice(self.shard, notice, self.host);
    }

    fn broadcast(&mut self, notice: impl Fn() -> Notice) {
        self.send(Incarnation::ALONE, notice());
    }

    fn route(&mut self, change: RouteChange<'_>) {
        self.host.route(change);
    }
}
