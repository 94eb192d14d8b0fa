//! When a node may campaign.

/// An election starts after one to two times this many ticks without a leader.
pub(super) const ELECTION_TICKS: usize = 5;

/// A node that grants a pre-vote does not campaign against that candidate for this many ticks.
const DEFER_TICKS: u64 = 2;

pub(super) struct ElectionTimer {
    /// `raft` would draw its timeouts from a source that no seed controls.
    random: fastrand::Rng,
    timeout_ticks: usize,
    defers_until: u64,
}

impl ElectionTimer {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            timeout_ticks: ELECTION_TICKS,
            defers_until: 0,
        }
    }

    /// The election timeout. It is drawn anew whenever `raft` has restarted its count.
    pub(super) fn timeout_ticks(&mut self, elapsed_ticks: usize) -> usize {
        if elapsed_ticks == 0 {
            self.timeout_ticks = self.random.usize(ELECTION_TICKS..2 * ELECTION_TICKS);
        }
        self.timeout_ticks
    }

    /// Leaves the election to another candidate for a while.
    pub(super) fn defer(&mut self, tick: u64) {
        self.defers_until = tick + DEFER_TICKS;
    }

    pub(super) fn is_deferring(&self, tick: u64) -> bool {
        tick < self.defers_until
    }

    /// A seed for the timer that replaces this one.
    pub(super) fn next_seed(&mut self) -> u64 {
        self.random.u64(..)
    }
}
