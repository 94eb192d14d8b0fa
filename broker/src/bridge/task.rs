//! The task that drives one bridge, and carries out its commands.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::LocalBoxFuture;
use keelmq_session::bridge::{Bridge, Command};
use keelmq_session::link::{Plan, Status};
use keelmq_storage::StoreError;
use tokio::sync::oneshot;
use tokio::task::{spawn_local, yield_now};

use super::dead_letters::{Resending, Selection};
use super::plan::LoadedBridge;
use super::statuses::BridgeStatuses;
use crate::transport::{self, Stream};
use crate::worker::{Driver, LocalWorker};

pub(super) struct BridgeTask {
    bridge: Bridge,
    driver: Driver,
    loaded: Arc<LoadedBridge>,
    statuses: Arc<BridgeStatuses>,
    /// The command whose outcome the bridge waits for.
    operation: Option<Operation>,
}

/// Yields a stream if it has dialled one.
type Operation = LocalBoxFuture<'static, Result<Option<Stream>, String>>;

impl BridgeTask {
    pub(super) fn new(
        worker: Rc<LocalWorker>,
        loaded: Arc<LoadedBridge>,
        status: Arc<Status>,
        statuses: Arc<BridgeStatuses>,
    ) -> Self {
        let (bridge, driver) = (Bridge::new(loaded.plan.clone(), status), Driver::new(worker));
        Self { bridge, driver, loaded, statuses, operation: None }
    }

    /// Stops the bridge when `stopped` closes. Drops `lacks_queue` once its queue takes messages.
    pub(super) async fn run(
        mut self,
        mut stopped: oneshot::Receiver<()>,
        lacks_queue: oneshot::Sender<()>,
    ) {
        let mut lacks_queue = Some(lacks_queue);
        loop {
            let turn = poll_fn(|cx| {
                if !stopped.is_terminated() && Pin::new(&mut stopped).poll(cx).is_ready() {
                    self.bridge.stop();
                }
                self.poll_operation(cx);
                let turn = self.driver.poll(&mut self.bridge, cx);
                lacks_queue.take_if(|_| self.bridge.has_queue());
                turn
            });
            match turn.await {
                Some(Command::Finish) => return,
                Some(command) => self.operation = self.begin(command),
                None => yield_now().await,
            }
        }
    }

    fn poll_operation(&mut self, cx: &mut Context<'_>) {
        if let Some(Poll::Ready(outcome)) = self.operation.as_mut().map(|it| it.as_mut().poll(cx)) {
            self.operation = None;
            self.bridge.handle_outcome(outcome.map(|stream| self.driver.set_stream(stream)));
        }
    }

    /// `None` if the command has no outcome to report.
    fn begin(&mut self, command: Command) -> Option<Operation> {
        let (loaded, statuses) = (self.loaded.clone(), self.statuses.clone());
        match command {
            Command::Dial(index) => {
                self.driver.set_stream(None);
                Some(Box::pin(async move { dial(&loaded, index).await.map(Some) }))
            }
            Command::CloseAndReport(last) => {
                let close = self.driver.close(last);
                Some(Box::pin(async {
                    close.await;
                    Ok(None)
                }))
            }
            Command::ResendRenamed => Some(Box::pin(async move {
                let outcome = resend_renamed(&statuses, &loaded.plan).await;
                outcome.map(|()| None).map_err(|error| error.to_string())
            })),
            Command::Close(last) => {
                spawn_local(self.driver.close(last));
                None
            }
            Command::Abort | Command::Finish => {
                self.driver.set_stream(None);
                None
            }
        }
    }
}

async fn dial(LoadedBridge { config, .. }: &LoadedBridge, index: usize) -> Result<Stream, String> {
    let url = config.urls().nth(index).unwrap_or(&config.url);
    transport::dial(url, &config.tls).await.map_err(|error| error.to_string())
}

async fn resend_renamed(statuses: &BridgeStatuses, plan: &Plan) -> Result<(), StoreError> {
    let mut resending = Resending::new(statuses, plan, Selection::Renamed);
    while resending.step().await? {}
    if let count @ 1.. = resending.resent {
        let bridge = &*plan.name;
        tracing::info!(bridge, count, "trying dead letters again, since their topics have changed");
    }
    Ok(())
}
