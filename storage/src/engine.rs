//! The store of a node that is alone: its desk and its shards, joined without a network.
//!
//! An entry is committed as soon as it is on this node's disk. The engine has no thread and is told
//! the time, so a simulation can run it.

use std::sync::Arc;

use crate::desk::Haste;
use crate::disk::{Disk, Durability, Family};
use crate::format::CLUSTER_KEY;
use crate::log::{self, LogEntry};
use crate::shard::Command;
use crate::{
    Audience, Committer, Declaration, Declarer, Desk, Errand, Host, Machine, Notice, Origin,
    Publish, Reading, Replica, Request, RouteChange, SessionKey, ShardId, StoreError, Timestamp,
};

pub struct Engine<H> {
    committer: Committer,
    desk: Desk,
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
    /// `wall` is the date in milliseconds. The returned reading is where the broker's clock resumes.
    pub fn open(
        disk: Arc<dyn Disk>,
        settings: Settings,
        mut host: H,
        wall: Timestamp,
    ) -> Result<(Self, Reading), StoreError> {
        if disk.get(Family::Meta, CLUSTER_KEY)?.is_some() {
            return Err(StoreError::Clustered);
        }
        let (committer, time) = Committer::open(disk.clone(), settings.durability, wall)?;
        let mut desk = Desk::new(Origin::ALONE, settings.shards);
        desk.set_time(time.now);
        let mut replicas = Vec::new();
        for id in ShardId::all(settings.shards) {
            let mut replica = Replica::load(id, disk.clone(), settings.durability)?;
            replica.replay(u64::MAX)?;
            replica.routes(|change| host.route(change));
            replica.lead();
            replicas.push(replica);
        }
        let is_known =
            |id: ShardId, part: &Declaration| replicas[id.index()].shard().has_only(part);
        desk.declare(Declarer::default(), &settings.declaration, is_known);
        for replica in replicas.iter().filter(|it| it.shard().has_connections()) {
            desk.propose(replica.id(), Command::Restart, Haste::Now);
        }
        let mut engine = Self { committer, desk, replicas, host };
        engine.attend(time.now, false)?;
        engine.commit(time)?;
        engine.settle(time)?;
        Ok((engine, time))
    }

    fn settle(&mut self, time: Reading) -> Result<(), StoreError> {
        while self.desk.due().is_some() {
            self.commit(time)?;
        }
        Ok(())
    }

    /// Writes every shard's commands in one batch, applies them and answers.
    fn commit(&mut self, time: Reading) -> Result<(), StoreError> {
        let (mut writes, mut entries) = (Vec::new(), Vec::<(ShardId, LogEntry)>::new());
        for id in self.committer.due_checkpoints(time.now, self.replicas.iter()).iter() {
            let replica = &mut self.replicas[id.index()];
            replica.checkpoint(&mut writes);
            writes.push(log::trim(id, replica.applied()));
        }
        for mut batch in self.desk.take_batches() {
            let (id, replica) = (batch.shard, &mut self.replicas[batch.shard.index()]);
            replica.screen(&mut batch, &mut self.host);
            let earlier = entries.iter().filter(|(other, _)| *other == id).count() as u64;
            let (value, entry) = batch.into_entry(time.now);
            writes.push(log::put(id, replica.applied() + earlier + 1, value));
            entries.push((id, entry));
        }
        // Answers that need no commit do not wait for this one.
        self.host.flush();
        self.committer.commit(writes, time)?;

        for (shard, entry) in entries {
            let audience = &mut Neighbours { shard, desk: &mut self.desk, host: &mut self.host };
            self.replicas[shard.index()].apply(entry, audience)?;
        }
        self.attend(time.now, false)
    }

    /// Lets the shards propose what they have to, and runs the desk's errands.
    fn attend(&mut self, now: Timestamp, is_round: bool) -> Result<(), StoreError> {
        self.run_errands(now)?;
        for replica in &mut self.replicas {
            replica.keep_time(&mut self.desk, now, is_round)?;
            replica.forward(&mut self.desk, &mut self.host);
            let (shard, desk, host) = (replica.id(), &mut self.desk, &mut self.host);
            replica.watch_queues(is_round, &mut Neighbours { shard, desk, host });
        }
        self.run_errands(now)
    }

    #[inline]
    fn run_errands(&mut self, now: Timestamp) -> Result<(), StoreError> {
        let Self { desk, replicas, host, .. } = self;
        while let Some(errand) = desk.take_errand() {
            match errand {
                Errand::Ask(shard, id) => {
                    let Some(query) = desk.query(id).cloned() else { continue };
                    let answer = replicas[shard.index()].answer(query, now, host)?;
                    desk.hear(shard, Notice::Answer(id, Box::new(answer)), host);
                }
                Errand::Done(shard, chore) => {
                    for (_, notice) in replicas[shard.index()].on_done(chore, desk) {
                        desk.hear(shard, notice, host);
                    }
                }
                // There are no other nodes.
                Errand::Relay(.., part) | Errand::Announce(part) | Errand::FlushPeers(_, part) => {
                    desk.finish(part, host);
                }
                Errand::Flushed(_) => {}
            }
        }
        Ok(())
    }
}

impl<H: Host> Machine for Engine<H> {
    #[inline]
    fn submit(&mut self, request: Request, now: Timestamp) -> Result<(), StoreError> {
        let Self { desk, replicas, host, .. } = self;
        desk.set_time(now);
        match request {
            Request::Connect(connect, reply) => {
                let id = desk.shard_of(connect.client_id.as_bytes());
                let may_be_known = replicas[id.index()].shard().knows(&connect.client_id)
                    || desk.has_connects_under_way();
                if connect.needs_record() || may_be_known {
                    desk.submit(Request::Connect(connect, reply), host);
                } else {
                    desk.connect_unrecorded(id, reply, host);
                }
            }
            Request::Progress(tenure, ..) => {
                if replicas[tenure.session.shard.index()].shard().has_waiting(tenure) {
                    desk.hurry();
                }
                desk.submit(request, host);
            }
            // A stream takes QoS 0, whose commit would otherwise linger.
            Request::Publish(Publish { ref targets, receipt, .. }) if receipt.ticket.is_none() => {
                let is_followed =
                    |it: &SessionKey| replicas[it.shard.index()].shard().is_followed(it.id);
                if targets.backlogs.iter().any(is_followed) {
                    desk.hurry();
                }
                desk.submit(request, host);
            }
            _ => desk.submit(request, host),
        }
        self.run_errands(now)
    }

    fn step(&mut self, time: Reading) -> Result<Timestamp, StoreError> {
        self.desk.set_time(time.now);
        let is_round = self.committer.run_round(time, self.replicas.iter_mut())?;
        self.attend(time.now, is_round)?;
        if self.committer.is_due() || self.desk.due().is_some_and(|due| due <= time.now) {
            self.commit(time)?;
        }
        self.host.flush();
        let deadlines = self.replicas.iter().filter_map(Replica::deadline);
        Ok(deadlines.chain(self.desk.due()).fold(self.committer.next_round(), Timestamp::min))
    }

    /// Commits all that has been submitted and checkpoints it, so that the next start is quick.
    fn stop(&mut self, time: Reading) -> Result<bool, StoreError> {
        self.settle(time)?;
        self.committer.checkpoint_all();
        self.commit(time).map(|()| true)
    }
}

/// The desk and the host, as a shard in the same process speaks to them.
struct Neighbours<'a, H> {
    shard: ShardId,
    desk: &'a mut Desk,
    host: &'a mut H,
}

impl<H: Host> Audience for Neighbours<'_, H> {
    #[inline]
    fn tell(&mut self, _: Origin, notice: Notice) {
        self.desk.hear(self.shard, notice, self.host);
    }

    fn tell_all(&mut self, notice: impl Fn() -> Notice) {
        self.tell(Origin::ALONE, notice());
    }

    fn route(&mut self, change: RouteChange<'_>) {
        self.host.route(change);
    }
}
