//! How long to wait before the next attempt.

use std::time::Duration;

use crate::config::Bridge;

/// Doubles with each attempt. The jitter keeps a fleet that lost its hub from returning at once.
#[derive(Default)]
pub struct Backoff {
    attempts: u32,
}

impl Backoff {
    pub fn after(attempts: u32) -> Self {
        Self { attempts }
    }

    /// Nothing before the very first attempt.
    pub fn next(&mut self, config: &Bridge) -> Duration {
        let earlier = self.attempts.checked_sub(1);
        self.attempts = self.attempts.saturating_add(1);
        let Some(doublings) = earlier else { return Duration::ZERO };
        let doubled = config.min_retry_delay.saturating_mul(2_u32.saturating_pow(doublings));
        let random = f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX);
        doubled.min(config.max_retry_delay).mul_f64(1.0 - random / 2.0)
    }

    /// The last link was of use.
    pub fn reset(&mut self) {
        self.attempts = 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit_and_vary() {
        let config = Bridge::new("hub", "mqtt://hub".parse().unwrap(), Vec::new());
        let mut backoff = Backoff::default();
        let delays: Vec<f64> = (0..100).map(|_| backoff.next(&config).as_secs_f64()).collect();
        let limits = [0.0, 1.0, 2.0, 4.0, 8.0, 16.0].into_iter().chain(std::iter::repeat(30.0));
        assert!(delays.iter().zip(limits).all(|(it, limit)| (limit / 2.0..=limit).contains(it)));
        assert!(delays[6..].iter().any(|delay| *delay != delays[6]));
        backoff.reset();
        assert!(backoff.next(&config) <= config.min_retry_delay);
    }
}
