//! What a run found, and whether it passed.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::Phase;
use super::latency::{Latency, Probe};
use super::usage::Usage;
use crate::durability::Verdict;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The phases that began. A node's death ends the run.
    pub phases: Vec<PhaseReport>,
    pub nodes: Vec<NodeReport>,
    pub loads: Vec<LoadReport>,
    /// `None` if the subscribers could not read their queues at the end.
    pub traffic: Option<Verdict>,
    /// How often a well-behaved client was dropped, refused or left waiting, or a load gave up.
    pub failures: BTreeMap<String, usize>,
}

#[derive(Debug, Serialize)]
pub struct PhaseReport {
    pub phase: Phase,
    pub seconds: f64,
    pub latency: BTreeMap<Probe, Latency>,
    pub nodes: Vec<Usage>,
}

#[derive(Debug, Serialize)]
pub struct NodeReport {
    pub name: String,
    /// The kernel's high-water mark.
    pub peak_resident_bytes: u64,
    pub log_bytes: u64,
    /// `None` outside a container.
    pub oom_killed: Option<bool>,
    pub death: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct LoadReport {
    pub name: &'static str,
    pub count: usize,
    /// What the load got done, and how the broker answered.
    pub figures: BTreeMap<String, f64>,
}

impl Report {
    /// Speed and memory are reported and not judged, since they depend on the machine.
    pub fn passed(&self) -> bool {
        self.traffic.as_ref().is_some_and(Verdict::passed)
            && self.failures.is_empty()
            && self.nodes.iter().all(|node| node.death.is_none())
    }

    fn write_loads(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:18}{:>9}  What happened", "Load", "Count")?;
        for LoadReport { name, count, figures } in &self.loads {
            let figure =
                |(name, value): (_, &f64)| format!("{name}: {}", (value * 10.0).round() / 10.0);
            let figures = Vec::from_iter(figures.iter().map(figure)).join(", ");
            writeln!(f, "{name:18}{count:>9}  {figures}")?;
        }
        writeln!(f)
    }

    fn write_latency(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:23}Phase       Count    p50 ms    p99 ms    max ms", "Wait for")?;
        let rows = self.phases.iter().flat_map(|report| {
            report.latency.iter().map(|(probe, latency)| ((probe, report.phase), latency))
        });
        for ((probe, phase), latency) in BTreeMap::from_iter(rows) {
            let Latency { count, p50_ms, p99_ms, max_ms } = latency;
            writeln!(f, "{probe:23}{phase:9}{count:>8}{p50_ms:>10.1}{p99_ms:>10.1}{max_ms:>10.1}")?;
        }
        writeln!(f)
    }

    fn write_node(&self, f: &mut fmt::Formatter<'_>, index: usize) -> fmt::Result {
        let NodeReport { name, peak_resident_bytes, log_bytes, oom_killed, death } =
            &self.nodes[index];
        writeln!(
            f,
            "{name:9} Seconds   CPU s  Peak RSS MiB  Last RSS MiB  Peak anon MiB   Log bytes"
        )?;
        for PhaseReport { phase, seconds, nodes, .. } in &self.phases {
            let usage @ Usage { cpu_seconds, log_bytes, .. } = &nodes[index];
            let (peak, last) = (mib(usage.peak_resident_bytes), mib(usage.last_resident_bytes));
            let anonymous = usage.peak_anonymous_bytes.map_or("-".into(), mib);
            write!(f, "{phase:9}{seconds:>8.1}{cpu_seconds:>8.1}")?;
            writeln!(f, "{peak:>14}{last:>14}{anonymous:>15}{log_bytes:>12}")?;
        }
        write!(f, "RSS high-water mark {} MiB, log {log_bytes} bytes", mib(*peak_resident_bytes))?;
        match oom_killed {
            Some(true) => writeln!(f, ", killed for lack of memory")?,
            Some(false) => writeln!(f, ", not killed for lack of memory")?,
            None => writeln!(f)?,
        }
        death.iter().try_for_each(|death| writeln!(f, "{name} died: {death}"))?;
        writeln!(f)
    }

    fn write_traffic(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(verdict @ Verdict { acknowledged, delivered, .. }) = &self.traffic else {
            return writeln!(f, "Loss is unknown: the subscribers could not read their queues.");
        };
        writeln!(f, "Numbered messages: {acknowledged} acknowledged, {delivered} deliveries")?;
        for (name, violations) in [
            ("lost", &verdict.lost),
            ("duplicated at QoS 2", &verdict.duplicated),
            ("reordered", &verdict.reordered),
            ("corrupt", &verdict.corrupt),
            ("lost sessions", &verdict.lost_sessions),
        ] {
            writeln!(f, "  {name}: {}", violations.count)?;
            violations.examples.iter().try_for_each(|example| writeln!(f, "    {example}"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_loads(f)?;
        self.write_latency(f)?;
        (0..self.nodes.len()).try_for_each(|index| self.write_node(f, index))?;
        self.write_traffic(f)?;
        for (failure, count) in &self.failures {
            writeln!(f, "Failure ({count}x): {failure}")?;
        }
        write!(f, "{}", if self.passed() { "PASSED" } else { "FAILED" })
    }
}

fn mib(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 20))
}
