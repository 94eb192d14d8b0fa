//! How fast a counter grows, averaged as a Unix load is.

use std::time::Duration;

const WINDOW_MINUTES: [u32; 3] = [1, 5, 15];

#[derive(Default)]
pub struct Load {
    /// `None` before the first sample. Drops are stored, so their count does not start at 0.
    count: Option<u64>,
    per_minute: [f64; 3],
}

impl Load {
    /// Takes the counter's value, `elapsed` after the last one.
    pub fn sample(&mut self, count: u64, elapsed: Duration) {
        let minutes = elapsed.as_secs_f64() / 60.0;
        if minutes == 0.0 {
            return;
        }
        let rate = count.saturating_sub(self.count.unwrap_or(count)) as f64 / minutes;
        for (average, window) in self.per_minute.iter_mut().zip(WINDOW_MINUTES) {
            *average = rate + (*average - rate) * (-minutes / f64::from(window)).exp();
        }
        self.count = Some(count);
    }

    /// Each window in minutes, with the average growth in a minute.
    pub fn averages(&self) -> impl Iterator<Item = (u32, f64)> {
        WINDOW_MINUTES.into_iter().zip(self.per_minute)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rate_shows_63_percent_after_one_window_whatever_the_interval() {
        for (interval, (window, index)) in [1, 10, 60].into_iter().zip([(1, 0), (5, 1), (15, 2)]) {
            let mut load = Load::default();
            for step in 0..=window * 60 / interval {
                load.sample(step * interval * 100, Duration::from_secs(interval));
            }
            assert_eq!(format!("{:.2}", load.per_minute[index]), "3792.72");
        }
    }
}
