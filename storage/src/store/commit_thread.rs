//! The commit thread. It takes all the requests that are waiting and commits them with one sync;
//! what arrives meanwhile is the next batch.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::thread::{JoinHandle, Thread};
use std::time::Instant;

use futures_channel::oneshot;

use crate::disk::{Disk, RetryingDisk};
use crate::error::StoreError;
use crate::request::{Reply, Request};
use crate::time;
use crate::time::{Clock, ClockReading, Timestamp};

/// What the commit thread runs: an [`Engine`](super::Engine), or a node of a cluster.
///
/// After an error it must be dropped. A request that it has not answered may or may not be stored.
pub trait Machine {
    /// Takes a request. [`Self::step`] follows a run of these.
    fn submit(&mut self, request: Request, now: Timestamp) -> Result<(), StoreError>;

    /// Does what is due at `time`, and returns when to call again if nothing wakes it first.
    fn step(&mut self, time: ClockReading) -> Result<Timestamp, StoreError>;

    /// Winds down, and returns whether that is done. If not, it is called again after a step.
    fn stop(&mut self, time: ClockReading) -> Result<bool, StoreError>;
}

/// A machine that has recovered its state, and where its clock resumes.
type Opened<M> = Result<(M, ClockReading), StoreError>;

/// A handle for submitting requests from any thread.
#[derive(Clone)]
pub struct Store {
    shared: Arc<Shared>,
    thread: Thread,
    clock: Clock,
}

/// Stops the store and learns how it ended.
pub struct CommitThread {
    store: Store,
    thread: JoinHandle<Result<(), StoreError>>,
}

struct Shared {
    requests: Mutex<Vec<Request>>,
    disk: Arc<RetryingDisk>,
    low_on_space: AtomicBool,
    stopping: AtomicBool,
    stopped: AtomicBool,
}

impl Store {
    /// Starts the thread, which calls `on_failure` if it has to stop.
    ///
    /// `open` recovers the stored state. It is given the date and the start of the clock's uptime,
    /// and returns where the clock resumes.
    pub fn start<M: Machine + Send + 'static>(
        disk: Box<dyn Disk>,
        open: impl FnOnce(Arc<dyn Disk>, Timestamp, Instant) -> Opened<M>,
        on_failure: impl FnOnce(&StoreError) + Send + 'static,
    ) -> Result<(Self, CommitThread), StoreError> {
        let disk = Arc::new(RetryingDisk::new(disk));
        let started = Instant::now();
        let (machine, time) = open(disk.clone(), time::wall(), started)?;
        disk.keep_trying();
        let clock = Clock::starting_at(started, time);
        let shared = Arc::new(Shared {
            requests: Mutex::default(),
            low_on_space: disk.is_low_on_space().into(),
            disk,
            stopping: false.into(),
            stopped: false.into(),
        });
        let (inner, inner_clock) = (shared.clone(), clock.clone());
        let commit = move || {
            let result = run(machine, &inner, &inner_clock).inspect_err(on_failure);
            inner.stopped.store(true, Ordering::SeqCst);
            inner.requests().clear();
            result
        };
        let thread = thread::Builder::new().name("keelmq-commit".into()).spawn(commit);
        let thread = thread.map_err(StoreError::Thread)?;
        let store = Self { shared, thread: thread.thread().clone(), clock };
        Ok((store.clone(), CommitThread { store, thread }))
    }

    /// Takes all of `requests`. Once the store has stopped they are dropped, with their replies.
    pub fn submit(&self, requests: &mut Vec<Request>) {
        let mut waiting = self.shared.requests();
        if self.shared.stopped.load(Ordering::SeqCst) {
            requests.clear();
        } else if waiting.is_empty() {
            std::mem::swap(&mut *waiting, requests);
            drop(waiting);
            self.thread.unpark();
        } else {
            waiting.append(requests);
        }
    }

    /// Submits one request and waits for its reply.
    pub async fn call<T>(
        &self,
        request: impl FnOnce(Reply<T>) -> Request,
    ) -> Result<T, StoreError> {
        let (reply, answer) = oneshot::channel();
        self.submit(&mut vec![request(reply)]);
        answer.await.map_err(|_| StoreError::Stopped)
    }

    /// Unparking this makes the machine take a step, for something other than a request.
    pub fn waker(&self) -> Thread {
        self.thread.clone()
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// Whether new messages must be refused, so that consumers have room to drain.
    #[inline]
    pub fn is_low_on_space(&self) -> bool {
        self.shared.low_on_space.load(Ordering::Relaxed) || self.shared.disk.is_failing()
    }

    pub fn is_committing(&self) -> bool {
        !self.shared.disk.is_failing() && !self.shared.stopped.load(Ordering::Relaxed)
    }
}

impl CommitThread {
    /// Makes the thread end at the next disk error rather than wait for the disk to recover.
    pub fn give_up_on_errors(&self) {
        self.store.shared.disk.stop_trying();
    }

    /// Commits what has been submitted, then ends the thread.
    pub fn stop(self) -> Result<(), StoreError> {
        self.give_up_on_errors();
        self.store.shared.stopping.store(true, Ordering::SeqCst);
        self.store.thread.unpark();
        self.thread.join().unwrap_or(Err(StoreError::Stopped))
    }
}

impl Shared {
    fn requests(&self) -> MutexGuard<'_, Vec<Request>> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn run(mut machine: impl Machine, shared: &Shared, clock: &Clock) -> Result<(), StoreError> {
    let mut requests = Vec::new();
    loop {
        let stopping = shared.stopping.load(Ordering::SeqCst);
        std::mem::swap(&mut *shared.requests(), &mut requests);
        let time = clock.read();
        requests.drain(..).try_for_each(|request| machine.submit(request, time.now))?;
        if stopping && machine.stop(time)? {
            return Ok(());
        }
        let wake_at = machine.step(time)?;
        shared.low_on_space.store(shared.disk.is_low_on_space(), Ordering::Relaxed);
        if wake_at > time.now {
            thread::park_timeout(wake_at.since(clock.now()));
        }
    }
}
