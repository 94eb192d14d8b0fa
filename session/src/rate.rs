//! Rate limits. Each allows a burst of one second's worth.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use keelmq_protocol::{Reason, Violation};

use crate::settings::Settings;
use crate::time::Uptime;

pub const TOO_OFTEN: Violation = Violation::new(
    Reason::ConnectionRateExceeded,
    "this address connects more often than limits.max_connection_rate allows",
);

pub const BURST: Duration = Duration::from_secs(1);

/// A leaky bucket that may overflow, so that a packet of any size passes and is paid for afterwards.
#[derive(Clone, Copy, Default)]
pub struct Bucket {
    empty_at: Uptime,
}

/// A [`Bucket`] that any thread may charge. It holds when it is empty, in nanoseconds of uptime.
#[derive(Default)]
pub(crate) struct SharedBucket(AtomicU64);

/// What one connection has published.
#[derive(Default)]
pub(crate) struct Throttle {
    messages: Bucket,
    bytes: Bucket,
}

impl Bucket {
    /// If `amount` takes the bucket past its burst, returns when it is back within it.
    pub(crate) fn charge(&mut self, amount: usize, per_second: u64, now: Uptime) -> Option<Uptime> {
        let cost = Duration::from_nanos((amount as u64).saturating_mul(1_000_000_000) / per_second);
        self.empty_at = self.empty_at.max(now) + cost;
        (self.empty_at > now + BURST).then(|| self.empty_at - BURST)
    }

    /// Charges one, unless that would take the bucket past its burst.
    pub fn try_charge(&mut self, per_second: u64, now: Uptime) -> bool {
        let mut charged = *self;
        let is_allowed = charged.charge(1, per_second, now).is_none();
        if is_allowed {
            *self = charged;
        }
        is_allowed
    }

    pub fn is_empty(&self, now: Uptime) -> bool {
        self.empty_at <= now
    }
}

impl SharedBucket {
    /// As [`Bucket::charge`].
    pub(crate) fn charge(&self, amount: u64, per_second: u64, now: Uptime) -> Option<Uptime> {
        let mut until = None;
        self.0.update(Ordering::Relaxed, Ordering::Relaxed, |nanos| {
            let mut bucket = Bucket { empty_at: Duration::from_nanos(nanos) };
            until = bucket.charge(amount as usize, per_second, now);
            bucket.empty_at.as_nanos() as u64
        });
        until
    }

    pub(crate) fn reset(&self) {
        self.0.store(0, Ordering::Relaxed);
    }
}

impl Throttle {
    /// Counts a publish. If it exceeds a limit, returns when the connection may be read from again.
    pub(crate) fn charge(&mut self, len: usize, limits: &Settings, now: Uptime) -> Option<Uptime> {
        let messages = limits.max_message_rate.and_then(|rate| self.messages.charge(1, rate, now));
        let bytes = limits.max_byte_rate.and_then(|rate| self.bytes.charge(len, rate, now));
        messages.max(bytes)
    }
}
