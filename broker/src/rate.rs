//! Rate limits. Each allows a burst of one second's worth.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use foldhash::HashMap;
use keelmq_protocol::{Reason, Violation};
use tokio::time::Instant;

use crate::config::Limits;

pub const TOO_OFTEN: Violation = Violation::new(
    Reason::ConnectionRateExceeded,
    "this address connects more often than limits.max_connection_rate allows",
);

const BURST: Duration = Duration::from_secs(1);

/// What one connection has published.
#[derive(Default)]
pub struct Throttle {
    messages: Account,
    bytes: Account,
}

/// The recent connection attempts of each address.
pub struct Attempts {
    per_second: u64,
    table: Mutex<Table>,
}

/// It is swept once a second, and so holds at most the addresses of two.
struct Table {
    accounts: HashMap<IpAddr, Account>,
    swept_at: Instant,
}

/// When all that has been used is paid off. It may run into debt, so a packet of any size passes.
#[derive(Clone, Copy, Default)]
pub struct Account(Option<Instant>);

impl Throttle {
    /// Counts a publish, and returns until when its connection must not be read from, if at all.
    pub fn charge(&mut self, bytes: usize, limits: &Limits) -> Option<Instant> {
        let now = Instant::now();
        let messages = limits.max_message_rate.and_then(|rate| self.messages.charge(1, rate, now));
        let bytes = limits.max_byte_rate.and_then(|rate| self.bytes.charge(bytes, rate, now));
        messages.max(bytes)
    }
}

impl Attempts {
    pub fn new(per_second: u64) -> Self {
        let table = Table { accounts: HashMap::default(), swept_at: Instant::now() };
        Self { per_second, table: Mutex::new(table) }
    }

    /// An attempt that is refused is not counted, so a client that insists still gets its share.
    pub fn allow(&self, address: IpAddr) -> bool {
        let address = match address.to_canonical() {
            // A host may pick any address of its /64.
            IpAddr::V6(it) => (it & Ipv6Addr::from_bits(u128::MAX << 64)).into(),
            address => address,
        };
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        if now >= table.swept_at + BURST {
            table.accounts.retain(|_, account| account.0 > Some(now));
            table.accounts.shrink_to_fit();
            table.swept_at = now;
        }
        table.accounts.entry(address).or_default().try_charge(self.per_second, now)
    }
}

impl Account {
    /// Returns when the account is back within its burst, if this takes it beyond.
    pub fn charge(&mut self, amount: usize, per_second: u64, now: Instant) -> Option<Instant> {
        let cost = Duration::from_nanos((amount as u64).saturating_mul(1_000_000_000) / per_second);
        let paid_at = self.0.map_or(now, |at| at.max(now)) + cost;
        self.0 = Some(paid_at);
        (paid_at > now + BURST).then(|| paid_at - BURST)
    }

    /// Charges one, unless that would take the account beyond its burst.
    pub fn try_charge(&mut self, per_second: u64, now: Instant) -> bool {
        let mut charged = *self;
        let is_allowed = charged.charge(1, per_second, now).is_none();
        if is_allowed {
            *self = charged;
        }
        is_allowed
    }
}
