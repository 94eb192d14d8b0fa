//! Bridges: connections that this broker makes to others.
//!
//! A bridge is a persistent session. While its link is up, the task that serves any client serves
//! it, since the handshakes of a PUBLISH are the same in both directions. This module adds what a
//! client has to do: dial, subscribe, ping, and come back.

mod backoff;
mod dead_letters;
mod duties;
mod greeting;
mod link;
mod marks;
mod plan;
mod retained;
mod runner;
mod status;
mod suspicion;
mod topics;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use keelmq_storage::ids::ConnectionId;
use tokio::sync::{oneshot, watch};
use tokio::task::spawn_local;

pub use self::dead_letters::{Resending, Selection, read_dead_letters};
pub use self::link::{Crossing, Link, Obstacle};
pub use self::marks::BrokerId;
pub use self::plan::{Plan, SESSION_PREFIX, session_id, state_topic};
pub use self::retained::FetchRetained;
use self::runner::Runner;
pub use self::status::{State, Status};
pub use self::suspicion::Treatment;
use crate::node::Node;
use crate::worker::Mail;

pub struct Bridges {
    pub id: BrokerId,
    /// Whether the queues of the bridges that the broker started with exist.
    has_started: watch::Sender<bool>,
    /// By name. A change of config holds the lock until it is done.
    running: tokio::sync::Mutex<BTreeMap<String, Running>>,
    statuses: Mutex<Vec<Arc<Status>>>,
}

struct Running {
    plan: Arc<Plan>,
    stop: watch::Sender<bool>,
    ended: oneshot::Receiver<()>,
}

impl Bridges {
    pub fn new(id: BrokerId, is_any_configured: bool) -> Self {
        let (running, statuses) = Default::default();
        Self { id, has_started: watch::Sender::new(!is_any_configured), running, statuses }
    }

    /// No client is let in before this, or a first message could miss its bridge's queue.
    pub async fn started(&self) {
        if !*self.has_started.borrow() {
            _ = self.has_started.subscribe().wait_for(|has_started| *has_started).await;
        }
    }

    /// The bridge that has this client id here, if this node's config has it.
    pub fn of_session(&self, client_id: &str) -> Option<Arc<Status>> {
        let name = client_id.strip_prefix(SESSION_PREFIX)?;
        self.statuses().into_iter().find(|status| status.name == name)
    }

    /// The connection of that bridge, if this node has its link.
    pub fn holder(&self, client_id: &str) -> Option<ConnectionId> {
        self.of_session(client_id)?.tally().connection
    }

    /// If this node's config has that bridge.
    pub async fn plan(&self, name: &str) -> Option<Arc<Plan>> {
        self.running.lock().await.get(name).map(|it| it.plan.clone())
    }

    /// In the config's order.
    pub fn statuses(&self) -> Vec<Arc<Status>> {
        self.statuses.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// Makes `plans` the bridges of this node. The receiver is hung up on once their queues exist.
pub fn configure(node: &Arc<Node>, plans: Vec<Plan>) -> mpsc::Receiver<()> {
    let (busy, done) = mpsc::channel();
    node.mailboxes[0].send(Mail::call(move |worker| {
        let node = worker.borrow().node.clone();
        spawn_local(async move {
            for has_queue in replace(&node, plans).await {
                _ = has_queue.await;
            }
            node.bridges.has_started.send_replace(true);
            drop(busy);
        });
    }));
    done
}

pub fn warn_of_removed(name: &str) {
    tracing::warn!(
        session = session_id(name),
        "keeping the queue of a bridge that the config lacks; it goes on filling until you put the \
         bridge back, or drop its queue and dead letters with `keelmq bridges delete {name}`"
    );
}

/// A bridge that has not changed keeps its link. One that is removed keeps its session.
async fn replace(node: &Node, plans: Vec<Plan>) -> Vec<oneshot::Receiver<()>> {
    let mut running = node.bridges.running.lock().await;
    let successor = |name: &str| plans.iter().find(|plan| plan.config.name == name);
    let outdated = running.extract_if(.., |name, it| successor(name) != Some(&*it.plan));
    let outdated: Vec<_> = outdated.collect();
    for (name, it) in &outdated {
        it.stop.send_replace(true);
        if successor(name).is_none() {
            warn_of_removed(name);
        }
    }
    for (_, it) in outdated {
        _ = it.ended.await;
    }

    let (known, mut statuses, mut queues) = (node.bridges.statuses(), Vec::new(), Vec::new());
    for (index, plan) in plans.into_iter().enumerate() {
        let name = plan.config.name.clone();
        let status = known.iter().find(|status| status.name == name).cloned();
        let status = statuses.push_mut(status.unwrap_or_else(|| Status::new(&plan).into())).clone();
        running.entry(name).or_insert_with(|| {
            let (started, has_queue) = start(node, index, plan.into(), status);
            queues.push(has_queue);
            started
        });
    }
    *node.bridges.statuses.lock().unwrap_or_else(PoisonError::into_inner) = statuses;
    queues
}

fn start(
    node: &Node,
    index: usize,
    plan: Arc<Plan>,
    status: Arc<Status>,
) -> (Running, oneshot::Receiver<()>) {
    let (stop, stops) = watch::channel(false);
    let ((alive, ended), (lacks_queue, has_queue)) = (oneshot::channel(), oneshot::channel());
    let running = Running { plan: plan.clone(), stop, ended };
    node.mailboxes[index % node.mailboxes.len()].send(Mail::call(move |worker| {
        let runner = Runner::new(worker.clone(), plan, status, stops, lacks_queue);
        spawn_local(async move {
            runner.run().await;
            drop(alive);
        });
    }));
    (running, has_queue)
}
