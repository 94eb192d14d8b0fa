//! Checks any MQTT broker against the standards.

use std::error::Error;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};
use keelmq_conformance::report::{Outcome, Report};
use keelmq_conformance::statement::statements;
use keelmq_conformance::suite::{self, Selection, Suite};
use keelmq_conformance::target::{Options, Target};
use keelmq_conformance::{durability, overload};

const EXIT_CODES: &str =
    "Exit status: 0 if nothing failed, 1 if something did, 2 if the suite could not run.";

/// Checks any MQTT broker against the MQTT 5 and 3.1.1 standards
#[derive(Parser)]
#[command(name = "keelmq-conformance", version, after_help = EXIT_CODES)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// mqtt://, mqtts://, ws:// or wss://; with several, clients are spread over them as nodes of one cluster
    #[arg(value_name = "URL", required_unless_present = "list")]
    urls: Vec<String>,
    /// Topic below which the cases work
    #[arg(long, value_name = "TOPIC", default_value = "conformance")]
    prefix: String,
    /// How long to wait for something that must happen
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = timeout)]
    timeout: Duration,
    /// Cases to run at once
    #[arg(short, long, value_name = "N", default_value = "32")]
    jobs: NonZeroUsize,
    /// Fail on what the standard only discourages, such as overlooking an invalid MQTT 5 packet
    #[arg(long)]
    strict: bool,
    /// List the statements and their cases instead of running
    #[arg(long)]
    list: bool,
    #[command(flatten, next_help_heading = "Connection")]
    options: Options,
    #[command(flatten, next_help_heading = "Filters")]
    selection: Selection,
    /// Write a JSON report
    #[arg(long, value_name = "FILE", help_heading = "Reports")]
    json: Option<PathBuf>,
    /// Write a JUnit XML report
    #[arg(long, value_name = "FILE", help_heading = "Reports")]
    junit: Option<PathBuf>,
    /// Write a self-contained HTML report
    #[arg(long, value_name = "FILE", help_heading = "Reports")]
    html: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Kill and restart a broker under load, and count lost, duplicated and reordered messages
    Durability(Box<durability::cli::Args>),
    /// Start KeelMQ, overload it, and measure what well-behaved clients and its memory make of that
    Overload(Box<overload::Args>),
    /// One process of `overload --only crowd`
    #[command(hide = true)]
    Crowd(overload::crowd::Args),
}

fn timeout(text: &str) -> Result<Duration, Box<dyn Error + Send + Sync>> {
    let duration = humantime::parse_duration(text)?;
    let sensible = Duration::from_millis(1)..=Duration::from_secs(3600);
    if sensible.contains(&duration) {
        Ok(duration)
    } else {
        Err("it must be between 1ms and 1h".into())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    let passed = match cli.command {
        Some(Command::Durability(args)) => return durability::cli::run(*args).await,
        Some(Command::Overload(args)) => run_overload(&args).await,
        Some(Command::Crowd(args)) => args.serve().await.map(|()| true).map_err(Into::into),
        None => run(cli).await,
    };
    match passed {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("keelmq-conformance: {error}");
            ExitCode::from(2)
        }
    }
}

/// Whether nothing failed.
async fn run(cli: Cli) -> Result<bool, Box<dyn Error>> {
    if cli.list {
        let list = Some(list(&cli.selection)).filter(|list| !list.is_empty());
        print(&list.ok_or("no statement matches the filters")?)?;
        return Ok(true);
    }
    let targets =
        cli.urls.iter().map(|url| Target::new(url, &cli.options)).collect::<Result<_, _>>()?;
    let Cli { selection, prefix, timeout, strict, .. } = cli;
    let suite = Suite { targets, selection, prefix, timeout, jobs: cli.jobs.get(), strict };

    let report = run_with_bar(&suite).await?;
    print(&report.to_string())?;
    for (path, text) in
        [(cli.json, report.json()), (cli.junit, report.junit()), (cli.html, report.html())]
    {
        let Some(path) = path else { continue };
        let written = std::fs::write(&path, text);
        written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    Ok(report.summary.failed == 0)
}

async fn run_overload(args: &overload::Args) -> Result<bool, Box<dyn Error>> {
    let report = overload::run(args).await?;
    print(&if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() })?;
    print("\n")?;
    Ok(report.passed())
}

async fn run_with_bar(suite: &Suite) -> Result<Report, Box<dyn Error>> {
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{bar:40} {pos}/{len} {elapsed} {msg}")?);
    let mut failed = 0;
    let report = suite.run_with_progress(|result, total| {
        if result.outcome == Outcome::Failed {
            failed += 1;
            bar.set_message(format!("{failed} failed"));
        }
        bar.set_length(total as u64);
        bar.inc(1);
    });
    let report = report.await;
    bar.finish_and_clear();
    Ok(report?)
}

fn list(selection: &Selection) -> String {
    let mut lines = Vec::new();
    for statement in statements().iter().filter(|statement| selection.includes(statement)) {
        lines.push(format!(
            "MQTT {} [MQTT-{}] {}\n",
            statement.version, statement.id, statement.text
        ));
        lines.extend(statement.untested.map(|why| format!("    {why}\n")));
        lines.extend(suite::cases_for(statement).iter().map(|name| format!("    case: {name}\n")));
    }
    lines.concat()
}

/// A reader that stops early, such as `head`, changes neither the reports nor the exit status.
fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
