//! Starts KeelMQ on loopback, and runs well-behaved clients beside clients that misbehave.
//!
//! The [`probes`] measure latency and [`traffic`] looks for loss, while each [`load`] misbehaves
//! in one way. Each of them has a thread of its own, so that none delays another inside the tool.

mod args;
mod container;
mod error;
mod latency;
mod load;
mod node;
mod passwords;
mod probes;
mod report;
mod state;
mod traffic;
mod usage;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

pub use self::args::Args;
pub use self::error::Error;
pub use self::load::crowd;
pub use self::report::Report;

use self::error::Result;
use self::load::Choice;
use self::node::Node;
use self::report::PhaseReport;
use self::state::{Phase, Preparing, RunState};
use self::usage::Meter;
use crate::bench::process::allow_connections;

const MAX_QUIET_TIME: Duration = Duration::from_secs(5);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// Leaves no process, container or folder behind, even if it is interrupted.
pub async fn run(args: &Args) -> Result<Report> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        report = start_and_measure(args) => report,
        _ = interrupt.recv() => Err(Error::Interrupted),
        _ = terminate.recv() => Err(Error::Interrupted),
    }
}

async fn start_and_measure(args: &Args) -> Result<Report> {
    let choices = args.choices();
    // This raises the limit as far as it goes. A load that runs out of files counts that.
    allow_connections(0)?;
    let folder = TempDir::with_prefix_in("keelmq-overload-", args.dir.canonicalize()?)?;
    let program = which::which(&args.keelmq)
        .map_err(|error| Error::Setup(format!("cannot run {}: {error}", args.keelmq.display())))?
        .canonicalize()?;
    passwords::write(&program, folder.path(), choices.iter().flat_map(Choice::users)).await?;
    let mut nodes = node::start_all(&program, folder.path(), args).await?;
    measure(&mut nodes, &choices, args).await
}

async fn measure(nodes: &mut [Node], choices: &[Choice], args: &Args) -> Result<Report> {
    let state = Arc::new(RunState::new(nodes, args));
    let mut phases = Phases { state: &state, nodes, reports: Vec::new() };

    let (preparing, mut prepared) = mpsc::channel(1);
    let bystander = on_thread(&state, &preparing, probes::bystander);
    let newcomers = on_thread(&state, &preparing, probes::newcomers);
    let traffic = on_thread(&state, &preparing, traffic::run);
    drop(preparing);
    prepared.recv().await;
    phases.watch(Phase::Quiet, sleep(args.duration.min(MAX_QUIET_TIME))).await;

    state.enter(Phase::Setup);
    let (preparing, mut prepared) = mpsc::channel(1);
    let loads = Vec::from_iter(choices.iter().map(|&choice| {
        on_thread(&state, &preparing, async move |state, preparing| {
            load::run(choice, state, preparing).await
        })
    }));
    drop(preparing);
    phases.watch(Phase::Setup, prepared.recv()).await;
    let mut loads = Box::pin(futures_util::future::maybe_done(join_all(loads)));
    phases.watch(Phase::Overload, &mut loads).await;
    phases.watch(Phase::Recovery, sleep(args.recovery)).await;

    state.enter(Phase::End);
    (&mut loads).await;
    let loads = loads.as_mut().take_output().into_iter().flatten().collect::<Result<_>>()?;
    bystander.await?;
    newcomers.await?;
    let traffic = traffic.await?;
    let mut phases = phases.reports;
    for report in &mut phases {
        report.latency = state.latencies(report.phase);
    }
    let nodes = nodes.iter_mut().map(Node::report).collect::<Result<_>>()?;
    Ok(Report { phases, nodes, loads, traffic, failures: state.failures() })
}

struct Phases<'a> {
    state: &'a RunState,
    nodes: &'a mut [Node],
    reports: Vec<PhaseReport>,
}

impl Phases<'_> {
    /// Samples the nodes until `end`. Once a node has died, no phase goes on or begins.
    async fn watch(&mut self, phase: Phase, end: impl Future) {
        if self.nodes.iter_mut().any(Node::has_died) {
            return;
        }
        eprintln!("overload: {phase} phase");
        self.state.enter(phase);
        let (start, mut end) = (Instant::now(), std::pin::pin!(end));
        let mut meters = Vec::from_iter(self.nodes.iter_mut().map(Meter::start));
        let mut is_over = false;
        while !is_over && !self.nodes.iter_mut().any(Node::has_died) {
            is_over = tokio::time::timeout(SAMPLE_INTERVAL, &mut end).await.is_ok();
            meters.iter_mut().zip(&mut *self.nodes).for_each(|(meter, node)| meter.sample(node));
        }
        self.reports.push(PhaseReport {
            phase,
            seconds: start.elapsed().as_secs_f64(),
            latency: Default::default(),
            nodes: meters.into_iter().map(|meter| meter.usage).collect(),
        });
    }
}

/// Starts `work` at once, on a thread and a runtime of its own.
fn on_thread<T: Send + 'static, F: AsyncFnOnce(&RunState, Preparing) -> T + Send + 'static>(
    state: &Arc<RunState>,
    preparing: &Preparing,
    work: F,
) -> impl Future<Output = Result<T>> + use<T, F> {
    let (state, preparing) = (state.clone(), preparing.clone());
    let (sender, receiver) = oneshot::channel();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        // One task drives thousands of clients, and Tokio's budget would have it poll all of them
        // again after every 128 that it serves.
        let work = tokio::task::unconstrained(work(&state, preparing));
        // Nobody listens if the run was interrupted.
        let _ = sender.send(runtime.map(|runtime| runtime.block_on(work)));
    });
    async { Ok(receiver.await.map_err(|_| Error::Setup("a thread of the tool failed".into()))??) }
}
