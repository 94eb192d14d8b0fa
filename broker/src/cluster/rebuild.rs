//! Rebuilds a node whose data is damaged from the other nodes.
//!
//! The node sets all its data aside, starts again with none, and is sent a snapshot of each shard.
//! `keelmq_cluster` sees to it that the node's votes do no harm meanwhile.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use keelmq_cluster::{Cluster, Owner};
use keelmq_storage::folder::{self, Remains};

use crate::admin;
use crate::config::Config;
use crate::error::{Cause, Error};
use crate::node::Node;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// Long enough for `keelmq scrub` to hear of a finding, which the restart forgets, and for a node
/// that has decided just before to stop.
const NOTICE: Duration = Duration::from_secs(2);

/// If the damage comes back with every rebuild, the node stops before it fills its volume.
const MAX_SET_ASIDE: usize = 3;

/// Sets the data aside, unless no other node has a copy. `finding` says what is damaged.
pub fn set_aside(config: &Config, finding: String) -> Result<(), Error> {
    let folder = &config.node.data_dir;
    let remains = Remains::read(folder).map_err(Error::new)?;
    let has_copies = config.cluster.as_ref().is_some_and(|cluster| cluster.replicas > 1);
    let member = match Owner::of(&remains) {
        Owner::Member(member) if has_copies => Some(member),
        Owner::Unknown if has_copies => None,
        Owner::Member(_) | Owner::Unknown | Owner::Alone => {
            _ = folder::forget_damage(folder);
            return Err(Error::new(Cause::OnlyCopy(finding)));
        }
    };
    if folder::folders_set_aside(folder).len() >= MAX_SET_ASIDE {
        return Err(Error::new(Cause::DamagedAgain(finding)));
    }
    let aside = remains.set_aside(member, config.storage.shards).map_err(Error::new)?;
    tracing::error!(
        "{finding}. This node has set its data aside in {}, and rebuilds it from the other nodes",
        aside.display()
    );
    Ok(())
}

/// Deletes what was set aside, once the other nodes are known to hold all of it. Until then it may
/// be the last copy of something.
pub async fn delete_what_is_set_aside(node: Arc<Node>, cluster: Cluster) {
    let (known, unknown): (Vec<_>, Vec<_>) =
        folder::folders_set_aside(&node.data_dir).into_iter().partition(|it| it.1);
    for (path, _) in unknown {
        tracing::warn!(
            "{} holds damaged data of unknown origin. Delete it when this node is ready",
            path.display()
        );
    }
    if known.is_empty() {
        return;
    }
    while !(node.is_leased() && cluster.status().await.is_some_and(|it| it.has_all_shards)) {
        tokio::time::sleep(LOOK_INTERVAL / 5).await;
    }
    _ = tokio::task::spawn_blocking(|| known.into_iter().for_each(|(path, _)| delete(path))).await;
}

fn delete(path: PathBuf) {
    match std::fs::remove_dir_all(&path) {
        Ok(()) => tracing::info!("deleted {}, since the other nodes hold its data", path.display()),
        Err(error) => tracing::warn!("cannot delete {}: {error}", path.display()),
    }
}

/// Stops the node when a scrub has found damage, so that it is rebuilt. What is not damaged still
/// serves, so it waits until the cluster can do without this node.
pub async fn act_on_scrubs(node: Arc<Node>, cluster: Cluster, fail: impl Fn()) {
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        if node.scrub.damage(Some(&cluster)).is_none() {
            continue;
        }
        tokio::time::sleep(NOTICE).await;
        if let Some(finding) = node.scrub.damage(Some(&cluster))
            && is_next(&node, &cluster).await
        {
            match folder::record_damage(&node.data_dir, &finding) {
                Ok(()) => return fail(),
                Err(error) => tracing::error!("cannot begin to rebuild this node: {error}"),
            }
        }
    }
}

/// Whether the cluster can do without this node, and no damaged node with an earlier name goes first.
async fn is_next(node: &Node, cluster: &Cluster) -> bool {
    let scrubs = admin::scrubs(node).await.nodes;
    let status = cluster.status().await.unwrap_or_default();
    let is_out = !node.is_leased() && status.has_all_shards;
    is_out
        || (status.tolerated_failures > 0
            && !scrubs.iter().any(|it| it.damage.is_some() && it.node < node.name))
}
