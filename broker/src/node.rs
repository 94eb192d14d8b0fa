//! The parts of a running node that any thread can reach.

use std::future::poll_fn;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use keelmq_cluster::Cluster;
use keelmq_session::operator;
use keelmq_session::shared::{Service, Shared};
use keelmq_session::signal::Watch;
use keelmq_session::statistics::Statistics;
use keelmq_storage::ids::ShardId;
use keelmq_storage::store::Store;
use tokio::sync::watch;

use crate::config::Config;
use crate::scrub::Scrub;
use crate::worker::WorkerHandle;

pub struct Node {
    pub name: String,
    pub started: Instant,
    pub data_dir: PathBuf,
    /// Whether the folder held damaged data that was set aside, when the node started.
    pub has_set_data_aside: bool,
    /// A reload replaces it.
    pub config: watch::Sender<Arc<Config>>,
    pub store: Store,
    /// `None` on a lone node.
    pub cluster: Option<Cluster>,
    pub shared: Arc<Shared>,
    pub workers: Vec<WorkerHandle>,
    pub scrub: Scrub,
}

impl Node {
    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    /// Whether it may serve clients. A lone node always may.
    pub fn is_leased(&self) -> bool {
        self.shared.service.is_leased(self.store.clock().uptime())
    }

    pub async fn wait_for_lease(&self) {
        self.wait_until(|_| self.is_leased()).await;
    }

    pub async fn wait_until(&self, condition: impl Fn(&Service) -> bool) {
        let mut watch = Watch::default();
        poll_fn(|cx| self.shared.service.poll_until(&mut watch, cx, &condition)).await;
    }

    /// The shard of a client id, a group or a retained topic.
    pub fn shard_of(&self, name: &str) -> ShardId {
        ShardId::of(name.as_bytes(), self.store.shards().into())
    }

    /// The sum of what the workers have counted. It lacks what only the store knows.
    pub async fn worker_statistics(&self) -> Statistics {
        let mut sum = Statistics::default();
        for worker in &self.workers {
            sum.add(&worker.call(operator::statistics).await.unwrap_or_default());
        }
        sum
    }
}

impl AsRef<Self> for Node {
    fn as_ref(&self) -> &Self {
        self
    }
}
