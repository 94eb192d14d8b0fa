//! `keelmq-bench URL`: runs the scenarios against one broker that is already serving.

use std::fmt::Display;
use std::io::{self, Write};
use std::num::NonZeroUsize;

use serde::Serialize;

use super::clients::Clients;
use super::outcome::{figure, median};
use super::{Error, Outcome, Progress, Scenario, Settings, Subject, measure, process};
use crate::target::{self, Target};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The broker, such as mqtt://127.0.0.1:1883; also mqtts, ws and wss
    #[arg(required = true)]
    url: Option<String>,
    /// Another node of its cluster, for the subscribers to connect to
    #[arg(long, value_name = "URL")]
    subscribe_at: Option<String>,
    /// The broker's process on this machine, for its CPU share and for the idle scenario. Repeat it for each node
    #[arg(long = "pid", value_name = "PID")]
    pids: Vec<u32>,
    /// How many times to run each scenario
    #[arg(long, short, default_value = "1")]
    rounds: NonZeroUsize,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten, next_help_heading = "Connection")]
    connection: target::Options,
}

#[derive(Serialize)]
struct Report<'a> {
    target: String,
    subscribe_at: String,
    settings: &'a Settings,
    rounds: NonZeroUsize,
    summary: Vec<Summary>,
    runs: &'a [Outcome],
}

/// One scenario's headline figure, over the runs that count.
#[derive(Serialize)]
struct Summary {
    scenario: Scenario,
    counted: usize,
    median: f64,
}

impl Summary {
    fn new(scenario: Scenario, runs: &[Outcome]) -> Option<Self> {
        let runs = runs.iter().filter(|run| run.scenario == scenario);
        let headlines: Vec<_> = runs.filter_map(Outcome::headline).collect();
        Some(Self { scenario, counted: headlines.len(), median: median(headlines)? })
    }
}

impl Args {
    fn subject(&self) -> Result<Subject, Error> {
        let target = |url| Target::new(url, &self.connection).map_err(Error::setup);
        let url = self.url.as_deref().unwrap_or_default();
        if self.pids.is_empty() && self.settings.names(Scenario::Idle) {
            return Err(Error::setup(super::NEEDS_PID));
        }
        process::usage(&self.pids)?;
        Ok(Subject {
            publish_at: target(url)?,
            subscribe_at: target(self.subscribe_at.as_deref().unwrap_or(url))?,
            pids: self.pids.clone(),
            has_stream: self.settings.names(Scenario::Replay),
            folder: None,
        })
    }
}

/// Prints the results, and says whether every run counts.
pub async fn run(args: Args) -> Result<bool, Error> {
    let (subject, Args { rounds, settings, .. }) = (args.subject()?, args);
    let scenarios = settings.scenarios();
    let progress = Progress::new(rounds.get().saturating_mul(scenarios.len()))?;
    // A wrong address or password is the user's to fix, and no finding about the broker.
    let probe = Clients::new(&subject, &settings, &progress);
    probe.disconnect(probe.publishers(1).await?.into_iter().map(|each| each.stream)).await;

    let say = |line: String| if settings.json { Ok(()) } else { print(&progress, line) };
    let [target, subscribe_at] =
        [&subject.publish_at, &subject.subscribe_at].map(Target::to_string);
    let across = if subscribe_at == target { String::new() } else { format!(" to {subscribe_at}") };
    say(format!("{target}{across}: {settings}"))?;
    let mut runs = Vec::new();
    for &scenario in (0..rounds.get()).flat_map(|_| &scenarios) {
        progress.begin(scenario.to_string());
        let result = measure(&subject, scenario, &settings, &progress).await;
        progress.show(1.0)?;
        let outcome = Outcome::new(scenario, result);
        say(format!("{scenario:19} {}", outcome.finding))?;
        runs.push(outcome);
    }

    let summary = scenarios.iter().filter_map(|&each| Summary::new(each, &runs)).collect();
    if settings.json {
        let report =
            Report { target, subscribe_at, settings: &settings, rounds, summary, runs: &runs };
        print(&progress, serde_json::to_string_pretty(&report).map_err(Error::setup)?)?;
    } else if rounds.get() > 1 {
        say(String::new())?;
        for Summary { scenario, counted, median } in summary {
            say(format!("{scenario:19} {:>9}  median of {counted}", figure(scenario, median)))?;
        }
    }
    Ok(!runs.iter().any(Outcome::is_failure))
}

fn print(progress: &Progress, line: impl Display) -> Result<(), Error> {
    progress.suspend(|| writeln!(io::stdout(), "{line}")).map_err(Error::setup)
}
