//! Gives each lane and each writer a thread, and stops them in order.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::handle::Store;
use crate::error::StoreError;
use crate::lane::{self, Lane, Replication};

/// Stops the store and learns how it ended.
pub struct StoreThreads {
    supervisor: Arc<Supervisor>,
    /// `None` once the lanes have stopped.
    stop_lanes: Option<Box<dyn FnOnce() + Send + Sync>>,
    writers: Vec<Running<()>>,
}

struct Supervisor {
    store: Store,
    /// The first error of any thread. The others only follow from it.
    failure: Mutex<Option<StoreError>>,
    on_failure: Box<dyn Fn() + Send + Sync>,
}

/// A thread, which hands its state back when it stops, unless it has failed.
struct Running<T> {
    is_stopping: Arc<AtomicBool>,
    thread: JoinHandle<Option<T>>,
}

/// When a thread began the step that it is in.
#[derive(Default)]
pub(super) struct StepTimer(Mutex<Option<Instant>>);

struct Unpark(Thread);

impl StoreThreads {
    /// From here on a disk that fails is waited for. `on_failure` is called if the store cannot go on.
    pub fn start<R: Replication + Send + 'static>(
        store: &Store,
        lanes: Vec<Lane<R>>,
        on_failure: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, StoreError> {
        let on_failure = Box::new(on_failure);
        let supervisor =
            Arc::new(Supervisor { store: store.clone(), failure: None.into(), on_failure });
        store.storage().retry.keep_trying();
        let (mut running, mut writers) = (Vec::new(), Vec::new());
        let started = supervisor.spawn_all(lanes, &mut running, &mut writers);
        let finisher = supervisor.clone();
        let stop_lanes = Box::new(move || finisher.stop_lanes(running));
        let threads = Self { supervisor, stop_lanes: Some(stop_lanes), writers };
        match started {
            Ok(()) => Ok(threads),
            Err(error) => threads.stop().and(Err(error)),
        }
    }

    /// Makes the threads end at the next disk error rather than wait for the disk to recover.
    pub fn give_up_on_errors(&self) {
        self.supervisor.store.storage().retry.stop_trying();
    }

    /// Commits what has been submitted, and checkpoints it, so that the next start is quick.
    pub fn stop_lanes(&mut self) {
        self.give_up_on_errors();
        self.stop_lanes.take().into_iter().for_each(|stop| stop());
    }

    /// Stops the lanes, seals the journal and ends all threads.
    pub fn stop(mut self) -> Result<(), StoreError> {
        self.stop_lanes();
        self.writers.into_iter().for_each(|writer| _ = writer.stop());
        let Supervisor { store, failure, .. } = &*self.supervisor;
        let failure = failure.lock().unwrap_or_else(PoisonError::into_inner).take();
        let closed = failure.map_or_else(|| store.storage().close(), Err);
        store.halt();
        store.storage().journal.discard();
        closed
    }
}

impl Supervisor {
    fn spawn_all<R: Replication + Send + 'static>(
        self: &Arc<Self>,
        lanes: Vec<Lane<R>>,
        running: &mut Vec<Running<Lane<R>>>,
        writers: &mut Vec<Running<()>>,
    ) -> Result<(), StoreError> {
        let journal = |(): &mut (), store: &Store| {
            let [timer, _] = store.writer_steps();
            let wake_at = timer.time(|| store.storage().journal.step(store.clock().now()))?;
            Ok(wake_at.map(|at| at.since(store.clock().now())))
        };
        let set_waker =
            |(): &mut (), store: &Store, it: &Waker| store.storage().journal.set_waker(it);
        writers.push(self.spawn("keelmq-journal".into(), (), set_waker, journal)?);

        let checkpoints = |(): &mut (), store: &Store| {
            let [_, timer] = store.writer_steps();
            Ok(timer.time(|| store.storage().checkpoints.step())?.then_some(Duration::ZERO))
        };
        let set_waker =
            |(): &mut (), store: &Store, it: &Waker| store.storage().checkpoints.set_waker(it);
        writers.push(self.spawn("keelmq-checkpoint".into(), (), set_waker, checkpoints)?);

        for (index, lane) in lanes.into_iter().enumerate() {
            let step = |lane: &mut Lane<R>, store: &Store| {
                lane.step(store.clock().read(), store.clock().uptime()).map(Some)
            };
            let set_waker = |lane: &mut Lane<R>, _: &Store, waker: &Waker| lane.set_waker(waker);
            running.push(self.spawn(format!("keelmq-lane-{index}"), lane, set_waker, step)?);
        }
        Ok(())
    }

    /// `step` returns how long to wait if nothing wakes the thread.
    fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        name: String,
        mut state: T,
        set_waker: fn(&mut T, &Store, &Waker),
        step: fn(&mut T, &Store) -> Result<Option<Duration>, StoreError>,
    ) -> Result<Running<T>, StoreError> {
        let (this, is_stopping) = (self.clone(), Arc::new(AtomicBool::new(false)));
        let must_stop = is_stopping.clone();
        let run = move || {
            set_waker(&mut state, &this.store, &Arc::new(Unpark(thread::current())).into());
            while !must_stop.load(Ordering::Acquire) {
                match step(&mut state, &this.store).map_err(|error| this.fail(error)).ok()? {
                    Some(Duration::ZERO) => {}
                    Some(wait) => thread::park_timeout(wait),
                    None => thread::park(),
                }
            }
            Some(state)
        };
        let thread = thread::Builder::new().name(name).spawn(run).map_err(StoreError::Thread)?;
        Ok(Running { is_stopping, thread })
    }

    fn stop_lanes<R: Replication>(&self, running: Vec<Running<Lane<R>>>) {
        let lanes = Vec::from_iter(running.into_iter().map(Running::stop));
        let clock = self.store.clock();
        match lanes.into_iter().collect::<Option<Vec<_>>>() {
            Some(mut lanes) if lanes.len() == self.store.lanes() => {
                lane::wind_down(&mut lanes, clock.read(), clock.uptime())
                    .unwrap_or_else(|error| self.fail(error));
            }
            _ => self.fail(StoreError::Stopped),
        }
    }

    fn fail(&self, error: StoreError) {
        let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        if matches!(*failure, None | Some(StoreError::Stopped)) {
            *failure = Some(error);
        }
        drop(failure);
        self.store.halt();
        (self.on_failure)();
    }
}

impl<T> Running<T> {
    fn stop(self) -> Option<T> {
        self.is_stopping.store(true, Ordering::Release);
        self.thread.thread().unpark();
        self.thread.join().ok()?
    }
}

impl StepTimer {
    pub(super) fn elapsed(&self) -> Duration {
        let began = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        began.map_or(Duration::ZERO, |it| it.elapsed())
    }

    fn time<T>(&self, step: impl FnOnce() -> T) -> T {
        let set = |began| *self.0.lock().unwrap_or_else(PoisonError::into_inner) = began;
        set(Some(Instant::now()));
        let outcome = step();
        set(None);
        outcome
    }
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.unpark();
    }
}
