//! How much of a long job a shard does before other log entries get their turn.
//!
//! All replicas must stop at the same point, so a slice is counted in work and not in time. One unit
//! is about a microsecond in a release build.

/// Reading or writing this many bytes counts as one unit.
const BYTES_PER_UNIT: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slice {
    units_left: usize,
}

impl Slice {
    /// For a shard that serves nobody yet.
    pub(crate) const UNLIMITED: Self = Self { units_left: usize::MAX };

    /// Format 1 has finished every job at once, and its logs must give the same results again.
    pub(crate) fn new(units: usize, is_format_1: bool) -> Self {
        if is_format_1 { Self::UNLIMITED } else { Self { units_left: units } }
    }

    #[inline]
    pub(crate) fn is_spent(self) -> bool {
        self.units_left == 0
    }

    /// The last piece of work may overdraw it, so that even a large one gets done.
    #[inline]
    pub(crate) fn spend(&mut self, units: usize) {
        self.units_left = self.units_left.saturating_sub(units);
    }

    #[inline]
    pub(crate) fn spend_on_message(&mut self, bytes: usize) {
        self.spend(1 + bytes / BYTES_PER_UNIT);
    }
}

/// The units for changing a key that may have to be read from disk first.
pub(crate) const KEY_UNITS: usize = 4;

/// What a message may spend at once on evicting others. The rest is left to later slices.
pub(crate) const EVICTION_UNITS: usize = 256 * KEY_UNITS;
