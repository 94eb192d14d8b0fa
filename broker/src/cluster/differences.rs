//! Finds the nodes whose config, password or ACL files differ from those of the others.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::digests::Digests;
use crate::api::Difference;
use crate::inquiry::Inquiry;
use crate::node::Node;

const CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// A change is logged only if it lasts this long, since no reload reaches all nodes at once.
const CONFIRM_AFTER: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct ReadDigests {}

/// Among the nodes that answer, by what they last loaded.
pub async fn find(node: &Arc<Node>) -> Vec<Difference> {
    let mut parts = BTreeMap::<String, BTreeMap<String, Vec<String>>>::new();
    for (name, digests) in node.ask_all(ReadDigests {}).await.given {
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
pub async fn watch(node: Arc<Node>) {
    let Some(cluster) = &node.cluster else { return };
    let mut unconfirmed = Vec::new();
    loop {
        node.leased().await;
        let (found, known) = (find(&node).await, cluster.differences.borrow().clone());
        let is_confirmed = found == known || found == unconfirmed;
        if is_confirmed && found != known {
            found.iter().filter(|it| !known.contains(it)).for_each(|it| tracing::warn!("{it}"));
            if found.is_empty() {
                tracing::info!("the nodes that answer have the same config and files again");
            }
            cluster.differences.send_replace(found.clone());
        }
        unconfirmed = found;
        tokio::time::sleep(if is_confirmed { CHECK_INTERVAL } else { CONFIRM_AFTER }).await;
    }
}

impl Inquiry for ReadDigests {
    const NAME: &str = "digests";
    type Answer = Digests;

    async fn answer(self, node: &Arc<Node>) -> Digests {
        node.cluster.as_ref().map(|it| it.digests.borrow().clone()).unwrap_or_default()
    }
}
