//! Runs an [`InternalClient`] in a task on the first worker, to publish or subscribe for the API.

use std::future::poll_fn;
use std::rc::Rc;

use keelmq_protocol::Violation;
use keelmq_session::operator::{InternalClient, PublishError, Received};
use keelmq_storage::message::Message;
use tokio::sync::oneshot;

use crate::node::Node;
use crate::worker::LocalWorker;

/// It leaves the worker when it is dropped.
pub struct ApiClient {
    worker: Rc<LocalWorker>,
    client: InternalClient,
}

impl ApiClient {
    /// Runs `task` with a new client, to its end even if the receiver is dropped.
    pub fn spawn<T: Send + 'static>(
        node: &Node,
        task: impl AsyncFnOnce(Self) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        node.workers[0].spawn(async move |worker| {
            let client = worker.with(InternalClient::new);
            task(Self { worker, client }).await
        })
    }

    /// Returns once a PUBACK would be due for each message, whatever its QoS.
    pub async fn publish(mut self, messages: Vec<Message>) -> Result<(), PublishError> {
        self.worker.with(|worker| self.client.publish(worker, &messages))?;
        poll_fn(|cx| self.worker.with(|worker| self.client.poll_published(worker, cx))).await
    }

    /// Subscribes at QoS 0, and returns once that holds on every node.
    pub async fn subscribe(&mut self, pattern: String) -> Result<(), Violation> {
        self.worker.with(|worker| self.client.subscribe(worker, pattern))?;
        poll_fn(|cx| self.client.poll_subscribed(cx)).await
    }

    /// Waits for messages, or for the reason why no more will come.
    pub async fn receive(&self) -> Result<Received, Violation> {
        poll_fn(|cx| self.worker.with(|worker| self.client.poll_received(worker, cx))).await
    }
}

impl Drop for ApiClient {
    fn drop(&mut self) {
        self.worker.with(|worker| self.client.leave(worker));
    }
}
