//! Starts the store of a node that is part of a cluster.

use std::sync::Arc;

use keelmq_cluster::{Access, Cluster, ClusterThreads, Settings};
use keelmq_session::shared::Shared;
use keelmq_storage::folder;
use keelmq_storage::store::{self, Storage, Store};

use crate::config::{self, read_secret};
use crate::error::Error;
use crate::ports;

/// A secret this short could be guessed by anyone who can reach the port.
const MIN_SECRET_LEN: usize = 16;

pub fn join(
    node: &config::Node,
    config: &config::Cluster,
    storage: Storage,
    store: store::Settings,
    shared: Arc<Shared>,
    on_failure: impl Fn() + Clone + Send + Sync + 'static,
) -> Result<(Store, Cluster, ClusterThreads), Error> {
    let secret = read_cluster_secret(config)?;
    let listener = ports::bind("cluster.bind".into(), config.bind)?;
    let bound = listener.local_addr().unwrap_or(config.bind);
    tracing::info!(protocol = "cluster", address = %bound, "listening");
    let config::Cluster { expect, replicas, failure_timeout, replace_after, .. } = *config;
    let name = shared.name.clone();
    let address = config.advertise.clone().unwrap_or_else(|| bound.to_string()).into();
    let (zone, has_lost_data) =
        (node.zone.clone(), !folder::folders_set_aside(&node.data_dir).is_empty());
    let settings = Settings {
        name,
        address,
        zone,
        has_lost_data,
        expect,
        replicas,
        failure_timeout,
        replace_after,
        store,
    };
    let access = Access { listener, secret, seeds: config.seeds.clone() };
    Cluster::start(storage, settings, access, shared, on_failure).map_err(Error::new)
}

pub fn read_cluster_secret(config: &config::Cluster) -> Result<String, Error> {
    let file = &config.secret_file;
    let secret =
        read_secret(file).map_err(|cause| Error::file("cluster.secret_file", file, cause))?;
    if secret.len() < MIN_SECRET_LEN {
        tracing::warn!(?file, "the cluster's secret is short; use 32 random characters");
    }
    Ok(secret)
}
