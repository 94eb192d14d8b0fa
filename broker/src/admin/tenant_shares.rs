//! Gives each tenant the same number of permits, so that none takes all of something.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use foldhash::HashMap;
use tokio::sync::Semaphore;

#[derive(Default)]
pub struct TenantShares<const PERMITS: usize>(Mutex<HashMap<Box<str>, Weak<Semaphore>>>);

impl<const PERMITS: usize> TenantShares<PERMITS> {
    /// A share lasts as long as anyone has it.
    pub fn of(&self, tenant: &str) -> Arc<Semaphore> {
        let mut shares = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        shares.retain(|_, share| share.strong_count() > 0);
        let known = shares.get(tenant).and_then(Weak::upgrade);
        let share = known.unwrap_or_else(|| Semaphore::new(PERMITS).into());
        shares.insert(tenant.into(), Arc::downgrade(&share));
        share
    }
}
