//! How much of a queue one connection may hold unacknowledged.

use std::time::Duration;

use crate::log::Amount;
use crate::time::Timestamp;

/// A connection holds at most this many bytes of a backlog, and one message more.
pub(crate) const MAX_HANDED_OUT_BYTES: u64 = 192 << 10;

/// The limit for messages that have only just been queued. Those are in memory anyway, so handing
/// more of them out costs nothing, and lets a fast subscriber take more with each commit.
const MAX_FRESH_BYTES: u64 = 1 << 20;
const FRESH_FOR: Duration = Duration::from_millis(250);

/// The limit for a bridge, whose link may have a long round trip.
const MAX_BRIDGE_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy)]
pub(crate) struct HandOutLimit {
    pub(crate) most: Amount,
    /// The entries that were queued after this count as fresh.
    fresh_after: Timestamp,
}

impl HandOutLimit {
    /// A connection gets its window and as much again, so that sending seldom waits for the commit
    /// of an acknowledgement.
    #[inline]
    pub(crate) fn of_window(window: u16, is_bridge: bool) -> Self {
        let len = u64::from(window) + u64::from(window.max(32));
        Self::of(Amount {
            len,
            bytes: if is_bridge { MAX_BRIDGE_BYTES } else { MAX_HANDED_OUT_BYTES },
        })
    }

    pub(crate) fn of(most: Amount) -> Self {
        Self { most, fresh_after: Timestamp(u64::MAX) }
    }

    #[inline]
    pub(crate) fn with_fresh(self, now: Timestamp) -> Self {
        Self { fresh_after: now.before(FRESH_FOR), ..self }
    }

    /// Whether an entry from `queued_at` may follow what is `handed_out`.
    #[inline]
    pub(crate) fn admits(self, handed_out: Amount, queued_at: Timestamp) -> bool {
        let fresh_bytes = if queued_at > self.fresh_after { MAX_FRESH_BYTES } else { 0 };
        handed_out.is_under(Amount { bytes: self.most.bytes.max(fresh_bytes), ..self.most })
    }
}
