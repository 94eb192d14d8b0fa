//! Ends a connection when its token or its certificate runs out.

use std::time::Duration;

use keelmq_protocol::Violation;
use keelmq_storage::ids::ConnectionId;
use tokio::task::{AbortHandle, spawn_local};

use crate::worker::SharedWorker;

/// A task of its own, so that it fires whatever the connection waits for. Dropping it cancels it.
pub struct Expiry(AbortHandle);

impl Expiry {
    pub fn start(
        worker: SharedWorker,
        id: ConnectionId,
        lifetime: Duration,
        why: Violation,
    ) -> Self {
        let task = spawn_local(async move {
            tokio::time::sleep(lifetime).await;
            if let Some(client) = worker.borrow_mut().clients.get(id) {
                client.dismiss(why);
            }
        });
        Self(task.abort_handle())
    }
}

impl Drop for Expiry {
    fn drop(&mut self) {
        self.0.abort();
    }
}
