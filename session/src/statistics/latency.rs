//! How long a publish waits for its commit, which in a cluster includes a majority's disks.
//!
//! A worker times one publish at a time, which gives about one sample for each commit.

use std::time::Duration;

use keelmq_storage::request::Receipt;

use crate::time::Uptime;

/// The upper bounds of the buckets. A last one takes the rest.
pub const BOUNDS_SECS: [f64; 15] =
    [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

#[derive(Clone, Copy, Default)]
pub struct Latency {
    pub counts: [u64; BOUNDS_SECS.len() + 1],
    pub sum: Duration,
}

#[derive(Default)]
pub(crate) struct Stopwatch {
    running: Option<(Receipt, Uptime)>,
    pub(crate) latency: Latency,
}

impl Stopwatch {
    /// The store may delay a request that nobody waits for, so such a request is not timed.
    #[inline]
    pub(crate) fn start(&mut self, receipt: Receipt, now: &Uptime) {
        if self.running.is_none() && receipt.ticket.is_some() {
            self.running = Some((receipt, *now));
        }
    }

    #[inline]
    pub(crate) fn stop(&mut self, receipt: Receipt, now: &Uptime) {
        if let Some((_, started)) = self.running.take_if(|(timed, _)| *timed == receipt) {
            let elapsed = now.saturating_sub(started);
            let bucket = BOUNDS_SECS.partition_point(|bound| *bound < elapsed.as_secs_f64());
            self.latency.counts[bucket] += 1;
            self.latency.sum += elapsed;
        }
    }
}

impl Latency {
    pub(super) fn add_all(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(sum, count)| *sum += count);
        self.sum += other.sum;
    }
}
