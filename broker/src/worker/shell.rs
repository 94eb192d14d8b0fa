//! Gives a worker the real store, wall clock and randomness.

use std::io;
use std::time::SystemTime;

use keelmq_session::worker::Shell;
use keelmq_storage::store::Store;
use keelmq_storage::time::Timestamp;

pub(super) struct StoreShell(pub(super) Store);

impl Shell for StoreShell {
    fn is_low_on_space(&self) -> bool {
        self.0.is_low_on_space()
    }

    fn latest_time(&self) -> Timestamp {
        self.0.clock().latest()
    }

    fn date(&self) -> SystemTime {
        SystemTime::now()
    }

    fn random(&mut self) -> io::Result<u64> {
        Ok(getrandom::u64()?)
    }
}
