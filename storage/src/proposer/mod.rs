//! A node's side of the store: turns its connections' requests into batches of commands for the
//! shards, and answers each request once the shards have done their part.
//!
//! The proposer does not know where a shard is. Its owner carries [`Batch`]es and [`Output`]s away
//! and brings [`Notice`]s back, within one process or across a cluster.
//!
//! Start at [`Proposer::submit`] and [`Proposer::on_notice`]. They call the modules for each kind
//! of request: `connects`, `publishes`, `reads`, `cuts` and `admission`. Those act through the
//! `pipeline`, where the `batcher` collects commands and `waits` tracks what each request still
//! needs. A `waiter` says how to answer the request.

mod admission;
mod batcher;
mod connects;
mod cuts;
mod overflow_log;
mod pipeline;
mod publishes;
mod reads;
mod waiter;
mod waits;

use self::admission::{Admission, Held};
pub(crate) use self::batcher::Urgency;
use self::connects::Connects;
use self::cuts::Cuts;
pub(crate) use self::overflow_log::OverflowLog;
pub use self::pipeline::Output;
use self::pipeline::Pipeline;
use self::publishes::Publishes;
use self::reads::{
    continue_read, read_finding, read_retained_page, read_session, read_snapshot, read_totals,
};
pub(crate) use self::waiter::Waiter;
use self::waiter::{ConnectOutcome, ConnectReply, Read, is_literal};
pub use self::waiter::{LeaderTask, WaitId};
use crate::ids::{Incarnation, LiveIncarnations, QueueKey, SessionHandle, ShardId, ShardSet};
use crate::log::{Batch, Command, SessionCommand};
use crate::notice::{DeliveryCursor, Notice};
use crate::policy::{Declaration, Declarer};
use crate::query::{Query, QueryId};
use crate::request::{Event, Host, Reply, Request};
use crate::session::{Connected, Progress};
use crate::time::Timestamp;

/// Passes each request and notice to the part that handles it. A part begins a wait and returns it,
/// and the proposer finishes it, since the end of a wait may have to call any other part.
pub struct Proposer {
    pipeline: Pipeline,
    admission: Admission,
    publishes: Publishes,
    connects: Connects,
    cuts: Cuts,
    declarer: Declarer,
    pub(crate) overflows: OverflowLog,
}

impl Proposer {
    pub fn new(incarnation: Incarnation, shards: u8) -> Self {
        Self {
            pipeline: Pipeline::new(incarnation, shards),
            admission: Admission::new(),
            publishes: Publishes::new(shards),
            connects: Connects::default(),
            cuts: Cuts::default(),
            declarer: Declarer::default(),
            overflows: OverflowLog::default(),
        }
    }

    #[inline]
    pub fn set_time(&mut self, now: Timestamp) {
        self.pipeline.batcher.now = now;
    }

    #[inline]
    pub fn submit(&mut self, request: Request, host: &mut impl Host) {
        if self.admission.must_hold(&request) {
            let wait = self.admission.hold(&mut self.pipeline, request);
            self.finish(wait, host);
        } else {
            self.carry_out(request, host);
        }
    }

    #[inline]
    fn carry_out(&mut self, request: Request, host: &mut impl Host) {
        let pipeline = &mut self.pipeline;
        let wait = match request {
            Request::Publish(publish) => {
                let wait = self.publishes.publish(pipeline, publish);
                return self.finish(wait, host);
            }
            Request::Progress(handle, progress) => return self.progress(handle, *progress),
            Request::Complete(handle, packet_id, receipt) => {
                let command = SessionCommand::Complete(packet_id);
                return pipeline.propose_for(handle, command, Waiter::Receipt(receipt));
            }
            Request::Connect(connect, reply) => {
                return self.connects.connect(pipeline, connect, reply);
            }
            Request::Change(handle, change, reply) => {
                let Some(wait) = self.connects.change(pipeline, handle, change, reply) else {
                    return;
                };
                wait
            }
            Request::Announce(reply) => {
                let wait = pipeline.waits.begin(Waiter::Done(reply));
                return pipeline.outputs.push_back(Output::Announce(wait));
            }
            Request::FlushRetained(reader, reply) => self.publishes.flush(pipeline, reader, reply),
            Request::ReadRetained(query, reply) => read_retained_page(pipeline, *query, reply),
            Request::ReadSession(client_id, reply) => read_session(pipeline, client_id, reply),
            Request::ReadTotals(reply) => read_totals(pipeline, reply),
            Request::Inspect(shard, what, reply) => read_finding(pipeline, shard, what, reply),
            Request::ReadSnapshot(shard, cut, from, reply) => {
                read_snapshot(pipeline, shard, Query::Snapshot(cut, from), reply)
            }
            Request::Cut(reply) => self.cuts.begin(pipeline, reply),
            Request::Declare(declaration, reply) => self.redeclare(&declaration, reply),
            Request::Intervene(key, how, reply) => {
                let command = Command::Intervene(key.id, how);
                return pipeline.propose_then(key.shard, command, Waiter::Done(reply));
            }
            Request::DeleteBacklog(key, reply) => {
                let command = Command::DeleteBacklog(key.id);
                return pipeline.propose_then(key.shard, command, Waiter::Done(reply));
            }
            Request::CancelDelayed(id, reply) => {
                let command = Command::CancelDelayed(id);
                return pipeline.propose_then(id.shard, command, Waiter::Done(reply));
            }
            Request::DeadLetterOutgoing(handle, list) => {
                let command = Command::Session(handle, SessionCommand::DeadLetterOutgoing(list));
                return self.propose(handle.session.shard, command, Urgency::Now);
            }
            Request::DeadLetterIncoming(handle, it, receipt) => {
                let command = SessionCommand::DeadLetterIncoming(it);
                return pipeline.propose_for(handle, command, Waiter::Receipt(receipt));
            }
        };
        self.finish(wait, host);
    }

    #[inline]
    fn progress(&mut self, handle: SessionHandle, progress: Progress) {
        let (released, command) = (progress.released.len(), SessionCommand::Progress(progress));
        if released > 0 {
            self.pipeline.propose_for(
                handle,
                command,
                Waiter::Released(handle.connection, released),
            );
        } else {
            self.propose(handle.session.shard, Command::Session(handle, command), Urgency::Linger);
        }
    }

    /// Handles a notice from a shard's leader.
    #[inline]
    pub fn on_notice(&mut self, shard: ShardId, notice: Notice, host: &mut impl Host) {
        match notice {
            Notice::Deliver(connection, delivery) => {
                self.connects.deliver(&self.pipeline, connection, delivery, host)
            }
            Notice::Connected(connection, answer) => {
                if let Some(wait) =
                    self.connects.on_connected(&mut self.pipeline, connection, *answer)
                {
                    self.finish(wait, host);
                }
            }
            Notice::Retry(connection) => {
                self.connects.connect_again(&mut self.pipeline, connection)
            }
            Notice::TakeoverRequested(connection) => {
                host.notify(connection, Event::TakeoverRequested)
            }
            Notice::TakenOver(connection) => host.notify(connection, Event::TakenOver),
            Notice::Overdue(connection) => host.notify(connection, Event::Overdue),
            Notice::Resumed(applied) => {
                self.on_applied(shard, applied, host);
                self.connects.on_resumed(&mut self.pipeline, shard, applied);
            }
            Notice::Applied(batch) => self.on_applied(shard, batch, host),
            Notice::Settled(batch) => self.on_settled(shard, batch, host),
            Notice::Arrived { batch, except } => {
                let settled = self.pipeline.waits.set_arrived(shard, batch, except);
                self.on_settled(shard, settled, host);
            }
            Notice::Answer(id, answer) => {
                if let Some(wait) = self.pipeline.on_answer(id, *answer) {
                    self.finish(wait, host);
                }
            }
            Notice::Cut(cut) => self.cuts.pass_on(&mut self.pipeline, cut),
            Notice::Refuse(sources) => host.refuse(shard, sources),
        }
    }

    fn on_applied(&mut self, shard: ShardId, batch: u64, host: &mut impl Host) {
        self.pipeline.waits.set_applied(shard, batch);
        while let Some(wait) = self.pipeline.waits.pop_applied(shard) {
            self.finish(wait, host);
        }
    }

    fn on_settled(&mut self, shard: ShardId, batch: u64, host: &mut impl Host) {
        self.on_applied(shard, batch, host);
        self.pipeline.waits.set_settled(shard, batch);
        self.publishes.on_settled(shard, batch);
        while let Some(wait) = self.pipeline.waits.pop_arrived(shard) {
            self.finish(wait, host);
        }
    }

    /// Finishes one of the things that a request waits for, and answers it if that was the last. A
    /// reply whose receiver has gone is dropped.
    #[inline]
    pub fn finish(&mut self, wait: WaitId, host: &mut impl Host) {
        let pipeline = &mut self.pipeline;
        let Some(waiter) = pipeline.waits.finish(wait) else { return };
        match waiter {
            Waiter::Receipt(receipt) => host.notify(receipt.connection, Event::Committed(receipt)),
            Waiter::Released(connection, count) => host.notify(connection, Event::Released(count)),
            Waiter::Done(reply) => _ = reply.send(()),
            Waiter::Flush(reply) => {
                self.publishes.on_flushed();
                _ = reply.send(());
            }
            Waiter::Connect(outcome) => self.connects.answer(pipeline, *outcome),
            Waiter::Read(read) => self.on_read(*read, host),
            Waiter::Verdict(verdict) => {
                self.admission.on_verdict(pipeline, *verdict);
                self.release_held(host);
            }
            Waiter::LeaderTask(shard, task) => {
                pipeline.outputs.push_back(Output::Done(shard, task))
            }
            Waiter::Flushed(token) => pipeline.outputs.push_back(Output::Flushed(token)),
            Waiter::Cut(cut, reply) => _ = reply.send((*cut, pipeline.batcher.shards() as u8)),
        }
    }

    fn on_read(&mut self, read: Read, host: &mut impl Host) {
        if let Some(wait) = continue_read(&mut self.pipeline, &mut self.publishes, read) {
            self.finish(wait, host);
        }
    }

    fn release_held(&mut self, host: &mut impl Host) {
        while let Some(next) = self.admission.pop_decided() {
            match next {
                (Held::Request(Request::Publish(publish)), false) => {
                    host.notify(publish.receipt.connection, Event::Rejected(publish.receipt));
                }
                (Held::Request(request), _) => self.carry_out(request, host),
                (Held::FlushRetained(queues, token), _) => {
                    let wait = self.pipeline.waits.begin(Waiter::Flushed(token));
                    self.publishes.await_retained(&mut self.pipeline, queues, wait);
                    self.finish(wait, host);
                }
            }
        }
    }

    /// Answers with [`Output::Flushed`] once the retained updates that have been submitted are
    /// applied, along with everything else for the shards in `queues`.
    pub fn flush_retained(&mut self, queues: ShardSet, token: u64, host: &mut impl Host) {
        self.admission.hold_flush(queues, token);
        self.release_held(host);
    }

    /// Tells every shard which incarnations are left. From here on they take nothing from the
    /// others.
    pub fn fence(&mut self, live: &LiveIncarnations) {
        for shard in self.pipeline.batcher.shard_ids() {
            self.propose(shard, Command::Fence(Box::new(live.clone())), Urgency::Now);
        }
    }

    /// Gives each shard its part of this node's config, unless `is_known` says that it has that.
    pub fn declare(
        &mut self,
        declarer: Declarer,
        declaration: &Declaration,
        is_known: impl Fn(ShardId, &Declaration) -> bool,
    ) {
        for shard in self.pipeline.batcher.shard_ids() {
            let of_shard = Box::new(declaration.of_shard(shard, self.pipeline.batcher.shards()));
            if !is_known(shard, &of_shard) {
                self.propose(
                    shard,
                    Command::Declare(Box::new(declarer.clone()), of_shard),
                    Urgency::Now,
                );
            }
        }
        (self.declarer, self.admission.overflow) = (declarer, declaration.quota.overflow);
    }

    /// The shards that `request` needs, so that the caller can drop it while one of them is down.
    /// The set is empty for a request that must not be dropped.
    pub fn needed_by(&self, request: &Request) -> ShardSet {
        let name = match request {
            Request::Connect(connect, _) => &*connect.client_id,
            Request::ReadSession(client_id, _) => client_id,
            Request::ReadRetained(query, _) if is_literal(&query.pattern) => &query.pattern,
            Request::ReadSnapshot(shard, ..) => return [*shard].into_iter().collect(),
            Request::ReadRetained(..) | Request::ReadTotals(_) | Request::Cut(_) => {
                return self.pipeline.batcher.shard_ids().collect();
            }
            Request::FlushRetained(..) => {
                let is_awaited = |it: &ShardId| self.publishes.flush_needs(&self.pipeline, *it);
                return self.pipeline.batcher.shard_ids().filter(is_awaited).collect();
            }
            Request::CancelDelayed(id, _) => return [id.shard].into_iter().collect(),
            Request::Inspect(shard, ..)
            | Request::Intervene(QueueKey { shard, .. }, ..)
            | Request::DeleteBacklog(QueueKey { shard, .. }, _) => {
                return [*shard].into_iter().collect();
            }
            _ => return ShardSet::default(),
        };
        [self.shard_of(name.as_bytes())].into_iter().collect()
    }

    fn redeclare(&mut self, declaration: &Declaration, reply: Reply<()>) -> WaitId {
        let wait = self.pipeline.waits.begin(Waiter::Done(reply));
        self.declare(self.declarer.clone(), declaration, |_, _| false);
        self.pipeline.batcher.shard_ids().for_each(|it| self.pipeline.await_latest(it, wait));
        wait
    }

    /// Gives up on all that is under way, whose outcome will never be known.
    pub fn abandon(self, host: &mut impl Host) {
        for waiter in self.pipeline.waits.into_waiters() {
            if let Waiter::Receipt(receipt) = waiter {
                host.notify(receipt.connection, Event::Abandoned(receipt));
            }
        }
        self.admission.into_requests().for_each(|request| request.abandon(host));
    }

    /// When [`Self::take_batches`] has to be called.
    #[inline]
    pub fn due(&self) -> Option<Timestamp> {
        self.pipeline.batcher.due()
    }

    pub fn take_batches(&mut self) -> Vec<Batch> {
        self.pipeline.batcher.take_batches()
    }

    #[inline]
    pub fn take_output(&mut self) -> Option<Output> {
        self.pipeline.outputs.pop_front()
    }

    /// Whether all that was proposed has been applied, and every request is answered.
    pub fn is_idle(&self) -> bool {
        let is_applied = |shard| self.applied_batch(shard) == self.latest_batch(shard);
        self.pipeline.waits.is_empty() && self.pipeline.batcher.shard_ids().all(is_applied)
    }

    /// The last batch that has a command for `shard`, sealed or not.
    pub fn latest_batch(&self, shard: ShardId) -> u64 {
        self.pipeline.batcher.latest_batch(shard)
    }

    pub fn applied_batch(&self, shard: ShardId) -> u64 {
        self.pipeline.waits.applied(shard)
    }

    pub fn settled_batch(&self, shard: ShardId) -> u64 {
        self.pipeline.waits.settled(shard)
    }

    /// The query of an [`Output::Ask`], unless it has been answered.
    pub fn query(&self, id: QueryId) -> Option<&Query> {
        self.pipeline.query(id)
    }

    /// What a new leader of `shard` has to be asked again.
    pub fn unanswered(&self, shard: ShardId) -> impl Iterator<Item = (QueryId, &Query)> {
        self.pipeline.unanswered(shard)
    }

    /// What a new leader of `shard` needs to go on delivering.
    pub fn cursors(&self, shard: ShardId) -> Vec<DeliveryCursor> {
        self.connects.cursors(shard)
    }

    /// Who this node was in its last declaration.
    pub fn declarer(&self) -> &Declarer {
        &self.declarer
    }

    /// Accepts a client that has nothing to store or wipe. The will of its previous connection
    /// may still be under way.
    pub(crate) fn connect_unrecorded(
        &mut self,
        shard: ShardId,
        reply: ConnectReply,
        host: &mut impl Host,
    ) {
        let outcome = ConnectOutcome { reply, result: Ok(Connected::default()) };
        let wait = self.pipeline.waits.begin(Waiter::Connect(Box::new(outcome)));
        self.pipeline.waits.await_settled(shard, self.applied_batch(shard), wait);
        self.finish(wait, host);
    }

    pub(crate) fn has_connects_under_way(&self) -> bool {
        self.connects.has_connects_under_way()
    }

    #[inline(always)]
    pub(crate) fn propose(&mut self, shard: ShardId, command: Command, urgency: Urgency) {
        self.pipeline.batcher.propose(shard, command, urgency);
    }

    #[inline]
    pub(crate) fn hurry(&mut self) {
        self.pipeline.batcher.hurry();
    }

    pub(crate) fn shard_of(&self, name: &[u8]) -> ShardId {
        self.pipeline.batcher.shard_of(name)
    }

    /// The parts through which a leader on this node proposes its own commands.
    pub(crate) fn for_leader(&mut self) -> (&mut Pipeline, &mut Publishes) {
        (&mut self.pipeline, &mut self.publishes)
    }
}
