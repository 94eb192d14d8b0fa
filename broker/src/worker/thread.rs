//! Starts a worker's thread, and shuts it down.

use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use keelmq_session::shared::Shared;
use keelmq_session::worker::Worker;
use keelmq_storage::store::Store;
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;

use super::handle::{Call, WorkerHandle};
use super::local::LocalWorker;
use crate::auth::AuthPolicy;

/// How long a shutdown waits for connections to end, whatever the disk and the clients do.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);
const SHUTDOWN_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The worker runs until the sender of `running` is dropped.
pub fn spawn(
    index: usize,
    shared: Arc<Shared>,
    store: Store,
    auth: Arc<AuthPolicy>,
    running: watch::Receiver<()>,
) -> io::Result<(WorkerHandle, JoinHandle<()>)> {
    let ((failure, failed), (sender, calls)) =
        (std::sync::mpsc::channel(), mpsc::unbounded_channel());
    let seed = getrandom::u64()?;
    let thread =
        thread::Builder::new().name(format!("keelmq-worker-{index}")).spawn(move || {
            match Builder::new_current_thread().enable_all().build_local(LocalOptions::default()) {
                Ok(runtime) => {
                    drop(failure);
                    let worker = Rc::new(LocalWorker::new(index, shared, store, auth, seed));
                    runtime.block_on(run(worker, calls, running));
                    // A bridge may be waiting for a name server that does not answer.
                    runtime.shutdown_background();
                }
                Err(error) => _ = failure.send(error),
            }
        })?;
    failed.recv().map_or(Ok((WorkerHandle(sender), thread)), Err)
}

async fn run(
    worker: Rc<LocalWorker>,
    calls: mpsc::UnboundedReceiver<Call>,
    mut running: watch::Receiver<()>,
) {
    spawn_local(handle_mail(worker.clone()));
    spawn_local(submit_requests(worker.clone()));
    spawn_local(run_calls(worker.clone(), calls));
    while running.changed().await.is_ok() {}

    worker.with(Worker::begin_shutdown);
    let all_closed = async {
        while !worker.is_idle() {
            tokio::time::sleep(SHUTDOWN_POLL_INTERVAL).await;
        }
    };
    _ = tokio::time::timeout(SHUTDOWN_GRACE, all_closed).await;
    worker.with(Worker::finish_shutdown);
}

async fn handle_mail(worker: Rc<LocalWorker>) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    worker.state.borrow().wake_on_mail(&waker);
    poll_fn(|_| {
        worker.state.borrow_mut().handle_mail(worker.now());
        Poll::Pending
    })
    .await
}

/// This is a task of its own, so it runs after the connections that were ready before it. Their
/// requests then share one batch.
async fn submit_requests(worker: Rc<LocalWorker>) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    worker.state.borrow_mut().wake_on_requests(&waker);
    poll_fn(|_| {
        worker.state.borrow_mut().run_proposer();
        Poll::Pending
    })
    .await
}

async fn run_calls(worker: Rc<LocalWorker>, mut calls: mpsc::UnboundedReceiver<Call>) {
    while let Some(call) = calls.recv().await {
        call(&worker);
    }
}
