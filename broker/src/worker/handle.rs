//! How other threads run code on a worker.

use std::rc::Rc;

use keelmq_session::worker::Worker;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

use super::local::LocalWorker;

pub(super) type Call = Box<dyn FnOnce(&Rc<LocalWorker>) + Send>;

/// Calls run in the order in which they are sent. Once the worker has stopped, they are dropped.
pub struct WorkerHandle(pub(super) mpsc::UnboundedSender<Call>);

impl WorkerHandle {
    pub fn send(&self, call: impl FnOnce(&Rc<LocalWorker>) + Send + 'static) {
        _ = self.0.send(Box::new(call));
    }

    /// Runs `call` after the mail that the worker has now. `None` if the worker has stopped.
    pub fn call<T, F>(&self, call: F) -> impl Future<Output = Option<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Worker) -> T + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        self.send(move |worker| _ = reply.send(worker.with(call)));
        async { answer.await.ok() }
    }

    /// Starts a task on the worker. It runs to its end even if the receiver is dropped.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl AsyncFnOnce(Rc<LocalWorker>) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (reply, output) = oneshot::channel();
        self.send(move |worker| {
            let worker = worker.clone();
            spawn_local(async move { _ = reply.send(task(worker).await) });
        });
        output
    }
}
