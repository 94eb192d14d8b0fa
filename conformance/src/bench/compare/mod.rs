//! `keelmq-bench compare`: starts each broker in turn and runs the same scenarios against it.

pub(crate) mod broker;
mod chart;
pub(crate) mod cluster;
mod disk;
mod machine;
mod ratio;
mod table;
mod tenant;
mod tls;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use futures_util::future::join_all;
use serde::Serialize;

use self::broker::{Broker, Kind, Running};
use self::chart::Chart;
use self::disk::Disk;
use self::machine::Machine;
use self::ratio::Ratio;
use self::table::Row;
use self::tls::Identity;
use super::{
    Error, Finding, Outcome, Progress, Scenario, Settings, Subject, measure, process, relay,
};

/// Where Debian installs Mosquitto, which is not on every user's `PATH`.
const SYSTEM_MOSQUITTO: &str = "/usr/sbin/mosquitto";

/// Only the replay scenario has it, since it would store the messages of the others too.
const STREAM: &str = "[[streams]]\nname = 'bench'\nfilter = 'site/#'\nmax_size = '1 TiB'\n";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The keelmq program
    #[arg(long, value_name = "PATH")]
    keelmq: Option<OsString>,
    /// The flashmq program. Without it, ratios are to Mosquitto
    #[arg(long, value_name = "PATH")]
    flashmq: Option<OsString>,
    /// The mosquitto program [default: the one on PATH or in /usr/sbin]
    #[arg(long, value_name = "PATH")]
    mosquitto: Option<OsString>,
    /// Leave Mosquitto out
    #[arg(long, conflicts_with = "mosquitto")]
    no_mosquitto: bool,
    /// Instead of the peers, run three KeelMQ nodes, with publishers on one and subscribers on another
    #[arg(long, requires = "keelmq", conflicts_with_all = ["flashmq", "mosquitto"])]
    cluster: bool,
    /// Also run KeelMQ with all clients in one tenant, as a stored user with a role
    #[arg(long, requires = "keelmq", conflicts_with = "cluster")]
    tenant: bool,
    /// Also run a relay that only copies bytes between the same sockets
    #[arg(long, conflicts_with_all = ["cluster", "subscriptions", "every"])]
    floor: bool,
    /// Connect over TLS, with a certificate that `openssl` makes for the run
    #[arg(long)]
    tls: bool,
    /// Draw the medians into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// How many times each broker runs each scenario
    #[arg(long, short, default_value = "3")]
    rounds: NonZeroUsize,
    /// Where the brokers' temporary folders go. It must be on a disk
    #[arg(long, default_value = "target")]
    dir: PathBuf,
    #[command(flatten)]
    settings: Settings,
}

/// Prints as Markdown.
#[derive(Serialize)]
struct Report {
    machine: Machine,
    settings: Settings,
    rounds: NonZeroUsize,
    brokers: Vec<Broker>,
    notes: Vec<String>,
    #[serde(rename = "summary")]
    rows: Vec<Row>,
    ratios: Vec<Ratio>,
    runs: Vec<Run>,
}

#[derive(Serialize)]
struct Run {
    broker: Kind,
    round: usize,
    #[serde(flatten)]
    outcome: Outcome,
}

impl Report {
    fn print(&self) -> io::Result<()> {
        if self.settings.json {
            writeln!(io::stdout(), "{}", serde_json::to_string_pretty(self)?)
        } else {
            write!(io::stdout(), "{self}")
        }
    }
}

/// Prints the comparison, and says whether every run counts. It pins the calling thread, so it
/// needs a single-threaded runtime.
pub async fn run(args: Args) -> Result<bool, Error> {
    let chart = args.chart.clone();
    let report = compare(args).await?;
    report.print().map_err(Error::setup)?;
    if let Some(file) = chart {
        fs::write(&file, format!("{}\n", Chart::of(&report))).map_err(|error| {
            Error::Setup(format!("cannot write {} (--chart): {error}", file.display()))
        })?;
    }
    Ok(!report.runs.iter().any(|run| run.outcome.is_failure()))
}

async fn compare(args: Args) -> Result<Report, Error> {
    let mut notes = Vec::new();
    if args.keelmq.is_some() {
        notes.extend(keelmq_overrides().map(|name| format!("{name} was set for KeelMQ.")));
    }
    let brokers = match args.keelmq.as_deref().filter(|_| args.cluster) {
        Some(program) => cluster::layouts(program, &mut notes).await?,
        None => brokers(&args, &mut notes).await?,
    };
    let bench = Bench::prepare(&args, &mut notes).await?;
    let Args { settings, rounds, .. } = args;
    let scenarios = settings.scenarios();
    // Brokers inherit the limit. A scenario that needs more than there is will say so.
    process::allow_connections(0)?;

    let progress = Progress::new(rounds.get().saturating_mul(scenarios.len() * brokers.len()))?;
    let (mut runs, mut disks) = (Vec::new(), Vec::new());
    for round in 1..=rounds.get() {
        disks.push(Disk::measure(&bench.folder).map_err(Error::setup)?);
        for &scenario in &scenarios {
            for broker in &brokers {
                let title = format!("{round}/{rounds} {scenario:19} {:10}", broker.kind);
                progress.begin(title.clone());
                let result = bench.run(broker, scenario, &settings, &progress).await?;
                progress.show(1.0)?;
                let outcome = Outcome::new(scenario, result);
                progress.suspend(|| eprintln!("{title} {}", outcome.finding));
                runs.push(Run { broker: broker.kind, round, outcome });
            }
        }
    }
    let machine = Machine::describe(Disk::median(&disks))?;
    let kinds: Vec<_> = brokers.iter().map(|broker| broker.kind).collect();
    let rows = scenarios.iter().map(|&each| Row::new(each, kinds.iter().copied(), &runs)).collect();
    let ratios = Ratio::all(&kinds, &scenarios, &runs, machine.disk.sync_us);
    Ok(Report { machine, settings, rounds, brokers, notes, rows, ratios, runs })
}

async fn brokers(args: &Args, notes: &mut Vec<String>) -> Result<Vec<Broker>, Error> {
    let mosquitto = match &args.mosquitto {
        None if !args.no_mosquitto => {
            let mut usual = ["mosquitto", SYSTEM_MOSQUITTO].into_iter().map(OsStr::new);
            let found = usual.find(|program| which::which(program).is_ok());
            notes.extend(found.is_none().then(|| "Mosquitto is not installed.".to_owned()));
            found
        }
        given => given.as_deref(),
    };
    if args.flashmq.is_none() {
        let instead = if mosquitto.is_some() { ", so ratios are to Mosquitto" } else { "" };
        notes.push(format!("FlashMQ was not given (--flashmq){instead}."));
    }
    let programs = [args.keelmq.as_deref(), args.flashmq.as_deref(), mosquitto];
    let mut brokers = Vec::new();
    for (kind, program) in [Kind::KeelMQ, Kind::FlashMQ, Kind::Mosquitto].into_iter().zip(programs)
    {
        if let Some(program) = program {
            brokers.push(Broker::inspect(kind, program).await?);
        }
    }
    if brokers.is_empty() {
        return Err(Error::setup("name a broker: --keelmq, --flashmq or --mosquitto"));
    }
    if let Some(program) = args.keelmq.as_deref().filter(|_| args.tenant) {
        brokers.push(Broker::inspect(Kind::Tenant, program).await?);
    }
    if args.floor {
        brokers.push(Broker::relay()?);
        notes.push("The relay only copies bytes between the same sockets.".to_owned());
    }
    Ok(brokers)
}

/// Variables that KeelMQ inherits and that take it off its defaults, which a report must disclose.
fn keelmq_overrides() -> impl Iterator<Item = String> {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.filter(|name| name.starts_with("KEELMQ_") && name.contains("__"))
}

/// Where brokers and the load run.
struct Bench {
    folder: PathBuf,
    broker_core: usize,
    load_core: usize,
    tls: Option<Identity>,
}

impl Bench {
    async fn prepare(args: &Args, notes: &mut Vec<String>) -> Result<Self, Error> {
        let cores = machine::allowed_cores().map_err(Error::setup)?;
        let broker_core = cores[0];
        let apart = cores.iter().find(|&&core| !machine::share_a_core(core, broker_core));
        let load_core = *apart.or(cores.last()).unwrap_or(&broker_core);
        notes.push(format!("The broker ran on CPU {broker_core} and the load on CPU {load_core}."));
        let folder = folder_on_disk(&args.dir).map_err(|error| {
            Error::Setup(format!("cannot use {} (--dir): {error}", args.dir.display()))
        })?;
        let tls = if args.tls { Some(Identity::make().await?) } else { None };
        notes.extend(args.tls.then(|| "All connections used TLS.".to_owned()));
        Ok(Self { folder, broker_core, load_core, tls })
    }

    /// The outer error says that the broker did not start, the inner that it failed under load.
    async fn run(
        &self,
        broker: &Broker,
        scenario: Scenario,
        settings: &Settings,
        progress: &Progress,
    ) -> Result<Result<Finding, Error>, Error> {
        let has_stream = scenario == Scenario::Replay && broker.kind.is_keelmq();
        let config = if has_stream { STREAM } else { "" };
        let mut nodes = match broker.kind.replicas() {
            None if broker.kind == Kind::Relay && !relay::carries(scenario) => {
                return Ok(Ok(Finding::Skipped { skipped: "this takes more than a relay" }));
            }
            None if broker.kind == Kind::Relay => {
                vec![broker.start_relay(self, scenario, settings).await?]
            }
            Some(replicas) => cluster::start(broker, replicas, self, config).await?,
            None if broker.kind == Kind::Tenant => {
                let of_stream = if has_stream { tenant::OF_STREAM } else { "" };
                let config = [tenant::USERS, config, of_stream].concat();
                let mut node = broker.start(self, &config).await?;
                tenant::enrol(broker, &mut node).await?;
                vec![node]
            }
            None => vec![broker.start(self, config).await?],
        };
        let subject = Subject {
            publish_at: nodes[0].target.clone(),
            subscribe_at: nodes[nodes.len() - 1].target.clone(),
            pids: nodes.iter().filter_map(Running::pid).collect(),
            has_stream,
            folder: Some(nodes[0].folder.path().into()),
        };
        let mut result = measure(&subject, scenario, settings, progress).await;
        for node in &mut nodes {
            if result.is_err()
                && let Some(death) = node.death(Duration::from_millis(200)).await
            {
                result = Err(death);
            }
        }
        join_all(nodes.into_iter().map(Running::stop)).await;
        Ok(result)
    }
}

fn folder_on_disk(folder: &Path) -> io::Result<PathBuf> {
    fs::create_dir_all(folder)?;
    if machine::is_in_memory(folder)? {
        return Err(io::Error::other("it is in memory, where a sync costs nothing"));
    }
    folder.canonicalize()
}
