//! A node's side of the store: turns its connections' requests into batches of commands for the
//! shards, and answers each request once the shards have done their part.
//!
//! The desk does not know where a shard is. Its owner carries [`Batch`]es and [`Errand`]s away and
//! brings [`Notice`]s back, within one process or across a cluster.

mod admission;
mod connect;
mod cut;
mod overflow;
mod publish;
mod read;
mod wait;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;

use self::admission::Line;
use self::connect::Connecting;
pub use self::connect::Reader;
pub use self::cut::Cut;
use self::overflow::OverflowLog;
pub use self::read::QueryId;
use self::read::Question;
pub use self::wait::Part;
pub(crate) use self::wait::Waiter;
use self::wait::{Join, Milestone};
use crate::log::Batch;
use crate::replica::Chore;
use crate::shard::{Command, SessionCommand};
use crate::{
    ConnectionId, Declaration, Declarer, Event, Host, Members, Message, Notice, Origin, Overflow,
    Query, Relay, Request, SessionKey, ShardId, ShardSet, Tenure, Timestamp,
};

/// How long a commit that nobody waits for may gather company.
const LINGER: Duration = Duration::from_millis(500);

/// In a cluster the desk cannot see whether a queue waits for an acknowledgement.
const CLUSTER_LINGER: Duration = Duration::from_millis(2);

/// Commands of this weight go out at once, whoever waits.
const MAX_LINGERING_BYTES: usize = 128 << 10;

/// A batch takes no further command at this weight.
const MAX_BATCH_BYTES: usize = 1 << 20;

/// With this many flushes waiting, a further one is not worth keeping for a shard that is down.
const MAX_FLUSHES: usize = 1024;

pub struct Desk {
    origin: Origin,
    now: Timestamp,
    declarer: Declarer,
    /// What this node's config wants done when a queue is full.
    overflow: Overflow,
    pub(crate) overflows: OverflowLog,
    lanes: Vec<Lane>,
    /// The batches that have not been taken.
    sealed: Vec<Batch>,
    /// When the commands in the lanes must go out. `None` while there are none.
    due: Option<Timestamp>,
    lingering_bytes: usize,
    errands: VecDeque<Errand>,
    joins: Slab<Join>,
    line: Line,
    connecting: BTreeMap<ConnectionId, Connecting>,
    /// Only in a cluster, where a shard's next leader has to be told.
    readers: HashMap<ConnectionId, Reader>,
    questions: BTreeMap<QueryId, Question>,
    last_question: QueryId,
    last_cut: Cut,
    /// How many of [`Request::FlushRetained`] are unanswered.
    flushes: usize,
    /// The client ids with a retained update in an outbox, and the batch that posted it.
    detours: HashMap<Box<[u8]>, (ShardId, u64)>,
}

/// The way to one shard. Its batches are numbered from 1.
#[derive(Default)]
struct Lane {
    commands: Vec<Command>,
    bytes: usize,
    sealed: u64,
    applied: Milestone,
    /// Applied, and what that posted to the outbox is in all its targets.
    settled: Milestone,
    /// The last batch with a retained update.
    last_retained: u64,
}

/// What the desk asks of its owner, other than to carry batches.
#[derive(Debug)]
pub enum Errand {
    /// Put [`Desk::query`] to the shard's leader.
    Ask(ShardId, QueryId),
    /// Tell this shard's replica that what it proposed is done.
    Done(ShardId, Chore),
    /// Bring a message to the connections of a node.
    Relay(Message, Relay, Part),
    /// See that all nodes hold the routes that this one has made.
    Announce(Part),
    /// Call [`Desk::flush_retained`] on all other nodes.
    FlushPeers(ShardSet, Part),
    /// The answer to [`Desk::flush_retained`].
    Flushed(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Haste {
    Now,
    Linger,
}

impl Desk {
    pub fn new(origin: Origin, shards: u8) -> Self {
        Self {
            origin,
            now: Timestamp::default(),
            declarer: Declarer::default(),
            overflow: Overflow::DropOldest,
            overflows: OverflowLog::default(),
            lanes: (0..shards).map(|_| Lane::default()).collect(),
            sealed: Vec::new(),
            due: None,
            lingering_bytes: 0,
            errands: VecDeque::new(),
            joins: Slab::new(),
            line: Line::default(),
            connecting: BTreeMap::new(),
            readers: HashMap::default(),
            questions: BTreeMap::new(),
            last_question: QueryId::default(),
            last_cut: Cut::default(),
            flushes: 0,
            detours: HashMap::default(),
        }
    }

    #[inline]
    pub fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    #[inline]
    pub fn submit(&mut self, request: Request, host: &mut impl Host) {
        if self.must_stand_in_line(&request) {
            self.stand_in_line(request, host);
        } else {
            self.carry_out(request, host);
        }
    }

    #[inline]
    fn carry_out(&mut self, request: Request, host: &mut impl Host) {
        match request {
            Request::Publish(publish) => self.publish(publish, host),
            Request::Complete(tenure, packet_id, receipt) => {
                self.propose_for(
                    tenure,
                    SessionCommand::Complete(packet_id),
                    Waiter::Receipt(receipt),
                );
            }
            Request::Progress(tenure, progress) => {
                let (released, command) =
                    (progress.released.len(), SessionCommand::Progress(*progress));
                if released > 0 {
                    self.propose_for(
                        tenure,
                        command,
                        Waiter::Released(tenure.connection, released),
                    );
                } else {
                    self.propose(
                        tenure.session.shard,
                        Command::Session(tenure, command),
                        Haste::Linger,
                    );
                }
            }
            Request::Connect(connect, reply) => self.connect(connect, reply),
            Request::Change(tenure, change, reply) => self.change(tenure, change, reply, host),
            Request::Announce(reply) => {
                let part = self.begin(Waiter::Done(reply));
                self.errands.push_back(Errand::Announce(part));
            }
            Request::FlushRetained(reader, reply) => {
                let queues = reader.iter().map(|tenure| tenure.session.shard).collect();
                self.flushes += 1;
                let part = self.begin(Waiter::Flush(reply));
                self.await_retained_everywhere(queues, part);
                self.finish(part, host);
            }
            Request::ReadRetained(query, reply) => self.read_retained(*query, reply, host),
            Request::ReadSession(client_id, reply) => self.read_session(client_id, reply, host),
            Request::ReadTotals(reply) => self.read_totals(reply, host),
            Request::Inspect(shard, inspection, reply) => {
                self.inspect(shard, inspection, reply, host)
            }
            Request::Intervene(key, how, reply) => {
                self.propose_then(key.shard, Command::Intervene(key.id, how), Waiter::Done(reply));
            }
            Request::Declare(declaration, reply) => {
                let part = self.begin(Waiter::Done(reply));
                self.declare(self.declarer.clone(), &declaration, |_, _| false);
                self.shard_ids().for_each(|it| self.await_applied(it, self.latest_batch(it), part));
                self.finish(part, host);
            }
            Request::Cut(reply) => self.begin_cut(reply, host),
            Request::ReadSnapshot(shard, cut, from, reply) => {
                self.read_snapshot(shard, Query::Snapshot(cut, from), reply, host);
            }
            Request::DeleteBacklog(key, reply) => {
                self.propose_then(key.shard, Command::DeleteBacklog(key.id), Waiter::Done(reply));
            }
            Request::CancelDelayed(id, reply) => {
                self.propose_then(id.shard, Command::CancelDelayed(id), Waiter::Done(reply));
            }
            Request::SetAside(tenure, list) => {
                let command = Command::Session(tenure, SessionCommand::SetAside(list));
                self.propose(tenure.session.shard, command, Haste::Now);
            }
            Request::SetAsideIncoming(tenure, it, receipt) => {
                let command = SessionCommand::SetAsideIncoming(it);
                self.propose_for(tenure, command, Waiter::Receipt(receipt));
            }
        }
    }

    /// Takes what a shard's leader has to say.
    #[inline]
    pub fn hear(&mut self, shard: ShardId, notice: Notice, host: &mut impl Host) {
        match notice {
            Notice::Deliver(connection, delivery) => self.deliver(connection, delivery, host),
            Notice::Connected(connection, welcome) => self.on_connected(connection, *welcome, host),
            Notice::Retry(connection) => self.connect_again(connection),
            Notice::Evict(connection) => host.notify(connection, Event::Evicted),
            Notice::Deposed(connection) => host.notify(connection, Event::Deposed),
            Notice::Overdue(connection) => host.notify(connection, Event::Overdue),
            Notice::Resumed(applied) => {
                self.on_applied(shard, applied, host);
                self.on_resumed(shard, applied);
            }
            Notice::Applied(batch) => self.on_applied(shard, batch, host),
            Notice::Settled(batch) => self.on_settled(shard, batch, host),
            Notice::Answer(id, answer) => self.on_answer(id, *answer, host),
            Notice::Cut(cut) => self.pass_on(cut),
            Notice::Refuse(inlets) => host.refuse(shard, inlets),
        }
    }

    /// Tells every shard which origins are left. From here on they take nothing from the others.
    pub fn fence(&mut self, members: &Members) {
        for shard in self.shard_ids() {
            self.propose(shard, Command::Members(Box::new(members.clone())), Haste::Now);
        }
    }

    /// When [`Self::take_batches`] has to be called.
    #[inline]
    pub fn due(&self) -> Option<Timestamp> {
        self.due
    }

    pub fn take_batches(&mut self) -> Vec<Batch> {
        (self.due, self.lingering_bytes) = (None, 0);
        self.shard_ids().for_each(|shard| self.seal(shard));
        std::mem::take(&mut self.sealed)
    }

    #[inline]
    pub fn take_errand(&mut self) -> Option<Errand> {
        self.errands.pop_front()
    }

    /// Whether all that was proposed has been applied, and every request is answered.
    pub fn is_idle(&self) -> bool {
        self.joins.is_empty() && self.lanes.iter().all(|it| it.applied.batch == it.latest())
    }

    /// The last batch that has a command for `shard`, sealed or not.
    pub fn latest_batch(&self, shard: ShardId) -> u64 {
        self.lanes[shard.index()].latest()
    }

    pub fn applied_batch(&self, shard: ShardId) -> u64 {
        self.lanes[shard.index()].applied.batch
    }

    pub fn settled_batch(&self, shard: ShardId) -> u64 {
        self.lanes[shard.index()].settled.batch
    }

    /// The shards without which `request` has no answer, if it can be given up without harm.
    pub fn needed_by(&self, request: &Request) -> ShardSet {
        let name = match request {
            Request::Connect(connect, _) => &*connect.client_id,
            Request::ReadSession(client_id, _) => client_id,
            Request::ReadRetained(query, _) if read::is_literal(&query.pattern) => &query.pattern,
            Request::ReadSnapshot(shard, ..) => return [*shard].into_iter().collect(),
            Request::ReadRetained(..) | Request::ReadTotals(_) | Request::Cut(_) => {
                return self.shard_ids().collect();
            }
            Request::FlushRetained(..) => {
                // What the other nodes and the outboxes wait for cannot be seen from here.
                let is_awaited = |shard: &ShardId| {
                    self.settled_batch(*shard) < self.lanes[shard.index()].last_retained
                        || self.flushes >= MAX_FLUSHES
                };
                return self.shard_ids().filter(is_awaited).collect();
            }
            Request::CancelDelayed(id, _) => return [id.shard].into_iter().collect(),
            Request::Inspect(shard, ..)
            | Request::Intervene(SessionKey { shard, .. }, ..)
            | Request::DeleteBacklog(SessionKey { shard, .. }, _) => {
                return [*shard].into_iter().collect();
            }
            _ => return ShardSet::default(),
        };
        [self.shard_of(name.as_bytes())].into_iter().collect()
    }

    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Who this node was in its last declaration.
    pub fn declarer(&self) -> &Declarer {
        &self.declarer
    }

    /// Gives each shard its part of this node's config, unless it `is_known` there.
    pub fn declare(
        &mut self,
        declarer: Declarer,
        declaration: &Declaration,
        is_known: impl Fn(ShardId, &Declaration) -> bool,
    ) {
        for shard in self.shard_ids() {
            let part = Box::new(declaration.of_shard(shard, self.shards()));
            if !is_known(shard, &part) {
                self.propose(shard, Command::Declare(Box::new(declarer.clone()), part), Haste::Now);
            }
        }
        (self.declarer, self.overflow) = (declarer, declaration.quota.overflow);
    }

    pub(crate) fn shards(&self) -> usize {
        self.lanes.len()
    }

    #[inline(always)]
    pub(crate) fn propose(&mut self, shard: ShardId, command: Command, haste: Haste) {
        if self.lanes[shard.index()].bytes >= MAX_BATCH_BYTES {
            self.seal(shard);
        }
        let lane = &mut self.lanes[shard.index()];
        let weight = lane.commands.push_mut(command).weight();
        lane.bytes += weight;
        self.lingering_bytes += weight;
        if haste == Haste::Now || self.lingering_bytes >= MAX_LINGERING_BYTES {
            self.hurry();
        } else if self.due.is_none() {
            self.due = Some(self.now.after(if self.is_alone() { LINGER } else { CLUSTER_LINGER }));
        }
    }

    /// Proposes a command of a session, and answers `waiter` once it is applied.
    #[inline]
    fn propose_for(&mut self, tenure: Tenure, command: SessionCommand, waiter: Waiter) {
        self.propose_then(tenure.session.shard, Command::Session(tenure, command), waiter);
    }

    #[inline]
    pub(crate) fn propose_then(&mut self, shard: ShardId, command: Command, waiter: Waiter) {
        self.propose(shard, command, Haste::Now);
        let (part, lane) = (self.begin(waiter), &mut self.lanes[shard.index()]);
        lane.applied.expect(lane.latest(), part);
    }

    #[inline]
    pub(crate) fn hurry(&mut self) {
        self.due = Some(Timestamp::default());
    }

    fn seal(&mut self, shard: ShardId) {
        let lane = &mut self.lanes[shard.index()];
        if !lane.commands.is_empty() {
            lane.sealed += 1;
            // The next batch is likely to be about as long.
            let next = Vec::with_capacity(lane.commands.len().min(1024) + 1);
            let (commands, bytes) = (std::mem::replace(&mut lane.commands, next), lane.bytes);
            self.sealed.push(Batch { shard, number: lane.sealed, commands, bytes });
            lane.bytes = 0;
        }
    }

    #[inline]
    fn is_alone(&self) -> bool {
        self.origin == Origin::ALONE
    }

    pub(crate) fn shard_of(&self, name: &[u8]) -> ShardId {
        ShardId::of(name, self.lanes.len())
    }

    fn shard_ids(&self) -> impl Iterator<Item = ShardId> + use<> {
        ShardId::all(self.lanes.len() as u8)
    }
}

impl Lane {
    #[inline]
    fn latest(&self) -> u64 {
        self.sealed + u64::from(!self.commands.is_empty())
    }
}
