//! How long to wait before the next attempt.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::link::Plan;
use crate::worker::Worker;

/// Doubles with each attempt. The jitter keeps a fleet that lost its hub from returning at once.
#[derive(Default)]
pub(super) struct Backoff {
    attempts: u32,
}

impl Backoff {
    pub(super) fn after(attempts: u32) -> Self {
        Self { attempts }
    }

    /// There is no delay before the very first attempt.
    pub(super) fn next(&mut self, plan: &Plan, worker: &mut Worker) -> Duration {
        let random = worker.shell.random().unwrap_or(0);
        self.next_within(plan.min_retry_delay..=plan.max_retry_delay, random)
    }

    /// The last link was of use, so the next delay is the shortest.
    pub(super) fn reset(&mut self) {
        self.attempts = 1;
    }

    fn next_within(&mut self, delays: RangeInclusive<Duration>, random: u64) -> Duration {
        let earlier = self.attempts.checked_sub(1);
        self.attempts = self.attempts.saturating_add(1);
        let Some(doublings) = earlier else { return Duration::ZERO };
        let doubled = delays.start().saturating_mul(2_u32.saturating_pow(doublings));
        let jitter = random as f64 / u64::MAX as f64;
        doubled.min(*delays.end()).mul_f64(1.0 - jitter / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit_and_jitter_takes_off_up_to_half() {
        let range = Duration::from_secs(1)..=Duration::from_secs(30);
        for (random, share) in [(0, 1.0), (u64::MAX, 0.5)] {
            let mut backoff = Backoff::default();
            let limits = [0.0, 1.0, 2.0, 4.0, 8.0, 16.0].into_iter().chain([30.0; 100]);
            for limit in limits {
                assert_eq!(backoff.next_within(range.clone(), random).as_secs_f64(), limit * share);
            }
            backoff.reset();
            assert_eq!(backoff.next_within(range.clone(), random).as_secs_f64(), share);
        }
    }
}
