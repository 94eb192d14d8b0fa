//! Shares out the admin listener's connections, so that nobody can keep a health check waiting.
//!
//! Every connection is accepted, and begins as a guest. When there are too many guests, one is
//! closed. A connection that presents a token takes a seat, and is then never closed for another.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, sleep_until};

use super::tenant_shares::TenantShares;

/// Further connections with a token wait as guests.
const SEATS: usize = 64;

/// How many of those all tenants may have, and each one.
const SEATS_OF_TENANTS: usize = 32;
const SEATS_OF_TENANT: usize = 8;

/// With less than a quarter of its seats free, a connection ends with its response, so that idle ones
/// hold none of them.
const SPARE_DIVISOR: usize = 4;

/// Each guest gets at least this long to send its request, however fast others connect.
const MIN_STAY: Duration = Duration::from_millis(25);

pub struct Seats {
    max_guests: usize,
    free: Arc<Semaphore>,
    free_for_tenants: Arc<Semaphore>,
    free_by_tenant: TenantShares<SEATS_OF_TENANT>,
    /// By their numbers, so the oldest is first.
    guests: Mutex<BTreeMap<u64, Guest>>,
}

struct Guest {
    address: IpAddr,
    since: Instant,
    close: oneshot::Sender<()>,
}

/// What one connection holds.
pub struct Visitor {
    seats: Arc<Seats>,
    number: u64,
    /// One from each share that it counts in, with the size of that share.
    seat: OnceCell<Vec<(OwnedSemaphorePermit, usize)>>,
}

impl Seats {
    pub fn new(max_guests: usize) -> Arc<Self> {
        Arc::new(Self {
            max_guests,
            free: Semaphore::new(SEATS).into(),
            free_for_tenants: Semaphore::new(SEATS_OF_TENANTS).into(),
            free_by_tenant: TenantShares::default(),
            guests: Mutex::default(),
        })
    }

    /// `number` counts the connections. The receiver gets a value when this one has to close.
    pub async fn admit(
        self: &Arc<Self>,
        number: u64,
        address: IpAddr,
    ) -> (Visitor, oneshot::Receiver<()>) {
        while let Some((victim, due)) = self.next_to_close() {
            if Instant::now() < due {
                sleep_until(due).await;
            } else if let Some(guest) = self.guests().remove(&victim) {
                _ = guest.close.send(());
            }
        }
        let (close, closed) = oneshot::channel();
        self.guests().insert(number, Guest { address, since: Instant::now(), close });
        (Visitor { seats: self.clone(), number, seat: OnceCell::new() }, closed)
    }

    /// The oldest guest of the address that has the most, and when it may be closed. `None` if
    /// there is room.
    fn next_to_close(&self) -> Option<(u64, Instant)> {
        let guests = self.guests();
        if guests.len() < self.max_guests {
            return None;
        }
        let mut counts = HashMap::<IpAddr, usize>::default();
        guests.values().for_each(|guest| *counts.entry(guest.address).or_default() += 1);
        let (number, guest) = guests.iter().min_by_key(|(_, it)| Reverse(counts[&it.address]))?;
        Some((*number, guest.since + MIN_STAY))
    }

    /// The shares that a connection counts in, the smallest first.
    fn shares(&self, tenant: Option<&str>) -> Vec<(Arc<Semaphore>, usize)> {
        let all = (self.free.clone(), SEATS);
        let Some(tenant) = tenant else { return vec![all] };
        let own = self.free_by_tenant.of(tenant);
        vec![(own, SEATS_OF_TENANT), (self.free_for_tenants.clone(), SEATS_OF_TENANTS), all]
    }

    fn guests(&self) -> MutexGuard<'_, BTreeMap<u64, Guest>> {
        self.guests.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Visitor {
    /// Waits for a seat, unless it has one.
    pub async fn sit(&self, tenant: Option<&str>) {
        let take = async || {
            let mut seat = Vec::new();
            for (share, size) in self.seats.shares(tenant) {
                seat.extend(share.acquire_owned().await.map(|permit| (permit, size)));
            }
            seat
        };
        self.seat.get_or_init(take).await;
        self.seats.guests().remove(&self.number);
    }

    /// Whether it may send another request. A guest may not, so it holds at most one response.
    pub fn may_stay(&self) -> bool {
        let has_spare = |(permit, size): &(OwnedSemaphorePermit, usize)| {
            permit.semaphore().available_permits() >= size / SPARE_DIVISOR
        };
        self.seat.get().is_some_and(|seat| seat.iter().all(has_spare))
    }
}

impl Drop for Visitor {
    fn drop(&mut self) {
        self.seats.guests().remove(&self.number);
    }
}
