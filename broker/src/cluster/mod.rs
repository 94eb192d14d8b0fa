//! What the broker does differently as a node of a cluster.

pub mod differences;
pub mod digests;
mod drain;
mod host;
mod service;

use std::sync::Arc;

use keelmq_cluster::{Access, Cluster, ClusterThreads, Settings};
use keelmq_storage::disk::Disk;
use keelmq_storage::store::Store;
use tokio::sync::watch;

use self::digests::Digests;
pub use self::drain::send_clients_away;
use self::host::ClusterHost;
pub use self::service::Service;
use crate::api::Difference;
use crate::config::{self, read_secret};
use crate::registry::Registry;
use crate::worker::StoreHost;
use crate::{Error, ports};

/// A secret this short could be guessed by anyone who can reach the port.
const MIN_SECRET_LEN: usize = 16;

pub struct Membership {
    pub handle: Cluster,
    pub service: Arc<Service>,
    /// Of the config that this node has loaded.
    pub digests: watch::Sender<Digests>,
    /// As of the last check.
    pub differences: watch::Sender<Vec<Difference>>,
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

/// Takes the place of a lone node's store.
pub fn join(
    config: &config::Cluster,
    (name, disk, store): (String, Box<dyn Disk>, keelmq_storage::store::Settings),
    (host, registry): (StoreHost, Arc<Registry>),
    on_failure: impl FnOnce() + Clone + Send + 'static,
) -> Result<(Store, Membership, ClusterThreads), Error> {
    let secret = read_cluster_secret(config)?;
    let listener = ports::bind("cluster.bind".into(), config.bind)?;
    let bound = listener.local_addr().unwrap_or(config.bind);
    tracing::info!(protocol = "cluster", address = %bound, "listening");
    let config::Cluster { expect, replicas, failure_timeout, replace_after, .. } = *config;
    let address = config.advertise.clone().unwrap_or_else(|| bound.to_string()).into();
    let settings =
        Settings { name, address, expect, replicas, failure_timeout, replace_after, store };
    let access = Access { listener, secret, seeds: config.seeds.clone() };

    let service = Arc::new(Service::default());
    let host = ClusterHost::new(host, service.clone(), registry);
    let (store, handle, threads) =
        Cluster::start(disk, settings, access, host, on_failure).map_err(Error::new)?;
    let (digests, differences) = Default::default();
    Ok((store, Membership { handle, service, digests, differences }, threads))
}
