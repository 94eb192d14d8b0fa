//! How threads share the routes, without a lock that publishers need.
//!
//! There are two copies, however many threads read them. A writer changes the copy that nobody
//! reads, and then points the readers at it. The next writer repeats those changes on the other copy,
//! once the last reader has left that. So a reader never waits, and writes only a counter of its own.
//! Writers wait for each other, and for a lookup that began before the previous change.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crossbeam_utils::CachePadded;
use keelmq_storage::cluster::RouteUpdate;
use left_right::{Absorb, ReadGuard, ReadHandle, ReadHandleFactory, WriteHandle};
use thread_local::ThreadLocal;

use super::Routes;
use super::change::Change;
use super::remote::Updates;

pub(crate) struct SharedRoutes {
    readers: ThreadLocal<CachePadded<ReadHandle<Routes>>>,
    factory: ReadHandleFactory<Routes>,
    writer: CachePadded<Mutex<Writer>>,
}

struct Writer {
    copies: WriteHandle<Routes, Change>,
    /// `None` unless the node is in a cluster.
    updates: Option<Updates>,
}

/// Changes that take effect together, when this is dropped. Every later read sees them.
pub(crate) struct Transaction<'a>(MutexGuard<'a, Writer>);

impl Default for SharedRoutes {
    fn default() -> Self {
        let (mut copies, reader) = left_right::new();
        // Changes that are made before the first swap would reach only one copy.
        copies.publish();
        let writer = Mutex::new(Writer { copies, updates: None }).into();
        Self { readers: ThreadLocal::new(), factory: reader.factory(), writer }
    }
}

impl SharedRoutes {
    /// Drop the guard soon, and before this thread writes: writers may wait for it.
    #[inline]
    pub(crate) fn read(&self) -> ReadGuard<'_, Routes> {
        enter(self.readers.get_or(|| self.factory.handle().into()))
    }

    pub(crate) fn write(&self) -> Transaction<'_> {
        Transaction(self.writer.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Transaction<'_> {
    /// From now on, keeps the changes that the other nodes must be told of.
    pub(crate) fn record_updates(&mut self) {
        self.0.updates = Some(Updates::default());
    }

    /// What earlier transactions have recorded.
    pub(crate) fn take_updates(&mut self) -> Vec<RouteUpdate> {
        self.0.updates.as_mut().map(Updates::take).unwrap_or_default()
    }

    pub(super) fn push(&mut self, change: Change) {
        let Writer { copies, updates } = &mut *self.0;
        if let Some(updates) = updates {
            updates.before_change(&change, &enter(copies));
        }
        copies.append(change);
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        let Writer { copies, updates } = &mut *self.0;
        if copies.has_pending_operations() {
            copies.publish();
            if let Some(updates) = updates {
                updates.after_changes(&enter(copies));
            }
        }
    }
}

impl Absorb<Change> for Routes {
    fn absorb_first(&mut self, change: &mut Change, _: &Self) {
        self.apply(change);
    }

    /// Called once, while both copies are still empty.
    fn sync_with(&mut self, _: &Self) {}
}

#[inline]
fn enter(reader: &ReadHandle<Routes>) -> ReadGuard<'_, Routes> {
    reader.enter().expect("the copies live as long as `SharedRoutes`")
}
