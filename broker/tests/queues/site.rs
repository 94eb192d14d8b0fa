//! One node or three, behind the same few calls.

use crate::harness::{Broker, Cluster, Stop};

pub const SIZES: [usize; 2] = [1, 3];

pub enum Site {
    Alone(Box<Broker>),
    /// With how many crashes it has had.
    Clustered(Cluster, usize),
}

impl Site {
    /// `toml` has dotted keys, and then sections.
    pub async fn start(size: usize, toml: &str) -> Self {
        match size {
            1 => Self::Alone(Broker::start(toml).await.into()),
            _ => Self::Clustered(
                Cluster::start(size, &format!("storage.shards = 4\n{toml}")).await,
                0,
            ),
        }
    }

    /// Different numbers give different nodes, as far as some run.
    pub fn node(&self, number: usize) -> &Broker {
        match self {
            Self::Alone(broker) => broker,
            Self::Clustered(cluster, _) => {
                cluster.nodes.iter().filter(|node| node.is_started()).cycle().nth(number).unwrap()
            }
        }
    }

    /// Adds sections to a config that was empty. It takes a reload.
    pub fn configure(&mut self, toml: &str) {
        match self {
            Self::Alone(broker) => broker.setup.configure(toml),
            Self::Clustered(cluster, _) => {
                for index in 0..cluster.nodes.len() {
                    let config = cluster.config(index);
                    cluster[index].setup.configure(&format!("{config}\n{toml}"));
                }
            }
        }
    }

    /// Kills a lone node and starts it again. A cluster gets back the node that it lost last, and
    /// loses the next, so three crashes hit the leader of every shard.
    pub async fn crash(&mut self) {
        match self {
            Self::Alone(broker) => broker.restart(Stop::Kill).await,
            Self::Clustered(cluster, crashes) => {
                let size = cluster.nodes.len();
                if *crashes > 0 {
                    cluster[(*crashes - 1) % size].spawn();
                    cluster.settle(size).await;
                }
                cluster[*crashes % size].stop(Stop::Kill).await;
                *crashes += 1;
                cluster.settle(size - 1).await;
            }
        }
    }
}
