//! Finds the nodes whose config, password or ACL files differ from those of the others.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::digests::{self, Digests};
use crate::api::Difference;
use crate::config::Config;
use crate::node::Node;
use crate::rpc::{self, Rpc};

const CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// A change is logged only if it lasts this long, since no reload reaches all nodes at once.
const CONFIRM_AFTER: Duration = Duration::from_secs(2);

/// On a lone node it has no digests, and finds no difference.
pub struct ConfigComparison {
    node: Arc<Node>,
    /// Of the config that this node has loaded.
    digests: watch::Sender<Digests>,
    /// As of the last periodic check.
    differences: watch::Sender<Vec<Difference>>,
}

#[derive(Serialize, Deserialize)]
pub struct ReadDigests {}

impl ConfigComparison {
    pub fn new(node: Arc<Node>) -> Self {
        let comparison =
            Self { node, digests: Default::default(), differences: Default::default() };
        comparison.set_config(&comparison.node.config());
        comparison
    }

    /// Reads the files that `config` names, so call it when the rest of the broker does.
    pub fn set_config(&self, config: &Config) {
        if config.cluster.is_some() {
            self.digests.send_replace(digests::of(config));
        }
    }

    /// Each part of the config, and whether the nodes differed in it at the last check.
    pub fn parts(&self) -> Vec<(String, bool)> {
        let differs = |part: &str| self.differences.borrow().iter().any(|it| it.part == part);
        self.digests.borrow().keys().map(|part| (part.clone(), differs(part))).collect()
    }

    /// Compares what the nodes that answer have last loaded.
    pub async fn find(&self) -> Vec<Difference> {
        let mut parts = BTreeMap::<String, BTreeMap<String, Vec<String>>>::new();
        for (name, digests) in rpc::ask_all(self, ReadDigests {}).await.given {
            for (part, digest) in digests {
                parts.entry(part).or_default().entry(digest).or_default().push(name.clone());
            }
        }
        let differing = parts.into_iter().filter(|(_, by_digest)| by_digest.len() > 1);
        let differences = differing.map(|(part, by_digest)| {
            let mut nodes = Vec::from_iter(by_digest.into_values());
            nodes.sort_by_key(|names| (Reverse(names.len()), names.first().cloned()));
            Difference { part, nodes }
        });
        differences.collect()
    }

    /// Logs each difference once, and keeps the latest for the metrics.
    pub async fn watch(self: Arc<Self>) {
        let mut unconfirmed = Vec::new();
        loop {
            self.node.wait_for_lease().await;
            let (found, known) = (self.find().await, self.differences.borrow().clone());
            let is_confirmed = found == known || found == unconfirmed;
            if is_confirmed && found != known {
                found.iter().filter(|it| !known.contains(it)).for_each(|it| tracing::warn!("{it}"));
                if found.is_empty() {
                    tracing::info!("the nodes that answer have the same config and files again");
                }
                self.differences.send_replace(found.clone());
            }
            unconfirmed = found;
            tokio::time::sleep(if is_confirmed { CHECK_INTERVAL } else { CONFIRM_AFTER }).await;
        }
    }
}

impl AsRef<Node> for ConfigComparison {
    fn as_ref(&self) -> &Node {
        &self.node
    }
}

impl Rpc for ReadDigests {
    const NAME: &str = "digests";
    type State = ConfigComparison;
    type Answer = Digests;

    async fn answer(self, comparison: &ConfigComparison) -> Digests {
        comparison.digests.borrow().clone()
    }
}
