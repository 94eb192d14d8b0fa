//! A broker's process: its control thread, its commit thread and its workers, and when each runs.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keelmq_cluster::{ClusterError, Moment, Order, Plane, Seeds, Status};
use keelmq_session::bridge::Bridge;
use keelmq_session::host::{ClusterHost, StoreHost};
use keelmq_session::shared::{self, Shared};
use keelmq_session::time::{Now, Uptime};
use keelmq_session::worker::Worker;
use keelmq_session::{link, operator};
use keelmq_storage::disk::Disk;
use keelmq_storage::request::Request;
use keelmq_storage::store::Engine;
use keelmq_storage::time::{ClockReading, Timestamp};

use super::host::{Recording, StoredRoutes};
use super::login::PasswordCheck;
use super::observer::Observer;
use super::planes::Planes;
use super::setup::{Role, Setup};
use super::shell::{Environment, SimulatedShell};
use super::store::{Clock, Store};
use super::worker::{Dial, WorkerThread};
use crate::history::History;
use crate::network::Transmitter;
use crate::socket::Socket;
use crate::time::Time;

/// The indexes of the threads. The workers follow these two.
const CONTROL: usize = 0;
const COMMIT: usize = 1;
const FIRST_WORKER: usize = 2;

/// How long a shutdown waits for connections to end.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

/// How often a draining worker sends a client away.
const DRAIN_INTERVAL: Duration = Duration::from_millis(50);

pub struct Process {
    pub shared: Arc<Shared>,
    /// `None` unless it has a bridge.
    pub bridge: Option<Arc<link::Status>>,
    pub(super) started: Time,
    setup: Setup,
    store: Store,
    clock: Clock,
    environment: Rc<Environment>,
    /// A worker that has stopped is `None`.
    workers: Vec<Option<WorkerThread>>,
    observer: Observer,
    routes: StoredRoutes,
    /// By thread.
    schedule: Vec<Slot>,
    phase: Phase,
}

/// The threads, for a fault that holds some of them up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thread {
    Control,
    Commit,
    /// All the workers.
    Workers,
    /// The worker with this index, counted round.
    Worker(usize),
}

#[derive(Clone, Copy)]
struct Slot {
    wake_at: Time,
    held_until: Time,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// After SIGTERM. The workers stop by this time, and then the store.
    Stopping(Uptime),
    Stopped,
}

impl Thread {
    pub const ALL: [Self; 3] = [Self::Control, Self::Commit, Self::Workers];
}

impl Process {
    pub(super) fn start(
        setup: &Setup,
        disk: Arc<dyn Disk>,
        cluster: (Seeds, Transmitter),
        (now, date): (Time, Timestamp),
        rng: &mut Rng,
    ) -> Result<Self, ClusterError> {
        let (policy, plan, count) =
            (setup.policy(), setup.bridge().map(Arc::new), setup.layout.workers);
        let (name, is_clustered) = (setup.index.to_string(), setup.role == Role::Member);
        let layout =
            shared::Layout { name, workers: count, is_clustered, has_bridges: plan.is_some() };
        let (shared, routes) =
            (Shared::new(layout, policy.access.clone()), StoredRoutes::default());
        let (store, start) = if is_clustered {
            let host =
                Recording { host: ClusterHost::new(shared.clone(), || ()), routes: routes.clone() };
            let (planes, start) =
                Planes::open(setup.cluster(), disk.clone(), host, cluster, date, rng)?;
            (Store::Clustered(planes.into()), start)
        } else {
            shared.service.set_broker_id(&shared.name);
            let host = Recording { host: StoreHost::new(shared.clone()), routes: routes.clone() };
            let (engine, start) = Engine::open(disk.clone(), setup.store(), host, date)?;
            (Store::Lone(engine.into()), start)
        };
        let environment = Rc::new(Environment::new(disk));
        let status = plan.as_ref().map(|plan| Arc::new(link::Status::new(plan, Uptime::ZERO)));
        let mut bridge = plan.zip(status.clone()).map(|(plan, status)| Bridge::new(plan, status));
        let workers = (0..count).map(|index| {
            let shell = SimulatedShell { environment: environment.clone(), rng: rng.fork() };
            let worker = Worker::new(index, shared.clone(), policy.clone(), Box::new(shell));
            Some(WorkerThread::new(worker, bridge.take()))
        });
        Ok(Self {
            workers: workers.collect(),
            shared,
            bridge: status,
            started: now,
            setup: setup.clone(),
            store,
            clock: Clock::starting_at(start),
            environment,
            observer: Observer::default(),
            routes,
            schedule: vec![Slot { wake_at: now, held_until: now }; FIRST_WORKER + count],
            phase: Phase::Running,
        })
    }

    /// Submits a request as the admin API does.
    pub fn submit(&mut self, request: Request) {
        self.environment.requests.borrow_mut().push(request);
        self.wake(COMMIT, 0);
    }

    /// Gives the cluster an operator's order.
    pub fn order(&mut self, order: Order) {
        self.store.planes_mut().into_iter().for_each(|it| it.control.order(0, order.clone()));
        self.wake(CONTROL, 0);
    }

    /// Its routes to the shards.
    pub fn stored_routes(&self) -> BTreeMap<String, String> {
        self.routes.borrow().clone()
    }

    /// Gives a new connection to a random worker. `connection` is its index in the history.
    pub(crate) fn accept(
        &mut self,
        socket: Socket,
        connection: Option<usize>,
        now: Uptime,
        rng: &mut Rng,
    ) {
        let verifier = Box::new(PasswordCheck::new(self.setup.has_users(), rng.u8(..6)));
        let (index, is_running) = (rng.usize(..self.workers.len()), self.is_running());
        if let Some(thread) = self.workers[index].as_mut().filter(|_| is_running) {
            thread.accept(socket, verifier, connection, now);
        }
    }

    pub(crate) fn receive(&mut self, frame: Vec<u8>, now: Time) {
        if let Some((planes, plane)) = self.store.planes_mut().zip(Plane::of(&frame)) {
            planes.receive(plane, frame);
            self.wake(if plane == Plane::Control { CONTROL } else { COMMIT }, now);
        }
    }

    pub(crate) fn take_dial(&mut self) -> Option<Dial> {
        self.workers.iter_mut().flatten().find_map(|thread| thread.dial.take())
    }

    /// Schedules the workers that something has woken.
    pub(crate) fn notice_wake_ups(&mut self, now: Time, rng: &mut Rng) {
        for (thread, slot) in self.workers.iter().zip(&mut self.schedule[FIRST_WORKER..]) {
            if thread.as_ref().is_some_and(WorkerThread::take_wake_up) {
                slot.wake_at = slot.wake_at.min(now + rng.u64(1..500));
            }
        }
    }

    /// When a thread runs next, and its index.
    pub(crate) fn next_turn(&self) -> (Time, usize) {
        let times = self.schedule.iter().map(|slot| slot.wake_at.max(slot.held_until));
        times.zip(0..).min().unwrap_or((Time::MAX, 0))
    }

    pub(crate) fn is_worker(thread: usize) -> bool {
        thread >= FIRST_WORKER
    }

    /// Returns how long the thread waits if nothing wakes it.
    pub(super) fn run(
        &mut self,
        thread: usize,
        uptime: Uptime,
        date: Timestamp,
        history: &mut History,
        rng: &mut Rng,
    ) -> Result<Option<Duration>, ClusterError> {
        self.schedule[thread].wake_at = Time::MAX;
        let time = self.clock.read(uptime, date);
        match thread {
            CONTROL => self.run_control(time.now, uptime),
            COMMIT => self.run_commit(time, uptime, history),
            _ => Ok(self.run_worker(thread - FIRST_WORKER, time, uptime, rng)),
        }
    }

    pub(super) fn terminate(&mut self, now: Uptime) {
        if self.is_running() {
            self.phase = Phase::Stopping(now + SHUTDOWN_GRACE);
            self.workers.iter_mut().flatten().for_each(|thread| thread.worker.begin_shutdown());
            self.wake_workers();
        }
    }

    pub(super) fn wake(&mut self, thread: usize, at: Time) {
        self.schedule[thread].wake_at = self.schedule[thread].wake_at.min(at);
    }

    pub(super) fn hold(&mut self, threads: &[Thread], until: Time) {
        let workers = self.workers.len();
        let indexes = threads.iter().flat_map(|thread| match thread {
            Thread::Control => CONTROL..CONTROL + 1,
            Thread::Commit => COMMIT..COMMIT + 1,
            Thread::Workers => FIRST_WORKER..FIRST_WORKER + workers,
            Thread::Worker(index) => {
                FIRST_WORKER + index % workers..FIRST_WORKER + index % workers + 1
            }
        });
        indexes.for_each(|index| self.hold_one(index, until));
    }

    pub(super) fn hold_one(&mut self, thread: usize, until: Time) {
        self.schedule[thread].held_until = until;
    }

    pub(super) fn is_running(&self) -> bool {
        self.phase == Phase::Running
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.phase == Phase::Stopped
    }

    pub(super) fn clock_offset(&self) -> i64 {
        self.clock.offset
    }

    pub(super) fn status(&self, now: Uptime) -> Option<Status> {
        Some(self.store.planes()?.control.status(now))
    }

    fn run_control(
        &mut self,
        time: Timestamp,
        uptime: Uptime,
    ) -> Result<Option<Duration>, ClusterError> {
        let Some(planes) = self.store.planes_mut() else { return Ok(None) };
        let (wake_at, new_time) = planes.step_control(Moment { uptime, time })?;
        new_time.into_iter().for_each(|time| self.clock.set(time, uptime));
        if planes.has_stopped(uptime) {
            self.phase = Phase::Stopped;
        }
        if planes.is_view_new {
            self.wake(COMMIT, 0);
        }
        Ok(Some(wake_at.saturating_sub(uptime)))
    }

    fn run_commit(
        &mut self,
        time: ClockReading,
        uptime: Uptime,
        history: &mut History,
    ) -> Result<Option<Duration>, ClusterError> {
        if self.store.planes().is_some_and(|planes| planes.data_stopped_at.is_some()) {
            return Ok(None);
        }
        if self.setup.role != Role::Upstream {
            history.note_clock(time.now);
        }
        for mut request in self.environment.requests.take() {
            self.observer.intercept(&mut request, time.now);
            self.store.submit(request, time.now)?;
        }
        let was_draining = self.shared.service.is_draining();
        let wait = self.store.step(time, uptime, self.workers.iter().all(Option::is_none))?;
        self.observer.forward(time.now, history);
        if self.shared.service.is_draining() && !was_draining {
            history.note_drain(self.setup.index);
            self.wake_workers();
        }
        match (wait, self.store.planes()) {
            (None, None) => self.phase = Phase::Stopped,
            (None, Some(_)) => self.wake(CONTROL, 0),
            (Some(_), _) => {}
        }
        Ok(wait)
    }

    fn run_worker(
        &mut self,
        index: usize,
        time: ClockReading,
        uptime: Uptime,
        rng: &mut Rng,
    ) -> Option<Duration> {
        let thread = self.workers[index].as_mut()?;
        let lag = self.store.planes().map_or(Duration::ZERO, |planes| planes.control.clock_lag());
        self.environment.time_with_lag.set(time.now.after(lag));
        self.environment.date.set(time.wall);
        let mut deadline = thread.run(Now { uptime, timestamp: time.now }, &mut self.observer, rng);
        let mut wake_by = |at: Uptime| deadline = Some(deadline.map_or(at, |other| other.min(at)));
        let service = &self.shared.service;
        if thread.bridge.as_ref().is_some_and(|it| it.endpoint.has_queue())
            && !service.have_bridges_started()
        {
            service.set_bridges_started();
        }
        if service.is_draining() {
            operator::send_away(&mut thread.worker, 1);
            wake_by(uptime + DRAIN_INTERVAL);
        }
        if let Phase::Stopping(by) = self.phase {
            wake_by(by);
            if by <= uptime || !thread.worker.has_connections() {
                thread.worker.finish_shutdown();
                self.workers[index] = None;
                self.wake(COMMIT, 0);
            }
        }
        if !self.environment.requests.borrow().is_empty() {
            self.wake(COMMIT, 0);
        }
        deadline.map(|deadline| deadline.saturating_sub(uptime))
    }

    fn wake_workers(&mut self) {
        (FIRST_WORKER..self.schedule.len()).for_each(|thread| self.wake(thread, 0));
    }
}
