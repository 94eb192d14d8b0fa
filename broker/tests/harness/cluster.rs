//! Several brokers that form a cluster on loopback.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::{Index, IndexMut};

use keelmq_conformance::target::Target;
use keelmq_storage::ids::ShardId;
use serde::Deserialize;
use tokio::net::TcpSocket;

use super::{Broker, Setup, eventually};

const SECRET: &str = "a secret that is long enough for a test";

pub struct Cluster {
    pub nodes: Vec<Broker>,
    /// Bound but not listening, like those of a [`Setup`].
    ports: Vec<TcpSocket>,
    seeds: Vec<String>,
    toml: String,
}

#[derive(Debug, Deserialize)]
pub struct ClusterStatus {
    pub cluster: Option<String>,
    pub problem: Option<String>,
    pub tolerated_failures: usize,
    pub nodes: Vec<NodeStatus>,
    pub shards: Vec<ShardStatus>,
}

#[derive(Debug, Deserialize)]
pub struct NodeStatus {
    pub name: String,
    pub state: String,
    pub copies: usize,
    pub leads: usize,
    pub disk: String,
}

#[derive(Debug, Deserialize)]
pub struct ShardStatus {
    pub leader: Option<String>,
    pub waits_for: Vec<String>,
    pub copies: Vec<keelmq::api::Replica>,
    pub moving: bool,
    pub copied_bytes: u64,
}

impl Cluster {
    /// Nodes called `n0`, `n1` and so on, which have not been started. `toml` has dotted keys.
    pub fn prepare(count: usize, toml: &str) -> Self {
        let mut cluster = Self { nodes: vec![], ports: vec![], seeds: vec![], toml: toml.into() };
        cluster.seeds = (0..count)
            .map(|index| format!("localhost:{}", cluster.address(index).port()))
            .collect();
        (0..count).for_each(|_| _ = cluster.add());
        cluster
    }

    /// Returns once all nodes are ready, and nothing moves.
    pub async fn start(count: usize, toml: &str) -> Self {
        let mut cluster = Self::prepare(count, toml);
        cluster.nodes.iter_mut().for_each(Broker::spawn);
        cluster.settle(count).await;
        cluster
    }

    /// Adds a node that has not been started, and is not a seed.
    pub fn add(&mut self) -> &mut Broker {
        let setup = Setup::new(&self.config(self.nodes.len()));
        setup.write("secret", SECRET);
        self.nodes.push_mut(Broker::stopped(setup))
    }

    /// The config of the node at `index`.
    pub fn config(&mut self, index: usize) -> String {
        let defaults = [
            format!("node.name = 'n{index}'"),
            "node.workers = 2".into(),
            format!("cluster.bind = '{}'", self.address(index)),
            format!("cluster.seeds = {:?}", self.seeds),
            format!("cluster.expect = {}", self.seeds.len()),
            "cluster.secret_file = 'secret'".into(),
            // A debug build on a busy machine can stand still for longer than the default.
            "cluster.failure_timeout = '3s'".into(),
        ];
        let is_unset = |line: &&String| !self.toml.contains(line.split(' ').next().unwrap());
        let lines = Vec::from_iter(defaults.iter().filter(is_unset).chain([&self.toml]).cloned());
        lines.join("\n")
    }

    pub fn address(&mut self, index: usize) -> SocketAddr {
        while self.ports.len() <= index {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_reuseaddr(true).unwrap();
            socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
            self.ports.push(socket);
        }
        self.ports[index].local_addr().unwrap()
    }

    /// Waits until `count` nodes serve, all that run are ready, and no shard is moving.
    pub async fn settle(&mut self, count: usize) -> ClusterStatus {
        let mut last = None;
        for node in self.nodes.iter_mut().filter(|node| node.is_started()) {
            node.until_ready().await;
            let is_settled = |status: &ClusterStatus| {
                status.nodes.iter().filter(|node| node.state == "serving").count() == count
                    && status.shards.iter().all(|shard| !shard.moving)
            };
            last = Some(node.cluster_where(is_settled).await);
        }
        last.unwrap()
    }

    pub fn targets(&self) -> Vec<Target> {
        self.nodes.iter().map(Broker::target).collect()
    }
}

impl ClusterStatus {
    /// Names that start with `prefix`, in turn for each of the shards that are `wanted`.
    pub fn names_in<F: Fn(&ShardStatus) -> bool>(
        &self,
        prefix: &'static str,
        wanted: F,
    ) -> impl Iterator<Item = String> + use<F> {
        let count = self.shards.len();
        let shards = Vec::from_iter((0..count).filter(|it| wanted(&self.shards[*it])));
        let mut names = (0..).map(move |number| format!("{prefix}-{number}"));
        shards.into_iter().cycle().map(move |shard| {
            names.find(|name| ShardId::of(name.as_bytes(), count).index() == shard).unwrap()
        })
    }
}

impl ShardStatus {
    pub fn is_on(&self, node: usize) -> bool {
        self.copies.iter().any(|it| it.node == format!("n{node}"))
    }
}

impl Index<usize> for Cluster {
    type Output = Broker;

    fn index(&self, index: usize) -> &Broker {
        &self.nodes[index]
    }
}

impl IndexMut<usize> for Cluster {
    fn index_mut(&mut self, index: usize) -> &mut Broker {
        &mut self.nodes[index]
    }
}

impl Broker {
    /// Waits for `/readyz` to answer 200.
    pub async fn until_ready(&mut self) {
        self.until_listening().await;
        eventually("/readyz", async || match self.http_get("/readyz", None).await {
            (200, _) => Ok(()),
            other => Err(other),
        })
        .await;
    }

    /// Waits for `/readyz` to answer 503, with `words` in its reason.
    pub async fn until_unready(&self, words: &str) {
        eventually(&format!("/readyz to say {words:?}"), async || {
            match self.http_get("/readyz", None).await {
                (503, why) if why.contains(words) => Ok(()),
                other => Err(other),
            }
        })
        .await;
    }

    pub async fn cluster_where(&self, wanted: impl Fn(&ClusterStatus) -> bool) -> ClusterStatus {
        eventually("another state of the cluster", async || {
            let status: ClusterStatus = self.api("cluster").await.unwrap();
            if wanted(&status) { Ok(status) } else { Err(status) }
        })
        .await
    }

    pub fn wipe(&self) {
        fs::remove_dir_all(self.setup.data_dir()).unwrap();
    }
}
