//! Starts a worker's thread, and winds it down.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use keelmq_protocol::{Reason, Violation};
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::watch;
use tokio::task::spawn_local;

use super::{SharedWorker, Worker};
use crate::auth::Gate;
use crate::node::Node;

/// How long a shutdown waits for connections to end, whatever the disk and the clients do.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

const SHUTTING_DOWN: Violation =
    Violation::new(Reason::ServerShuttingDown, "the broker is shutting down");

/// The worker runs until the sender of `running` is dropped.
pub fn spawn(
    index: usize,
    node: Arc<Node>,
    gate: Arc<Gate>,
    running: watch::Receiver<()>,
) -> io::Result<JoinHandle<()>> {
    let (started, start) = std::sync::mpsc::channel();
    let thread =
        thread::Builder::new().name(format!("keelmq-worker-{index}")).spawn(move || {
            match Builder::new_current_thread().enable_all().build_local(LocalOptions::default()) {
                Ok(runtime) => {
                    drop(started);
                    runtime.block_on(run(Worker::new(index, node, gate), running));
                    // A bridge may be waiting for a name server that does not answer.
                    runtime.shutdown_background();
                }
                Err(error) => _ = started.send(error),
            }
        })?;
    start.recv().map_or(Ok(thread), Err)
}

async fn run(worker: Worker, mut running: watch::Receiver<()>) {
    let (node, index) = (worker.node.clone(), worker.index);
    let worker = Rc::new(RefCell::new(worker));
    spawn_local(collect_mail(worker.clone()));
    spawn_local(submit_requests(worker.clone()));
    while running.changed().await.is_ok() {}

    let presence = worker.borrow_mut().presence.take().unwrap_or_default();
    worker.borrow_mut().clients.iter_mut().for_each(|client| client.dismiss(SHUTTING_DOWN));
    let all_gone = async {
        while Rc::strong_count(&presence) > 1 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    _ = tokio::time::timeout(SHUTDOWN_GRACE, all_gone).await;
    worker.borrow_mut().submit_requests();
    node.mailboxes[index].close();
}

async fn collect_mail(worker: SharedWorker) {
    let (node, index) = (worker.borrow().node.clone(), worker.borrow().index);
    loop {
        node.mailboxes[index].arrival().await;
        Worker::collect_mail(&worker);
    }
}

/// A task of its own, so that it runs after all the tasks that were ready before it.
async fn submit_requests(worker: SharedWorker) {
    let has_requests = worker.borrow().has_requests.clone();
    loop {
        has_requests.notified().await;
        worker.borrow_mut().submit_requests();
    }
}
