//! Starts and stops bridges, so that those of the config run.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use keelmq_session::link::{Plan, Status, session_id};
use tokio::sync::{Mutex, oneshot};

use super::plan::LoadedBridge;
use super::statuses::BridgeStatuses;
use super::task::BridgeTask;
use crate::node::Node;

pub struct BridgeSupervisor {
    pub statuses: Arc<BridgeStatuses>,
    /// By name. A change of config holds the lock until it is done.
    running: Mutex<BTreeMap<String, Running>>,
}

struct Running {
    bridge: Arc<LoadedBridge>,
    /// Dropping this stops the bridge.
    stop: oneshot::Sender<()>,
    finished: oneshot::Receiver<()>,
}

impl BridgeSupervisor {
    pub fn new(node: Arc<Node>) -> Self {
        Self { statuses: Arc::new(BridgeStatuses::new(node)), running: Mutex::default() }
    }

    /// Makes these the node's bridges. The channel closes once their queues exist.
    pub fn configure(self: &Arc<Self>, bridges: Vec<LoadedBridge>) -> mpsc::Receiver<()> {
        let ((busy, done), supervisor) = (mpsc::channel(), self.clone());
        self.statuses.node.workers[0].spawn(async move |_| {
            for has_queue in supervisor.replace(bridges).await {
                _ = has_queue.await;
            }
            supervisor.statuses.node.shared.service.set_bridges_started();
            drop(busy);
        });
        done
    }

    /// `None` if this node's config lacks the bridge.
    pub async fn plan(&self, name: &str) -> Option<Arc<Plan>> {
        self.running.lock().await.get(name).map(|running| running.bridge.plan.clone())
    }

    /// A bridge that has not changed keeps its link. Returns a channel for each one that it starts,
    /// which closes once that has its queue.
    async fn replace(&self, bridges: Vec<LoadedBridge>) -> Vec<oneshot::Receiver<()>> {
        let mut running = self.running.lock().await;
        stop_outdated(&mut running, &bridges).await;
        let now = self.statuses.node.store.clock().uptime();
        let status_of = |LoadedBridge { plan, .. }: &LoadedBridge| {
            self.statuses.named(&plan.name).unwrap_or_else(|| Arc::new(Status::new(plan, now)))
        };
        self.statuses.replace(bridges.iter().map(status_of).collect());

        let mut queues = Vec::new();
        for (index, (bridge, status)) in bridges.into_iter().zip(self.statuses.all()).enumerate() {
            running.entry(status.name.clone()).or_insert_with(|| {
                let (started, has_queue) = self.start(index, Arc::new(bridge), status);
                queues.push(has_queue);
                started
            });
        }
        queues
    }

    fn start(
        &self,
        index: usize,
        bridge: Arc<LoadedBridge>,
        status: Arc<Status>,
    ) -> (Running, oneshot::Receiver<()>) {
        let ((stop, stopped), (lacks_queue, has_queue)) = (oneshot::channel(), oneshot::channel());
        let (loaded, statuses) = (bridge.clone(), self.statuses.clone());
        let workers = &self.statuses.node.workers;
        let finished = workers[index % workers.len()].spawn(async move |worker| {
            BridgeTask::new(worker, loaded, status, statuses).run(stopped, lacks_queue).await;
        });
        (Running { bridge, stop, finished }, has_queue)
    }
}

pub fn warn_of_removed(name: &str) {
    tracing::warn!(
        session = session_id(name),
        "keeping the queue of a bridge that the config lacks; it goes on filling until you put the \
         bridge back, or drop its queue and dead letters with `keelmq bridges delete {name}`"
    );
}

/// Stops the bridges that have changed or are removed, and waits for them. Their sessions stay.
async fn stop_outdated(running: &mut BTreeMap<String, Running>, wanted: &[LoadedBridge]) {
    let mut stopping = Vec::new();
    for (name, outdated) in running.extract_if(.., |_, it| !wanted.contains(&it.bridge)) {
        drop(outdated.stop);
        stopping.push(outdated.finished);
        if wanted.iter().all(|bridge| bridge.plan.name != name) {
            warn_of_removed(&name);
        }
    }
    for finished in stopping {
        _ = finished.await;
    }
}
