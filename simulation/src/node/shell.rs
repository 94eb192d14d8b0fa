//! What the workers of a process get from around them: an observer, the clocks and chance.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use keelmq_session::worker::Shell;
use keelmq_storage::disk::Disk;
use keelmq_storage::request::Request;
use keelmq_storage::time::Timestamp;

use super::observer::Observer;

/// The threads of one process share it.
pub(super) struct Environment {
    pub(super) observer: RefCell<Observer>,
    pub(super) now: Cell<Timestamp>,
    pub(super) time_with_lag: Cell<Timestamp>,
    /// The last that a worker was told. As in the real clock, it never goes back.
    latest_time: Cell<Timestamp>,
    pub(super) date: Cell<Timestamp>,
    disk: Arc<dyn Disk>,
}

pub(super) struct SimulatedShell {
    pub(super) environment: Rc<Environment>,
    pub(super) rng: Rng,
}

impl Environment {
    pub(super) fn new(disk: Arc<dyn Disk>) -> Self {
        let (observer, now, time_with_lag, latest_time, date) = Default::default();
        Self { observer, now, time_with_lag, latest_time, date, disk }
    }
}

impl Shell for SimulatedShell {
    fn observe(&mut self, requests: &mut [Request]) {
        let Environment { observer, now, .. } = &*self.environment;
        requests.iter_mut().for_each(|request| observer.borrow_mut().intercept(request, now.get()));
    }

    fn is_low_on_space(&self) -> bool {
        self.environment.disk.is_low_on_space()
    }

    fn latest_time(&self) -> Timestamp {
        let Environment { time_with_lag, latest_time, .. } = &*self.environment;
        latest_time.update(|latest| latest.max(time_with_lag.get()));
        latest_time.get()
    }

    fn date(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.environment.date.get().0)
    }

    fn random(&mut self) -> io::Result<u64> {
        Ok(self.rng.u64(..))
    }
}
