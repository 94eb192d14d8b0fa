//! Gives a worker the real store, wall clock and randomness.

use std::io;
use std::thread;
use std::time::{Duration, SystemTime};

use keelmq_session::worker::Shell;
use keelmq_storage::store::Store;
use keelmq_storage::time::Timestamp;

pub(super) struct StoreShell {
    store: Store,
    has_one_core: bool,
}

impl StoreShell {
    pub(super) fn new(store: Store) -> Self {
        let has_one_core = thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
        Self { store, has_one_core }
    }
}

impl Shell for StoreShell {
    /// On one core, a lane that is woken waits until the worker has read all its input, and both then
    /// wait for the disk. The shortest sleep lets the lane go first. A yield would too, but it gives
    /// a whole time slice to any other busy process.
    fn let_lanes_run(&self) {
        if self.has_one_core {
            thread::sleep(Duration::from_nanos(1));
        }
    }

    fn is_low_on_space(&self) -> bool {
        self.store.is_low_on_space()
    }

    fn latest_time(&self) -> Timestamp {
        self.store.clock().latest()
    }

    fn date(&self) -> SystemTime {
        SystemTime::now()
    }

    fn random(&mut self) -> io::Result<u64> {
        Ok(getrandom::u64()?)
    }
}
