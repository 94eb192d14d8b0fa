//! The command line of the benchmark.

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use keelmq_conformance::bench::{compare, relay, single};

/// Loads any MQTT broker, and reports rate, latency and loss.
#[derive(Parser)]
#[command(name = "keelmq-bench", version, arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(after_help = "Exit status: 0 every run counts, 1 loss or a failed run, 2 could not run.")]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    single: single::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Start KeelMQ and its peers in turn, and print medians and ratios
    Compare(compare::Args),
    /// What `compare --floor` starts
    #[command(hide = true)]
    Relay(relay::Args),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    let all_count = match cli.command {
        Some(Command::Compare(args)) => compare::run(args).await,
        Some(Command::Relay(args)) => relay::run(args).await,
        None => single::run(cli.single).await,
    };
    match all_count {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("keelmq-bench: {error}");
            ExitCode::from(2)
        }
    }
}
