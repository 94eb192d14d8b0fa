//! A lone node's store with one worker, whose parts take turns on this thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::Duration;

use keelmq_storage::StoreError;
use keelmq_storage::lane::{Lane, Solo, wind_down};
use keelmq_storage::request::Events;
use keelmq_storage::store::{Settings, Storage, Store, StoreClient};
use keelmq_storage::time::{ClockReading, Timestamp};

use crate::routes::Routes;

pub struct Running {
    pub store: Store,
    pub client: StoreClient,
    lanes: Vec<Lane<Solo>>,
    routes: Routes,
    is_woken: Arc<Flag>,
}

#[derive(Default)]
struct Flag(AtomicBool);

/// A lane that takes the core as soon as it is woken.
struct Preempting {
    lane: Mutex<Option<Lane<Solo>>>,
    time: ClockReading,
}

impl Running {
    pub fn open(
        storage: Storage,
        settings: Settings,
        routes: Routes,
        (date, seed): (Timestamp, u64),
    ) -> Result<(Self, ClockReading), StoreError> {
        let (store, mut lanes, start) =
            Solo::open(storage, settings, Arc::new(routes.clone()), date, seed)?;
        let is_woken = Arc::<Flag>::default();
        lanes.iter_mut().for_each(|lane| lane.set_waker(&Waker::from(is_woken.clone())));
        Ok((
            Self { client: StoreClient::new(&store, 0, !seed), store, lanes, routes, is_woken },
            start,
        ))
    }

    /// Gives each part one turn, so there is at most one write of the journal. Returns when to call
    /// again.
    pub fn step(&mut self, time: ClockReading) -> Result<Timestamp, StoreError> {
        self.client.post();
        self.is_woken.0.store(false, Ordering::Relaxed);
        let (storage, mut wait) = (self.store.storage().clone(), Duration::MAX);
        for lane in &mut self.lanes {
            wait = wait.min(lane.step(time, Duration::ZERO)?);
        }
        let write_at = storage.journal.step(time.now)?;
        while storage.checkpoints.step()? {}
        self.run_worker(time.now);
        let wait = if self.is_woken.0.load(Ordering::Relaxed) { Duration::ZERO } else { wait };
        Ok(write_at.into_iter().fold(time.now.after(wait), Timestamp::min))
    }

    /// Posts what has been submitted, and gives each lane a turn at the moment when it is woken.
    pub fn post_with_preemption(&mut self, time: ClockReading) {
        let lanes = Vec::from_iter(self.lanes.drain(..).map(|mut lane| {
            let preempting = Arc::new(Preempting { lane: None.into(), time });
            lane.set_waker(&preempting.clone().into());
            *preempting.lane.lock().unwrap() = Some(lane);
            preempting
        }));
        self.client.post();
        self.lanes.extend(lanes.iter().filter_map(|it| it.lane.lock().unwrap().take()));
        self.lanes.iter_mut().for_each(|lane| lane.set_waker(&self.is_woken.clone().into()));
    }

    pub fn stop(mut self, time: ClockReading) -> Result<(), StoreError> {
        self.client.post();
        wind_down(&mut self.lanes, time, Duration::ZERO)?;
        self.store.storage().close()
    }

    fn run_worker(&mut self, now: Timestamp) {
        self.routes.take_mail().into_iter().for_each(|mail| self.client.receive(mail, now));
        self.client.post();
        let mut events = Events::default();
        self.client.take_events(&mut events);
        events.of_connections.into_iter().for_each(|(to, event)| self.routes.notify(to, event));
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Wake for Preempting {
    fn wake(self: Arc<Self>) {
        if let Ok(Some(lane)) = self.lane.try_lock().as_deref_mut() {
            lane.step(self.time, Duration::ZERO).unwrap();
        }
    }
}
