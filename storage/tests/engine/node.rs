//! A store with its disks and its clocks, which can fail and start again.

use std::sync::Arc;

use futures_channel::oneshot;
use keelmq_storage::StoreError;
use keelmq_storage::admin::{BacklogsReport, Finding, Inspection, SessionReport, Totals};
use keelmq_storage::disk::{Disk, DiskError, Durability, Family, FaultyDisk, Retry};
use keelmq_storage::ids::ShardId;
use keelmq_storage::journal::{Journal, Options, SimulatedFiles};
use keelmq_storage::message::Message;
use keelmq_storage::policy::{Declaration, Overflow, Quota};
use keelmq_storage::request::{Reply, Request, RetainedQuery};
use keelmq_storage::session::RetainedCursor;
use keelmq_storage::store::{Settings, Storage};
use keelmq_storage::time::{ClockReading, Timestamp};

use crate::routes::Routes;
use crate::running::Running;

pub struct Node {
    pub disk: Arc<FaultyDisk>,
    pub journal: Arc<SimulatedFiles>,
    pub settings: Settings,
    pub durability: Durability,
    pub routes: Routes,
    /// What the wall clock shows, in milliseconds.
    pub date: u64,
    engine: Option<Running>,
    starts: u64,
    start: ClockReading,
    now: Timestamp,
}

pub fn declaration(quota: Quota) -> Arc<Declaration> {
    Arc::new(Declaration { quota, ..Declaration::default() })
}

impl Node {
    pub fn new(shards: u8, quota: Quota) -> Self {
        let mut node = Self {
            disk: Arc::default(),
            journal: Arc::default(),
            starts: 0,
            settings: Settings { shards, workers: 1, lanes: 2, declaration: declaration(quota) },
            durability: Durability::Fsync,
            routes: Routes::default(),
            date: 1_800_000_000_000,
            engine: None,
            start: ClockReading::default(),
            now: Timestamp::default(),
        };
        node.boot().unwrap();
        node
    }

    /// Starts a new engine on whatever the disk holds.
    pub fn boot(&mut self) -> Result<(), StoreError> {
        (self.engine, self.routes) = (None, Routes::default());
        let (routes, date) = (self.routes.clone(), Timestamp(self.date));
        let (mut engine, start) =
            Running::open(self.storage()?, self.settings.clone(), routes, (date, self.starts))?;
        self.starts += 1;
        engine
            .client
            .set_rejects_when_full(self.settings.declaration.quota.overflow == Overflow::Reject);
        (self.engine, self.start, self.now) = (Some(engine), start, start.now);
        Ok(())
    }

    /// Opens the disks. The node must be down.
    pub fn storage(&self) -> Result<Storage, DiskError> {
        let (durability, bodies) = (self.durability, self.disk.bodies().clone());
        let options = Options { durability, capacity_bytes: 4 << 20, bodies, seed: 1 };
        let journal = Journal::open(self.journal.clone(), options)?;
        Ok(Storage::new(self.disk.clone(), journal, Retry::never()))
    }

    /// How many writes and syncs both disks have had.
    pub fn writes(&self) -> u64 {
        self.journal.writes() + self.disk.inner.writes()
    }

    pub fn declare(&mut self, quota: Quota) {
        if let Some(engine) = &mut self.engine {
            engine.store.declare(declaration(quota), oneshot::channel().0);
            engine.client.set_rejects_when_full(quota.overflow == Overflow::Reject);
        }
    }

    pub fn kill(&mut self) {
        self.engine = None;
    }

    pub fn stop(&mut self) {
        let time = self.reading();
        if let Some(engine) = self.engine.take() {
            self.survive(engine.stop(time));
        }
    }

    pub fn is_up(&self) -> bool {
        self.engine.is_some()
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Moves the clocks without letting the engine run.
    pub fn tick(&mut self, millis: u64) {
        self.now.0 += millis;
        self.date += millis;
    }

    /// A request to an engine that has failed is lost.
    pub fn submit(&mut self, request: Request) {
        if let Some(engine) = &mut self.engine {
            engine.client.submit(request, self.now);
        }
    }

    pub fn ask<T>(&mut self, request: impl FnOnce(Reply<T>) -> Request) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        self.submit(request(reply));
        answer
    }

    /// Makes at most one commit, and returns when the engine wants to run again.
    pub fn step(&mut self) -> Option<Timestamp> {
        let time = self.reading();
        let stepped = self.engine.as_mut()?.step(time);
        self.survive(stepped)
    }

    pub fn post_with_preemption(&mut self) {
        let time = self.reading();
        self.engine.as_mut().unwrap().post_with_preemption(time);
    }

    /// Does all that is due now, and returns when more will be.
    pub fn settle(&mut self) -> Option<Timestamp> {
        for _ in 0..10_000 {
            match self.step()? {
                wake_at if wake_at > self.now => return Some(wake_at),
                _ => {}
            }
        }
        panic!("the engine never comes to rest");
    }

    /// Lets time pass, running the engine whenever it asked to be.
    pub fn pass(&mut self, millis: u64) {
        let end = Timestamp(self.now.0 + millis);
        while let Some(wake_at) = self.settle().filter(|_| self.now < end) {
            self.tick(wake_at.min(end).0 - self.now.0);
        }
    }

    /// Steps until `answer` has come, and no further.
    pub fn wait<T>(&mut self, mut answer: oneshot::Receiver<T>) -> T {
        for _ in 0..50 {
            if let Ok(Some(answer)) = answer.try_recv() {
                return answer;
            }
            self.step();
        }
        panic!("a request was never answered");
    }

    pub fn call<T>(&mut self, request: impl FnOnce(Reply<T>) -> Request) -> T {
        let answer = self.ask(request);
        self.wait(answer)
    }

    pub fn totals(&mut self) -> Totals {
        self.call(Request::ReadTotals)
    }

    pub fn backlogs(&mut self) -> BacklogsReport {
        let mut all = BacklogsReport::default();
        for shard in ShardId::all(self.settings.shards) {
            match self.call(|reply| Request::Inspect(shard, Inspection::Backlogs.into(), reply)) {
                Finding::Backlogs(some) => all.add(some),
                other => panic!("{other:?} answers another question"),
            }
        }
        all
    }

    pub fn report(&mut self, client_id: &str) -> Option<SessionReport> {
        self.call(|reply| Request::ReadSession(client_id.into(), reply))
    }

    /// Every page of the retained messages that match `pattern`.
    pub fn retained(&mut self, pattern: &str) -> Vec<Message> {
        let (mut messages, mut next) = (Vec::new(), Some(RetainedCursor::default()));
        while let Some(cursor) = next {
            let query = RetainedQuery {
                pattern: pattern.into(),
                cursor,
                reader: None,
                skip: Default::default(),
            };
            let page = self.call(|reply| Request::ReadRetained(query.into(), reply));
            messages.extend(page.messages);
            next = page.next;
        }
        messages
    }

    /// The families that hold keys, other than the one that always does.
    pub fn families_in_use(&self) -> Vec<Family> {
        let in_use = |family: &Family| match family {
            Family::Log => self.engine.iter().any(|it| it.store.storage().journal.len_bytes() > 0),
            family => *family != Family::Meta && self.disk.inner.keys(*family) > 0,
        };
        Family::ALL.into_iter().filter(in_use).collect()
    }

    /// As the real clock reads: the wall time never falls behind the start.
    fn reading(&self) -> ClockReading {
        let floor = self.start.wall.after(self.now.since(self.start.now));
        ClockReading { now: self.now, wall: floor.max(Timestamp(self.date)) }
    }

    fn survive<T>(&mut self, result: Result<T, StoreError>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(StoreError::Disk(DiskError::Unavailable { .. })) => self.kill(),
            Err(error) => panic!("{error}"),
        }
        None
    }
}
