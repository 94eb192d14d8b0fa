//! Reads all that a node stores, slowly, to find damage while the other copies are still whole.
//!
//! A pass checks the journal and the checkpoints against their checksums, and in a cluster has the
//! replicas compared of the shards that this node leads. It stores nothing of its own, and so a
//! restart forgets when the last pass was.

use std::ops::ControlFlow;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use keelmq_cluster::Cluster;
use keelmq_storage::disk::DiskError;
use keelmq_storage::ids::ShardId;
use tokio::sync::watch;

use crate::api::NodeScrub;
use crate::node::Node;

/// The first pass comes no later than this, or a node that restarts every day might never have one.
/// So does the pass after one that has failed.
const SOON: Duration = Duration::from_secs(600);

/// How soon a new `storage.scrub_interval` takes effect.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

const COMPARISON_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Scrub {
    state: Mutex<State>,
    thread: OnceLock<Thread>,
}

#[derive(Default)]
struct State {
    is_requested: bool,
    is_running: bool,
    passes: u64,
    read_bytes: u64,
    /// The rest is of the last pass that has ended.
    ended_at: Option<Instant>,
    damage: Option<String>,
    failure: Option<String>,
    compared_shards: u8,
    differing_shards: u8,
}

/// The thread's side of a [`Scrub`].
struct Scrubber<'a> {
    node: &'a Node,
    running: watch::Receiver<()>,
}

impl Scrub {
    /// Makes passes until `running` is closed and the thread is unparked.
    pub fn run(node: &Node, running: watch::Receiver<()>) {
        node.scrub.thread.get_or_init(thread::current);
        let scrubber = Scrubber { node, running };
        while !scrubber.is_stopping() {
            node.cluster
                .iter()
                .for_each(|it| it.set_comparison_rate(node.config().storage.scrub_rate));
            match scrubber.take_turn() {
                true => scrubber.make_pass(),
                false => thread::park_timeout(LOOK_INTERVAL),
            }
        }
    }

    /// Begins a pass now, or after the one that is running.
    pub fn request(&self) {
        self.state().is_requested = true;
        self.thread.get().into_iter().for_each(Thread::unpark);
    }

    /// What is known to be wrong with this node's data.
    pub fn damage(&self, cluster: Option<&Cluster>) -> Option<String> {
        let outvoted = || cluster?.comparison().outvoted.iter().next();
        let differs =
            |ShardId(id)| format!("this node's replica of shard {id} differs from the others");
        self.state().damage.clone().or_else(|| outvoted().map(differs))
    }

    pub fn report(node: &Node) -> NodeScrub {
        let (damage, state) = (node.scrub.damage(node.cluster.as_ref()), node.scrub.state());
        NodeScrub {
            node: node.name.clone(),
            running: state.is_requested || state.is_running,
            passes: state.passes,
            read_bytes: state.read_bytes,
            ended_seconds_ago: state.ended_at.map(|at| at.elapsed().as_secs_f64()),
            damage,
            failure: state.failure.clone(),
            compared_shards: state.compared_shards,
            differing_shards: state.differing_shards,
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Scrubber<'_> {
    /// Whether a pass is due. It then counts as running.
    fn take_turn(&self) -> bool {
        let (interval, state) =
            (self.node.config().storage.scrub_interval, &mut *self.node.scrub.state());
        let is_due = match state.ended_at {
            Some(at) if state.failure.is_some() => at.elapsed() >= interval.min(SOON),
            Some(at) => at.elapsed() >= interval,
            None => self.node.started.elapsed() >= interval.min(SOON),
        };
        state.is_running =
            std::mem::take(&mut state.is_requested) || (is_due && !interval.is_zero());
        state.is_running
    }

    fn make_pass(&self) {
        let (storage, mut due) = (self.node.store.storage(), Instant::now());
        let mut pace = |bytes: u64| {
            self.node.scrub.state().read_bytes += bytes;
            let rate = self.node.config().storage.scrub_rate;
            // Time in which the disk was slow is not made up for with a burst.
            due = due.max(Instant::now() - LOOK_INTERVAL / 10)
                + Duration::from_secs_f64(bytes as f64 / rate as f64);
            self.sleep_until(due)
        };
        let verified =
            storage.journal.verify(&mut pace).and_then(|()| storage.disk.verify(&mut pace));
        let (damage, failure) = match verified {
            Ok(()) => (None, None),
            Err(error) => judge(&error, &self.node.scrub.state()),
        };
        damage.iter().for_each(|damage| tracing::error!("the scrub has found that {damage}"));
        failure.iter().for_each(|failure| tracing::warn!("the scrub has failed: {failure}"));
        // A damaged replica would tell the comparison nothing.
        let cluster = self.node.cluster.as_ref().filter(|_| damage.is_none());
        let (compared_shards, differing_shards) = cluster.map_or((0, 0), |it| self.compare(it));

        let state = &mut *self.node.scrub.state();
        (state.is_running, state.passes, state.ended_at) =
            (false, state.passes + 1, Some(Instant::now()));
        (state.damage, state.failure) = (damage, failure);
        (state.compared_shards, state.differing_shards) = (compared_shards, differing_shards);
    }

    /// Returns how many shards were compared, and how many of them differ.
    fn compare(&self, cluster: &Cluster) -> (u8, u8) {
        cluster.compare(ShardId::all(self.node.store.shards()).collect());
        while !cluster.comparison().pending.is_empty()
            && self.node.is_leased()
            && self.sleep_until(Instant::now() + COMPARISON_POLL_INTERVAL).is_continue()
        {}
        let comparison = cluster.comparison();
        (comparison.agreeing.len() + comparison.differing.len(), comparison.differing.len())
    }

    /// Breaks if the node is stopping.
    fn sleep_until(&self, end: Instant) -> ControlFlow<()> {
        while !self.is_stopping() {
            let Some(left) = end.checked_duration_since(Instant::now()) else {
                return ControlFlow::Continue(());
            };
            thread::park_timeout(left);
        }
        ControlFlow::Break(())
    }

    fn is_stopping(&self) -> bool {
        self.running.has_changed().is_err()
    }
}

/// Tells damage from a pass that has failed for another reason. A sector that the device cannot
/// read is as lost as one that it reads wrongly, once the pass before has failed in the same way.
fn judge(error: &DiskError, last: &State) -> (Option<String>, Option<String>) {
    let text = Some(error.to_string());
    match error.damage() {
        None if error.is_io_error() && [&last.failure, &last.damage].contains(&&text) => {
            (text, None)
        }
        None => (None, text),
        damage => (damage, None),
    }
}
