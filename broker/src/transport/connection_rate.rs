//! Limits how often one address may connect.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use keelmq_session::rate::{BURST, Bucket};

pub struct ConnectionRate {
    per_second: u64,
    started: Instant,
    table: Mutex<Table>,
}

/// It is swept once a second, so it holds at most the addresses of the last two seconds.
#[derive(Default)]
struct Table {
    buckets: HashMap<IpAddr, Bucket>,
    swept_at: Duration,
}

impl ConnectionRate {
    pub fn new(per_second: u64) -> Self {
        Self { per_second, started: Instant::now(), table: Mutex::default() }
    }

    /// A refused attempt is not counted, so a client that keeps trying still gets its share.
    pub fn allow(&self, address: IpAddr) -> bool {
        let address = match address.to_canonical() {
            // A host may pick any address of its /64.
            IpAddr::V6(it) => (it & Ipv6Addr::from_bits(u128::MAX << 64)).into(),
            address => address,
        };
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        let now = self.started.elapsed();
        if now >= table.swept_at + BURST {
            table.buckets.retain(|_, bucket| !bucket.is_empty(now));
            table.buckets.shrink_to_fit();
            table.swept_at = now;
        }
        table.buckets.entry(address).or_default().try_charge(self.per_second, now)
    }
}
