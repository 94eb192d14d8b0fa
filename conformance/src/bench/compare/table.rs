//! The medians and ratios of a comparison, and their Markdown.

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
        writeln!(f, "- Medians of {} × {}.", self.rounds, self.settings)?;
        writeln!(f, "- For ping and idle, lower is better.")?;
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
        let head = "Scenario,Broker,Range,p50,p99,Broker CPU,Load CPU,Broker CPU per delivery";
        let mut rows = vec![head.split(',').map(String::from).collect()];
        for row in &self.rows {
            rows.extend(self.brokers.iter().map(|broker| self.detail(row.scenario, broker.kind)));
        }
        rows
    }

    fn detail(&self, scenario: Scenario, kind: Kind) -> Vec<String> {
        let headlines = headlines(&self.runs, scenario, kind);
        let bound = |value: Option<&f64>| cell(value.copied(), |value| figure(scenario, value));
        let median_of = |part: fn(&Traffic) -> Option<f64>| {
            let traffic = |run: &Run| match &run.outcome.finding {
                Finding::Traffic(traffic) => part(traffic),
                _ => None,
            };
            median(counted(&self.runs, scenario, kind).filter_map(traffic).collect())
        };
        let nanos = |seconds: f64| format!("{:.0} ns", seconds * 1e9);
        vec![
            scenario.to_string(),
            kind.to_string(),
            format!("{} to {}", bound(headlines.first()), bound(headlines.last())),
            cell(median_of(|run| Some(run.latency_us.p50)), latency),
            cell(median_of(|run| Some(run.latency_us.p99)), latency),
            cell(median_of(|run| run.broker_cpu), percent),
            cell(median_of(|run| Some(run.load_cpu)), percent),
            cell(median_of(|run| Some(run.broker_cpu? / run.rate)), nanos),
        ]
    }
}

fn counted(runs: &[Run], scenario: Scenario, kind: Kind) -> impl Iterator<Item = &Run> {
    let wanted = move |run: &&Run| run.broker == kind && run.outcome.scenario == scenario;
    runs.iter().filter(wanted).filter(|run| run.outcome.counts)
}

/// In rising order.
fn headlines(runs: &[Run], scenario: Scenario, kind: Kind) -> Vec<f64> {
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
    use crate::bench::{Latency, Loss, Outcome};

    fn run(broker: Kind, rate: f64, gaps: u64) -> Run {
        let traffic = Traffic {
            seconds: 1.0,
            deliveries: rate as u64,
            rate,
            latency_us: Latency { p50: 1.0, p90: 1.0, p99: 1.0, p999: 1.0, max: 1.0 },
            loss: Loss { gaps, repeats: 0 },
            load_cpu: 0.5,
            broker_cpu: None,
            periods: Vec::new(),
        };
        let outcome = Outcome::new(Scenario::Firehose, Ok(Finding::Traffic(traffic)));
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
}
