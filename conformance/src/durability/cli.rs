//! `keelmq-conformance durability URL`: the suite, with shell commands as its faults.

use std::io::{self, Write};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish};
use tokio::process::Command;

use super::{FaultError, Options, Report};
use crate::target::{self, Target};

#[derive(Debug, clap::Args)]
#[group(id = "durability")]
// So that a script can give defaults, and its caller other values.
#[command(args_override_self = true)]
pub struct Args {
    /// The broker, or each node of a cluster
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
    /// Shell command that kills the broker. $ROUND counts from 1
    #[arg(long, value_name = "CMD")]
    kill: String,
    /// Shell command that starts it again and returns, so end it with & if need be
    #[arg(long, value_name = "CMD")]
    restart: String,
    /// Time between the two commands
    #[arg(long, default_value = "200ms", value_parser = humantime::parse_duration)]
    downtime: Duration,
    #[command(flatten)]
    options: Options,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Connection")]
    connection: target::Options,
}

/// Prints the report. The exit status is 0 if it passed, 1 if it failed and 2 without a verdict.
pub async fn run(args: Args) -> ExitCode {
    match report(&args).await {
        Ok(report) if report.verdict.passed() => ExitCode::SUCCESS,
        Ok(_) => ExitCode::from(1),
        Err(error) => {
            eprintln!("keelmq-conformance: {error}");
            ExitCode::from(2)
        }
    }
}

async fn report(args: &Args) -> Result<Report, FaultError> {
    let targets = args.urls.iter().map(|url| Target::new(url, &args.connection));
    let targets = targets.collect::<Result<Vec<_>, _>>()?;
    // The last step is the drain.
    let bar =
        ProgressBar::new(args.options.rounds as u64 + 1).with_finish(ProgressFinish::AndClear);
    let fault = async |round| {
        shell(&args.kill, round, args.options.recovery).await?;
        tokio::time::sleep(args.downtime).await;
        shell(&args.restart, round, args.options.recovery).await?;
        bar.inc(1);
        Ok(())
    };
    let report = super::run(&targets, &args.options, fault).await?;
    drop(bar);
    let text = if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    writeln!(io::stdout(), "{text}")?;
    Ok(report)
}

async fn shell(script: &str, round: usize, limit: Duration) -> Result<(), FaultError> {
    // A file and not a pipe, which a broker started in the background would hold open.
    let log = tempfile::NamedTempFile::new()?;
    let mut command = Command::new("sh");
    command.args(["-c", script]).env("ROUND", round.to_string()).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(log.as_file().try_clone()?);
    let status = command.stderr(log.as_file().try_clone()?).status();
    let Ok(status) = tokio::time::timeout(limit, status).await else {
        return Err(format!("`{script}` did not return within {limit:?} (--recovery)").into());
    };
    let status = status?;
    if status.success() {
        return Ok(());
    }
    let output = std::fs::read(log.path())?;
    Err(format!("`{script}` failed ({status}): {}", String::from_utf8_lossy(&output).trim()).into())
}
