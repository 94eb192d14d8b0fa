//! What one run of one scenario found.

use std::fmt;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::{Error, Footprint, Scenario};

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub scenario: Scenario,
    /// False after loss or a failure.
    pub counts: bool,
    #[serde(flatten)]
    pub finding: Finding,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Finding {
    Traffic(Traffic),
    Subacks(Subacks),
    Memory(Memory),
    Skipped { skipped: &'static str },
    Failed { error: String },
}

#[derive(Debug, Serialize)]
pub struct Traffic {
    pub seconds: f64,
    pub deliveries: u64,
    /// Deliveries per second. For a backlog, acknowledgements per second while it was filled.
    pub rate: f64,
    /// From a publisher's write to a subscriber's read.
    pub latency_us: Latency,
    /// Of the whole run, with its warm-up and drain.
    pub loss: Loss,
    /// The share of one core that the load generator used.
    pub load_cpu: f64,
    pub broker_cpu: Option<f64>,
    #[serde(flatten)]
    pub footprint: Footprint,
    /// Only with `--every`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub periods: Vec<Period>,
}

#[derive(Debug, Serialize)]
pub struct Period {
    pub rate: f64,
    pub p99_us: f64,
    pub resident_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Loss {
    /// Deliveries that were skipped or never came.
    pub gaps: u64,
    /// Deliveries that came again, or after a later one.
    pub repeats: u64,
}

#[derive(Debug, Serialize)]
pub struct Subacks {
    pub subacks: u64,
    /// From writing a SUBSCRIBE to reading its SUBACK.
    pub latency_us: Latency,
    /// The median time from the SUBSCRIBE to the UNSUBACK. It shows the work that a broker
    /// puts off until after the SUBACK, such as a search for retained messages.
    pub turn_us: f64,
}

#[derive(Debug, Serialize)]
pub struct Memory {
    pub connections: usize,
    pub resident_bytes_before: u64,
    pub resident_bytes_after: u64,
    pub bytes_per_connection: f64,
}

impl Outcome {
    pub fn new(scenario: Scenario, result: Result<Finding, Error>) -> Self {
        let finding = result.unwrap_or_else(|error| Finding::Failed { error: error.to_string() });
        let counts = match &finding {
            Finding::Traffic(traffic) => traffic.loss.is_none(),
            Finding::Subacks(_) | Finding::Memory(_) => true,
            Finding::Skipped { .. } | Finding::Failed { .. } => false,
        };
        Self { scenario, counts, finding }
    }

    pub fn is_failure(&self) -> bool {
        !self.counts && !matches!(self.finding, Finding::Skipped { .. })
    }

    /// The one figure by which the scenario ranks brokers, in the unit that [`figure`] expects.
    pub fn headline(&self) -> Option<f64> {
        match &self.finding {
            _ if !self.counts => None,
            Finding::Traffic(ping) if self.scenario.is_a_latency() => Some(ping.latency_us.p50),
            Finding::Traffic(traffic) => Some(traffic.rate),
            Finding::Subacks(subacks) => Some(subacks.latency_us.p50),
            Finding::Memory(memory) => Some(memory.bytes_per_connection),
            Finding::Skipped { .. } | Finding::Failed { .. } => None,
        }
    }
}

impl Latency {
    pub(super) fn of(nanos: &Histogram<u64>) -> Self {
        let at = |quantile| nanos.value_at_quantile(quantile) as f64 / 1000.0;
        Self { p50: at(0.5), p90: at(0.9), p99: at(0.99), p999: at(0.999), max: at(1.0) }
    }
}

impl Loss {
    pub fn is_none(self) -> bool {
        self.gaps == 0 && self.repeats == 0
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Traffic(traffic) => traffic.fmt(f),
            Self::Subacks(Subacks { subacks, latency_us, turn_us }) => {
                let [p50, p99, turn] = [latency_us.p50, latency_us.p99, *turn_us].map(latency);
                write!(f, "{p50:>9}  p99 {p99:>7}  with UNSUBACK {turn:>7}  {subacks} times")
            }
            Self::Memory(Memory { connections, bytes_per_connection, .. }) => {
                let each = figure(Scenario::Idle, *bytes_per_connection);
                write!(f, "{each:>9}  for each of {connections} connections")
            }
            Self::Skipped { skipped } => write!(f, "skipped: {skipped}"),
            Self::Failed { error } => write!(f, "DOES NOT COUNT: {error}"),
        }
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Latency { p50, p99, p999, .. } = self.latency_us;
        let [p50, p99, p999] = [p50, p99, p999].map(latency);
        write!(f, "{:>9}  p50 {p50:>7}  p99 {p99:>7}  p99.9 {p999:>7}", rate(self.rate))?;
        write!(f, "  CPU: load {:>4}", percent(self.load_cpu))?;
        if let Some(share) = self.broker_cpu {
            write!(f, ", broker {:>4}", percent(share))?;
        }
        match self.loss {
            loss if loss.is_none() => write!(f, "  no loss"),
            Loss { gaps, repeats } => write!(f, "  DOES NOT COUNT: {gaps} gaps, {repeats} repeats"),
        }?;
        self.periods.iter().try_for_each(|period| write!(f, "\n    {period}"))
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>9}  p99 {:>7}", rate(self.rate), latency(self.p99_us))?;
        let sizes = [("memory", self.resident_bytes), ("disk", self.disk_bytes)];
        let mut known = sizes.into_iter().filter_map(|(name, bytes)| Some((name, bytes? >> 20)));
        known.try_for_each(|(name, mib)| write!(f, "  {name} {mib} MiB"))
    }
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}

/// A headline figure with its unit.
pub fn figure(scenario: Scenario, value: f64) -> String {
    match scenario {
        _ if scenario.is_a_latency() => latency(value),
        Scenario::Idle => format!("{:.1} KiB", value / 1024.0),
        _ => rate(value),
    }
}

fn rate(per_second: f64) -> String {
    match per_second {
        ..1e3 => format!("{per_second:.0}/s"),
        ..1e5 => format!("{:.1}k/s", per_second / 1e3),
        _ => format!("{}k/s", indicatif::HumanCount((per_second / 1e3).round() as u64)),
    }
}

pub fn latency(micros: f64) -> String {
    match micros {
        ..1e2 => format!("{micros:.1} µs"),
        ..1e3 => format!("{micros:.0} µs"),
        ..1e5 => format!("{:.1} ms", micros / 1e3),
        _ => format!("{:.0} ms", micros / 1e3),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}
