//! Drives the shards of a node: turns requests into commands, commits them together, applies them
//! and answers. It has no thread and is told the time, so a simulation can run it.

mod commit;
mod recovery;
mod request;
mod submit;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

pub use self::request::{
    Event, Host, Publish, Receipt, Reply, Request, RetainedPage, RetainedQuery, Ticket,
};
use crate::disk::{Disk, Durability};
use crate::log::Proposals;
use crate::shard::{Command, Effects, Shard};
use crate::{
    Connected, ConnectionId, Delivery, OtherUser, Quota, Reading, RouteChange, SessionReport,
    ShardId, StoreError, Timestamp, Totals,
};

/// How long a commit that nobody waits for may gather company.
const LINGER: Duration = Duration::from_millis(500);

/// A batch of this size commits at once, whoever waits.
const MAX_LINGERING_BYTES: usize = 128 << 10;

pub struct Engine<H> {
    disk: Arc<dyn Disk>,
    durability: Durability,
    lanes: Vec<Lane>,
    outside: Outside<H>,
    batch: Batch,
    /// The time of the last commit, or of the start.
    last_commit: Reading,
    now: Timestamp,
    next_upkeep: Timestamp,
    /// When all shards are checkpointed, however little has changed.
    next_checkpoint: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// From 1 to 64, and the same at every start.
    pub shards: u8,
    pub durability: Durability,
    pub quota: Quota,
}

/// A shard, and what is on its way into and out of it.
struct Lane {
    shard: Shard,
    proposals: Proposals,
    /// The last parcel of the outbox that has been forwarded.
    forwarded: u64,
    /// The last parcel forwarded to each shard, by index.
    forwarded_to: Vec<u64>,
}

/// The state of the next commit, other than its commands.
#[derive(Default)]
struct Batch {
    /// `None` while there is nothing to commit.
    due: Option<Timestamp>,
    bytes: usize,
    /// Answered after this commit.
    waiters: Vec<Waiter>,
    /// Answered once what this commit posts to outboxes has been forwarded too.
    thorough_waiters: Vec<Waiter>,
    /// The client ids with a retained update that this commit only posts to an outbox. What they
    /// publish after it takes the same way, so that their updates apply in order.
    detoured: HashSet<Box<[u8]>>,
    /// Proposed after this commit, which holds the forwards that they confirm.
    confirmations: Vec<(ShardId, u64)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Haste {
    Now,
    Linger,
}

enum Waiter {
    Receipt(Receipt),
    Released(ConnectionId, usize),
    Done(Reply<()>),
    Connect(ConnectReply, Box<Result<Connected, OtherUser>>),
    Retained(Box<RetainedQuery>, Reply<RetainedPage>),
    Session(String, Reply<Option<SessionReport>>),
    Totals(Reply<Totals>),
}

type ConnectReply = Reply<Result<Connected, OtherUser>>;

/// Carries out the effects of applied commands.
struct Outside<H> {
    host: H,
    connecting: HashMap<ConnectionId, ConnectReply>,
    connected: Vec<Waiter>,
}

impl<H: Host> Engine<H> {
    /// Does what is due at `time`, and returns when to call again if no request comes first.
    ///
    /// After an error the engine must be dropped: nothing it had not answered is known to be stored.
    pub fn step(&mut self, time: Reading) -> Result<Timestamp, StoreError> {
        self.now = time.now;
        self.upkeep(time)?;
        if self.batch.due.is_some_and(|due| due <= time.now) {
            self.commit(time)?;
        }
        self.outside.host.flush();
        let deadlines = self.lanes.iter().filter_map(|lane| lane.shard.deadline());
        Ok(deadlines.chain(self.batch.due).fold(self.next_upkeep, Timestamp::min))
    }

    /// Commits all that has been submitted and checkpoints it, so that the next start is quick.
    pub fn close(mut self, time: Reading) -> Result<(), StoreError> {
        self.settle(time)?;
        self.next_checkpoint = Some(time.now);
        self.commit(time)
    }

    pub fn host(&mut self) -> &mut H {
        &mut self.outside.host
    }

    fn settle(&mut self, time: Reading) -> Result<(), StoreError> {
        while self.batch.due.is_some() {
            self.commit(time)?;
        }
        Ok(())
    }

    #[inline]
    fn propose(&mut self, shard: ShardId, command: Command, haste: Haste) {
        self.batch.bytes += self.lanes[shard.index()].proposals.push(command);
        if haste == Haste::Now || self.batch.bytes >= MAX_LINGERING_BYTES {
            self.hurry();
        } else if self.batch.due.is_none() {
            self.batch.due = Some(self.now.after(LINGER));
        }
    }

    fn hurry(&mut self) {
        self.batch.due = Some(Timestamp::default());
    }

    fn shard(&self, id: ShardId) -> &Shard {
        &self.lanes[id.index()].shard
    }

    fn shard_of(&self, name: &str) -> &Shard {
        self.shard(ShardId::of(name.as_bytes(), self.lanes.len()))
    }

    fn shard_ids(&self) -> impl Iterator<Item = ShardId> + use<H> {
        (0..self.lanes.len() as u8).map(ShardId)
    }
}

impl<H: Host> Effects for Outside<H> {
    #[inline]
    fn deliver(&mut self, connection: ConnectionId, delivery: Delivery) {
        self.host.notify(connection, Event::Deliver(delivery));
    }

    fn connected(&mut self, connection: ConnectionId, outcome: Result<Connected, OtherUser>) {
        let reply = self.connecting.remove(&connection);
        self.connected.extend(reply.map(|reply| Waiter::Connect(reply, Box::new(outcome))));
    }

    fn deposed(&mut self, connection: ConnectionId) {
        self.host.notify(connection, Event::Deposed);
    }

    fn route(&mut self, change: RouteChange<'_>) {
        self.host.route(change);
    }
}
