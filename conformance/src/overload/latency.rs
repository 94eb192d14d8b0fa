//! How long the well-behaved clients waited, in each phase.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::Phase;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    RoundTrip,
    Login,
    Health,
    LargePublish,
    /// A sleep of 1 ms on the bystander's thread. If it is late, the machine was, not the broker.
    Timer,
}

impl Probe {
    pub fn pause(self) -> Duration {
        Duration::from_millis(match self {
            Self::RoundTrip | Self::Timer => 20,
            Self::Login | Self::Health => 200,
            Self::LargePublish => 5000,
        })
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::RoundTrip => "QoS 1 round trip",
            Self::Login => "fresh login",
            Self::Health => "/healthz",
            Self::LargePublish => "4 MiB publish",
            Self::Timer => "the tool's 1 ms timer",
        })
    }
}

#[derive(Debug, Serialize)]
pub struct Latency {
    pub count: usize,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
}

#[derive(Default)]
pub struct Samples(Vec<(Probe, RangeInclusive<Phase>, Duration)>);

impl Samples {
    /// A wait counts in every phase that it touched.
    pub fn record(&mut self, probe: Probe, phases: RangeInclusive<Phase>, wait: Duration) {
        self.0.push((probe, phases, wait));
    }

    pub fn of(&self, phase: Phase) -> BTreeMap<Probe, Latency> {
        let mut waits = BTreeMap::<_, Vec<_>>::new();
        for (probe, _, wait) in self.0.iter().filter(|(_, phases, _)| phases.contains(&phase)) {
            waits.entry(*probe).or_default().push(*wait);
        }
        waits.into_iter().map(|(probe, waits)| (probe, summarise(&waits, probe.pause()))).collect()
    }
}

/// A long wait also counts for the turns that it held up. Otherwise a stall of many seconds would
/// be one sample among thousands, and p99 would miss it.
fn summarise(waits: &[Duration], pause: Duration) -> Latency {
    let mut micros = Histogram::<u64>::new(3).expect("3 digits are within its range");
    for wait in waits {
        let recorded = micros.record_correct(wait.as_micros() as u64, pause.as_micros() as u64);
        recorded.expect("the histogram grows as needed");
    }
    let ms = |quantile| micros.value_at_quantile(quantile) as f64 / 1000.0;
    Latency { count: waits.len(), p50_ms: ms(0.5), p99_ms: ms(0.99), max_ms: ms(1.0) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_stall_shows_in_the_p99_of_the_phases_that_it_touched() {
        let mut samples = Samples::default();
        for _ in 0..1000 {
            samples.record(Probe::RoundTrip, Phase::Quiet..=Phase::Setup, Duration::from_millis(1));
        }
        samples.record(Probe::RoundTrip, Phase::Setup..=Phase::Overload, Duration::from_secs(5));
        let p99_ms = |phase| samples.of(phase)[&Probe::RoundTrip].p99_ms;
        assert!(p99_ms(Phase::Quiet) < 2.0);
        assert!(p99_ms(Phase::Setup) > 4000.0 && p99_ms(Phase::Overload) > 4000.0);
    }
}
