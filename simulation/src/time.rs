//! The true time of a run. No node knows it.

/// In microseconds since the start.
pub type Time = u64;

pub const MILLISECOND: Time = 1000;
pub const SECOND: Time = 1000 * MILLISECOND;
