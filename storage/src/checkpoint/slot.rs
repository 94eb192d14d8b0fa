//! Lends the open database to any thread, and takes it back so that it can be opened again.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use super::database::Database;
use super::lock;

thread_local! {
    /// Whether this thread is inside a scan.
    static IS_SCANNING: Cell<bool> = const { Cell::new(false) };
}

/// Its lock is held only to copy or move a reference.
#[derive(Default)]
pub(super) struct Slot(Mutex<State>);

#[derive(Default)]
enum State {
    Open(Arc<Database>),
    /// It takes no more writes, but some readers have not finished.
    Closing(Arc<Database>),
    #[default]
    Closed,
}

impl Slot {
    pub(super) fn fill(&self, database: Database) -> Arc<Database> {
        let database = Arc::new(database);
        *lock(&self.0) = State::Open(Arc::clone(&database));
        database
    }

    pub(super) fn open(&self) -> Option<Arc<Database>> {
        match &*lock(&self.0) {
            State::Open(database) => Some(Arc::clone(database)),
            State::Closing(_) | State::Closed => None,
        }
    }

    /// A read from within a scan gets even a closing database. It cannot wait for the next one,
    /// since that waits for the scan.
    pub(super) fn readable(&self) -> Option<Arc<Database>> {
        match &*lock(&self.0) {
            State::Open(database) => Some(Arc::clone(database)),
            State::Closing(database) if IS_SCANNING.get() => Some(Arc::clone(database)),
            State::Closing(_) | State::Closed => None,
        }
    }

    /// Stops lending the database, and returns it if it was open.
    pub(super) fn begin_closing(&self) -> Option<Arc<Database>> {
        let database = self.open()?;
        *lock(&self.0) = State::Closing(Arc::clone(&database));
        Some(database)
    }

    /// Closes a closing database unless it is being read, and says whether the slot is empty.
    pub(super) fn finish_closing(&self) -> bool {
        let mut state = lock(&self.0);
        match &*state {
            State::Closing(database) if Arc::strong_count(database) == 1 => {
                let last = std::mem::take(&mut *state);
                drop(state);
                drop(last);
                true
            }
            State::Closed => true,
            State::Open(_) | State::Closing(_) => false,
        }
    }
}

/// Runs a scan whose visitor may read the disk itself.
pub(super) fn scanning<T>(scan: impl FnOnce() -> T) -> T {
    let was_scanning = IS_SCANNING.replace(true);
    let outcome = scan();
    IS_SCANNING.set(was_scanning);
    outcome
}
