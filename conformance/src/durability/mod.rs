//! Finds what a broker loses, repeats or reorders when it crashes.
//!
//! Publishers and persistent subscribers work while the caller injects faults. What they were told
//! and what they got is a [`History`], which [`check`] judges once everything has drained.
//!
//! ```no_run
//! use keelmq_conformance::durability::{self, Options};
//!
//! # fn kill_and_restart() -> std::io::Result<()> { Ok(()) }
//! # fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let targets = ["mqtt://127.0.0.1:1883".parse()?];
//! let options = Options { rounds: 5, ..Options::default() };
//! let report = durability::run_blocking(&targets, &options, |_round| Ok(kill_and_restart()?))?;
//! assert!(report.verdict.passed(), "{report}");
//! # Ok(()) }
//! ```

mod checker;
pub mod cli;
mod history;
mod publisher;
mod retained;
mod session;
mod state;
mod subscriber;
mod workload;

use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;
use std::{fmt, io, thread};

use clap::Parser;
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};

pub(crate) use self::checker::is_complete;
pub use self::checker::{Verdict, Violations, check};
pub use self::history::{History, MessageId, Published, Received};

use crate::client;
use crate::target::Target;
use crate::wire::Version;

#[derive(Clone, Debug, Parser)]
#[group(id = "workload")]
pub struct Options {
    /// How many faults to inject
    #[arg(long, default_value = "10")]
    pub rounds: usize,
    /// Mean time under load between a recovery and the next fault
    #[arg(long, default_value = "500ms", value_parser = humantime::parse_duration)]
    pub interval: Duration,
    /// Seed for the timing of faults [default: random]
    #[arg(long)]
    pub seed: Option<u64>,
    /// MQTT version: 3.1.1 or 5
    #[arg(long, value_name = "VERSION", default_value = "3.1.1", hide_possible_values = true)]
    pub mqtt: Version,
    /// Publishers, which alternate between QoS 1 and QoS 2
    #[arg(long, value_name = "COUNT", default_value = "4")]
    pub publishers: NonZeroU16,
    /// Subscribers that stay connected
    #[arg(long, value_name = "COUNT", default_value = "2")]
    pub online: u16,
    /// Subscribers that are away until the last fault is over
    #[arg(long, value_name = "COUNT", default_value = "2")]
    pub offline: u16,
    /// Messages that a publisher may have in flight
    #[arg(long, value_name = "MESSAGES", default_value = "16")]
    pub window: NonZeroU16,
    /// Messages a second for each publisher [default: as many as are acknowledged]
    #[arg(long, value_name = "MESSAGES")]
    pub rate: Option<NonZeroU32>,
    /// How long the broker may take to serve every client again after a fault
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
    pub recovery: Duration,
    /// How long a connected subscriber waits in silence before what is missing counts as lost
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    pub patience: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self::parse_from(["durability"])
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub seed: u64,
    pub faults: usize,
    /// Connections that broke. None at all suggests that the faults missed the broker.
    pub broken_connections: usize,
    /// Why the run's sessions and retained messages could not be removed, if they could not.
    pub cleanup_error: Option<String>,
    pub verdict: Verdict,
}

/// Why there is no verdict.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Options(&'static str),
    #[error(transparent)]
    Client(#[from] client::Error),
    #[error("the broker granted QoS {0}, and the suite needs QoS 2")]
    Granted(u8),
    #[error("fault {round} could not be injected: {cause}")]
    Fault { round: usize, cause: FaultError },
    #[error("after {faults} faults, {stuck} within {waited:?} (--recovery); last problem: {last}")]
    NoRecovery { faults: usize, stuck: String, waited: Duration, last: String },
    #[error("{0} was sent ten times as much as was published, and still not all of it")]
    Flood(String),
    #[error("cannot run the clients: {0}")]
    Runtime(#[from] io::Error),
}

pub type FaultError = Box<dyn std::error::Error + Send + Sync>;

/// Runs the suite, calling `fault` with each round's number, from 1.
///
/// Clients are spread over `targets`, and move to the next when a connection fails. `fault` returns
/// once the broker is free to recover, and the next waits until every publisher is served again.
/// The clients have a thread of their own, so they keep working even if `fault` blocks.
pub async fn run(
    targets: &[Target],
    options: &Options,
    mut fault: impl AsyncFnMut(usize) -> Result<(), FaultError>,
) -> Result<Report, Error> {
    let mut requests = start(targets, options)?;
    loop {
        match requests.recv().await.expect("the clients' thread panicked") {
            Request::Fault(round, done) => drop(done.send(fault(round).await)),
            Request::End(result) => return *result,
        }
    }
}

/// [`run`], for a caller that is outside any async runtime.
pub fn run_blocking(
    targets: &[Target],
    options: &Options,
    mut fault: impl FnMut(usize) -> Result<(), FaultError>,
) -> Result<Report, Error> {
    runtime()?.block_on(run(targets, options, async |round| fault(round)))
}

/// What the clients' thread asks of the caller.
enum Request {
    Fault(usize, oneshot::Sender<Result<(), FaultError>>),
    End(Box<Result<Report, Error>>),
}

fn start(targets: &[Target], options: &Options) -> Result<mpsc::UnboundedReceiver<Request>, Error> {
    if targets.is_empty() {
        return Err(Error::Options("name at least one broker"));
    }
    if options.mqtt == Version::V31 {
        return Err(Error::Options("MQTT 3.1 cannot tell whether a session survived (--mqtt)"));
    }
    if options.online == 0 && options.offline == 0 {
        return Err(Error::Options("there must be a subscriber (--online, --offline)"));
    }
    let (targets, options, runtime) = (targets.to_vec(), options.clone(), runtime()?);
    let (requests, receiver) = mpsc::unbounded_channel();
    thread::Builder::new().name("durability".to_owned()).spawn(move || {
        let running = workload::run(state::RunState::new(targets, options), &requests);
        let result = runtime.block_on(running);
        // This fails only if the caller has gone.
        let _ = requests.send(Request::End(Box::new(result)));
    })?;
    Ok(receiver)
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, faults, broken_connections, cleanup_error, verdict } = self;
        writeln!(f, "{faults} faults broke {broken_connections} connections (seed {seed})")?;
        if *faults > 0 && *broken_connections == 0 {
            writeln!(f, "warning: no client noticed a fault")?;
        }
        if let Some(error) = cleanup_error {
            writeln!(f, "warning: sessions or retained messages may be left behind: {error}")?;
        }
        verdict.fmt(f)
    }
}
