//! What all the threads of a broker share.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use keelmq_storage::ids::ShardId;
use keelmq_storage::store::Store;
use tokio::sync::{mpsc, oneshot};

use crate::admin::backlog::OldestMessageSearch;
use crate::bridge::Bridges;
use crate::cluster::Membership;
use crate::registry::Registry;
use crate::reload::ReloadReply;
use crate::routes::SharedRoutes;
use crate::stats::sys;
use crate::worker::{Mail, Mailbox, Worker};

pub struct Node {
    pub name: String,
    pub started: Instant,
    pub data_dir: PathBuf,
    pub store: Store,
    pub shards: u8,
    pub routes: SharedRoutes,
    pub registry: Arc<Registry>,
    /// `None` for a node that is alone.
    pub cluster: Option<Membership>,
    pub sys: sys::Board,
    pub oldest: OldestMessageSearch,
    /// Whoever can read the config again. `None` in a program that embeds the broker.
    pub reloader: Option<mpsc::Sender<ReloadReply>>,
    pub bridges: Bridges,
    /// One for each worker.
    pub mailboxes: Arc<[Mailbox]>,
}

impl Node {
    /// Whether a packet that has arrived may be acted on. Without a lease the routes may be stale.
    #[inline]
    pub fn is_leased(&self) -> bool {
        self.cluster.as_ref().is_none_or(|it| it.service.is_leased(self.store.clock()))
    }

    pub async fn leased(&self) {
        if let Some(cluster) = &self.cluster {
            cluster.service.until(|service| service.is_leased(self.store.clock())).await;
        }
    }

    /// Of a client id, or of a retained topic.
    pub fn shard_of(&self, name: &str) -> ShardId {
        ShardId::of(name.as_bytes(), self.shards.into())
    }

    /// Runs `call` on a worker, after all the mail that it has now. `None` if it has stopped.
    pub fn call<T, F>(&self, worker: usize, call: F) -> impl Future<Output = Option<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Worker) -> T + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        self.mailboxes[worker]
            .send(Mail::call(move |worker| _ = reply.send(call(&mut worker.borrow_mut()))));
        async { answer.await.ok() }
    }

    /// Runs `call` on each worker in turn.
    pub async fn call_all<T, F>(&self, call: F) -> Vec<T>
    where
        T: Send + 'static,
        F: FnOnce(&mut Worker) -> T + Clone + Send + 'static,
    {
        let mut answers = Vec::new();
        for worker in 0..self.mailboxes.len() {
            answers.extend(self.call(worker, call.clone()).await);
        }
        answers
    }
}
