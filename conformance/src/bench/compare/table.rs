//! The medians and ratios of a comparison, and their Markdown.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use super::broker::{Broker, Kind};
use super::{Report, Run};
use crate::bench::outcome::{figure, latency, median, percent};
use crate::bench::{Finding, Scenario, Traffic};

/// One scenario's medians over the runs that count.
#[derive(Serialize)]
pub struct Row {
    pub scenario: Scenario,
    /// In the order of the report's brokers.
    pub medians: Vec<Option<f64>>,
    /// The first broker's median divided by the second's.
    ratio: Option<f64>,
}

impl Row {
    pub fn new(scenario: Scenario, brokers: impl Iterator<Item = Kind>, runs: &[Run]) -> Self {
        let median_of = |kind| median(headlines(runs, scenario, kind));
        let medians: Vec<_> = brokers.map(median_of).collect();
        let ratio = match medians[..] {
            [Some(first), Some(second), ..] if second > 0.0 => Some(first / second),
            _ => None,
        };
        Self { scenario, medians, ratio }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", markdown(&self.summary()))?;
        writeln!(f, "{}", markdown(&self.details()))?;
        if let threads @ [_head, _, ..] = &self.threads()[..] {
            writeln!(f, "{}", markdown(threads))?;
        }
        self.ratios.iter().try_for_each(|ratio| writeln!(f, "- {ratio}."))?;
        writeln!(f, "- Medians of {} × {}.", self.rounds, self.settings)?;
        writeln!(f, "- For times and for idle, lower is better.")?;
        writeln!(f, "- Machine: {}.", self.machine)?;
        self.notes.iter().try_for_each(|note| writeln!(f, "- {note}"))?;
        for Run { broker, round, outcome } in &self.runs {
            if outcome.is_failure() {
                let (scenario, finding) = (outcome.scenario, outcome.finding.to_string());
                writeln!(f, "- {broker}, {scenario}, round {round}: {}", finding.trim())?;
            }
        }
        Ok(())
    }
}

impl Report {
    fn summary(&self) -> Vec<Vec<String>> {
        let mut head = vec!["Scenario".to_owned()];
        head.extend(self.brokers.iter().map(Broker::title));
        if let [first, second, ..] = &self.brokers[..] {
            head.push(format!("{} ÷ {}", first.kind, second.kind));
        }
        let columns = head.len();
        let rows = self.rows.iter().map(|Row { scenario, medians, ratio }| {
            let mut cells = vec![scenario.to_string()];
            cells.extend(medians.iter().map(|&each| cell(each, |value| figure(*scenario, value))));
            cells.push(cell(*ratio, |ratio| format!("{ratio:.2}×")));
            cells.truncate(columns);
            cells
        });
        [head].into_iter().chain(rows).collect()
    }

    fn details(&self) -> Vec<Vec<String>> {
        let head = "Scenario,Broker,Range,p50,p99,Broker CPU,Load CPU,Broker CPU per delivery,\
                    Written ÷ payload,Peak memory";
        let mut rows = vec![head.split(',').map(String::from).collect()];
        for row in &self.rows {
            rows.extend(self.brokers.iter().map(|broker| self.detail(row.scenario, broker.kind)));
        }
        rows
    }

    fn detail(&self, scenario: Scenario, kind: Kind) -> Vec<String> {
        let headlines = headlines(&self.runs, scenario, kind);
        let bound = |value: Option<&f64>| cell(value.copied(), |value| figure(scenario, value));
        let median_of = |part: fn(&Traffic) -> _| median_of(&self.runs, scenario, kind, part);
        let nanos = |seconds: f64| format!("{:.0} ns", seconds * 1e9);
        let mib = |bytes: f64| format!("{:.0} MiB", bytes / f64::from(1 << 20));
        vec![
            scenario.to_string(),
            kind.to_string(),
            format!("{} to {}", bound(headlines.first()), bound(headlines.last())),
            cell(median_of(|run| Some(run.latency_us.p50)), latency),
            cell(median_of(|run| Some(run.latency_us.p99)), latency),
            cell(median_of(|run| run.broker_cpu), percent),
            cell(median_of(|run| Some(run.load_cpu)), percent),
            cell(median_of(cpu_per_delivery), nanos),
            cell(median_of(|run| run.footprint.write_amplification), |it| format!("{it:.2}×")),
            cell(median_of(|run| Some(run.footprint.peak_resident_bytes? as f64)), mib),
        ]
    }

    fn threads(&self) -> Vec<Vec<String>> {
        let head = ["Scenario", "Broker", "Each thread's share of the broker's CPU"];
        let mut rows = vec![head.map(String::from).into()];
        for &Row { scenario, .. } in &self.rows {
            for kind in self.brokers.iter().map(|it| it.kind).filter(|kind| kind.is_keelmq()) {
                let shares = thread_shares(&self.runs, scenario, kind);
                if !shares.is_empty() {
                    rows.push(vec![scenario.to_string(), kind.to_string(), shares.join(", ")]);
                }
            }
        }
        rows
    }
}

/// The median share of each thread, by name, unless it rounds to nothing.
fn thread_shares(runs: &[Run], scenario: Scenario, kind: Kind) -> Vec<String> {
    let names = traffic(runs, scenario, kind).flat_map(|run| run.footprint.threads.keys());
    let describe = |name: &String| {
        let share = |run: &Traffic| run.footprint.threads.get(name).copied().or(Some(0.0));
        let share = median_of(runs, scenario, kind, share).filter(|&share| share > 0.005)?;
        Some(format!("{name} {}", percent(share)))
    };
    BTreeSet::from_iter(names).into_iter().filter_map(describe).collect()
}

/// In seconds.
pub fn cpu_per_delivery(run: &Traffic) -> Option<f64> {
    Some(run.broker_cpu? / run.rate)
}

pub fn median_of(
    runs: &[Run],
    scenario: Scenario,
    kind: Kind,
    part: impl Fn(&Traffic) -> Option<f64>,
) -> Option<f64> {
    median(traffic(runs, scenario, kind).filter_map(part).collect())
}

fn traffic(runs: &[Run], scenario: Scenario, kind: Kind) -> impl Iterator<Item = &Traffic> {
    counted(runs, scenario, kind).filter_map(|run| match &run.outcome.finding {
        Finding::Traffic(traffic) => Some(traffic),
        _ => None,
    })
}

pub fn counted(runs: &[Run], scenario: Scenario, kind: Kind) -> impl Iterator<Item = &Run> {
    let wanted = move |run: &&Run| run.broker == kind && run.outcome.scenario == scenario;
    runs.iter().filter(wanted).filter(|run| run.outcome.counts)
}

/// In rising order.
pub fn headlines(runs: &[Run], scenario: Scenario, kind: Kind) -> Vec<f64> {
    let runs = counted(runs, scenario, kind);
    let mut values: Vec<_> = runs.filter_map(|run| run.outcome.headline()).collect();
    values.sort_by(f64::total_cmp);
    values
}

fn cell(value: Option<f64>, show: impl Fn(f64) -> String) -> String {
    value.map_or_else(|| "-".to_owned(), show)
}

/// The first row is the head. Columns are padded, so that the table also reads in a terminal.
fn markdown(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..rows[0].len()).filter_map(width).collect();
    let line = |cells: &Vec<String>| {
        let padded = cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}"));
        format!("| {} |\n", padded.collect::<Vec<_>>().join(" | "))
    };
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
    [&rows[0], &rule].into_iter().chain(&rows[1..]).map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::compare::Ratio;
    use crate::bench::{Footprint, Latency, Loss, Outcome};

    fn run(broker: Kind, rate: f64, gaps: u64) -> Run {
        run_of(Scenario::Firehose, broker, rate, gaps)
    }

    /// `figure` is both its rate and its median latency.
    fn run_of(scenario: Scenario, broker: Kind, figure: f64, gaps: u64) -> Run {
        let traffic = Traffic {
            seconds: 1.0,
            deliveries: figure as u64,
            rate: figure,
            latency_us: Latency { p50: figure, p90: 1.0, p99: 1.0, p999: 1.0, max: 1.0 },
            loss: Loss { gaps, repeats: 0 },
            load_cpu: 0.5,
            broker_cpu: Some(1.0),
            footprint: Footprint::default(),
            periods: Vec::new(),
        };
        let outcome = Outcome::new(scenario, Ok(Finding::Traffic(traffic)));
        Run { broker, round: 1, outcome }
    }

    #[test]
    fn medians_and_ratios_leave_out_runs_with_loss() {
        let ours = [(900.0, 0), (100.0, 0), (300.0, 0)].map(|(r, g)| run(Kind::KeelMQ, r, g));
        let theirs = [(100.0, 0), (5000.0, 1), (200.0, 0)].map(|(r, g)| run(Kind::FlashMQ, r, g));
        let runs: Vec<_> = ours.into_iter().chain(theirs).collect();
        let brokers = [Kind::KeelMQ, Kind::FlashMQ, Kind::Mosquitto];
        let row = Row::new(Scenario::Firehose, brokers.into_iter(), &runs);
        assert_eq!(row.medians, [Some(300.0), Some(150.0), None]);
        assert_eq!(row.ratio, Some(2.0));
    }

    #[test]
    fn keelmq_is_held_to_the_disk_to_a_plain_filter_and_to_a_lone_node() {
        let runs = [
            (Scenario::DurablePing, Kind::KeelMQ, 450.0),
            (Scenario::DurablePing, Kind::FlashMQ, 100.0),
            (Scenario::Suback, Kind::ThreeReplicas, 100.0),
            (Scenario::SubackWildcard, Kind::ThreeReplicas, 500.0),
            (Scenario::Durable1, Kind::ThreeReplicas, 100.0),
            (Scenario::Durable1, Kind::KeelMQ, 400.0),
        ];
        let runs = runs.map(|(scenario, kind, figure)| run_of(scenario, kind, figure, 0));
        let kinds = [Kind::ThreeReplicas, Kind::KeelMQ, Kind::FlashMQ];
        let ratios = Ratio::all(&kinds, &[Scenario::Durable1], &runs, 200.0);
        let expected = [
            "3 replicas, suback-wildcard: time ÷ a plain filter's = 5.00×",
            "3 replicas, durable-1: CPU per delivery ÷ a lone node's = 4.00×",
            "KeelMQ, durable-ping: latency ÷ (one sync + FlashMQ's) = 1.50×",
        ];
        assert_eq!(Vec::from_iter(ratios.iter().map(Ratio::to_string)), expected);
    }
}
