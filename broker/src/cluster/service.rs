//! Whether this node may act on its clients' packets, which depends on its lease.

use std::sync::atomic::{AtomicU64, Ordering};

use keelmq_storage::time::Clock;
use tokio::sync::watch;

#[derive(Default)]
pub struct Service {
    /// In microseconds of uptime. Every read of a socket looks at this, so it takes no lock.
    until: AtomicU64,
    changes: watch::Sender<keelmq_storage::cluster::LeaseStatus>,
}

impl Service {
    pub(super) fn set(&self, service: keelmq_storage::cluster::LeaseStatus) {
        self.until.store(service.until.as_micros() as u64, Ordering::Release);
        self.changes.send_replace(service);
    }

    #[inline]
    pub fn is_leased(&self, clock: &Clock) -> bool {
        (clock.uptime().as_micros() as u64) < self.until.load(Ordering::Acquire)
    }

    pub fn is_draining(&self) -> bool {
        self.changes.borrow().is_draining
    }

    pub async fn until(&self, condition: impl Fn(&Self) -> bool) {
        let mut changes = self.changes.subscribe();
        while !condition(self) && changes.changed().await.is_ok() {}
    }
}
