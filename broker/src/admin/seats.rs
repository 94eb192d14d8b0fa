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

/// Further connections with a token wait as guests.
const SEATS: usize = 64;

/// With fewer free seats, a connection ends with its response, so that idle ones hold none of them.
const SPARE_SEATS: usize = 16;

/// Each guest gets at least this long to send its request, however fast others connect.
const MIN_STAY: Duration = Duration::from_millis(25);

pub struct Seats {
    max_guests: usize,
    free: Arc<Semaphore>,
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
    seat: OnceCell<Option<OwnedSemaphorePermit>>,
}

impl Seats {
    pub fn new(max_guests: usize) -> Arc<Self> {
        Arc::new(Self { max_guests, free: Semaphore::new(SEATS).into(), guests: Mutex::default() })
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

    fn guests(&self) -> MutexGuard<'_, BTreeMap<u64, Guest>> {
        self.guests.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Visitor {
    /// Waits for a seat, unless it has one.
    pub async fn sit(&self) {
        self.seat.get_or_init(async || self.seats.free.clone().acquire_owned().await.ok()).await;
        self.seats.guests().remove(&self.number);
    }

    /// Whether it may send another request. A guest may not, so it holds at most one response.
    pub fn may_stay(&self) -> bool {
        self.seat.initialized() && self.seats.free.available_permits() >= SPARE_SEATS
    }
}

impl Drop for Visitor {
    fn drop(&mut self) {
        self.seats.guests().remove(&self.number);
    }
}
