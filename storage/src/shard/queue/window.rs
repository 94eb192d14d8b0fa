//! How much of a queue one connection may hold unacknowledged.

use crate::log::Amount;

/// A connection holds at most this many bytes of its queue, and one message more.
pub(crate) const MAX_HANDED_OUT_BYTES: u64 = 192 << 10;

/// The limit for a bridge, whose link may have a long round trip.
pub(crate) const MAX_BRIDGE_HANDED_OUT_BYTES: u64 = 8 << 20;

/// A connection gets its window and as much again, so that sending seldom waits for the commit of
/// an acknowledgement.
#[inline]
pub(crate) fn hand_out_limit(window: u16) -> Amount {
    Amount { len: u64::from(window) + u64::from(window.max(32)), bytes: MAX_HANDED_OUT_BYTES }
}
