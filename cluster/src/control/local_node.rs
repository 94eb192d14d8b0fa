//! This node's id, and the cluster that it belongs to, as its data folder records them.

use keelmq_storage::journal::Record;
use keelmq_storage::store::Storage;
use keelmq_storage::{CLUSTER_KEY, StoreError};

use super::message::{NodeInfo, StoreState};
use crate::error::ClusterError;
use crate::frame::{Envelope, Plane};
use crate::ids::{ClusterId, NodeId};
use crate::record::{self, Identity, Membership, NODE_KEY};
use crate::settings::Settings;

pub(super) struct LocalNode {
    pub(super) id: NodeId,
    /// How often it has started.
    pub(super) starts: u32,
    /// `None` while the node looks for a cluster.
    membership: Option<Membership>,
    has_data: bool,
    storage: Storage,
}

/// The id of the node that `storage` belongs to. It is made from `seed` if there is none yet.
pub fn identify(storage: &Storage, seed: u64) -> Result<NodeId, StoreError> {
    let new = Identity { id: NodeId(fastrand::Rng::with_seed(seed).u64(1..)), starts: 0 };
    let Identity { id, starts } = record::load(storage, NODE_KEY)?.unwrap_or(new);
    record::write(storage, [record::put(NODE_KEY, &Identity { id, starts: starts + 1 })])?;
    Ok(id)
}

impl LocalNode {
    pub(super) fn open(storage: Storage, has_data: bool) -> Result<Self, ClusterError> {
        let Identity { id, starts } =
            record::load(&storage, NODE_KEY)?.ok_or(StoreError::Stopped)?;
        let membership = record::load(&storage, CLUSTER_KEY)?;
        let node = Self { id, starts, membership, has_data, storage };
        if node.has_left() { Err(ClusterError::HasLeft) } else { Ok(node) }
    }

    /// `None` while the node looks for a cluster.
    pub(super) fn cluster(&self) -> Option<ClusterId> {
        self.membership.map(|it| it.cluster)
    }

    pub(super) fn has_left(&self) -> bool {
        self.membership.is_some_and(|it| it.has_left)
    }

    /// Founds `cluster`. `install` must sync the given records together with the first metadata.
    pub(super) fn found(
        &mut self,
        cluster: ClusterId,
        install: impl FnOnce(Vec<Record>) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let membership = Membership { cluster, has_left: false };
        install(vec![record::put(CLUSTER_KEY, &membership)])?;
        tracing::info!(%cluster, "founded a cluster");
        self.membership = Some(membership);
        Ok(())
    }

    pub(super) fn join(&mut self, cluster: ClusterId, shards: u8) -> Result<(), StoreError> {
        self.storage.disk.set_shards(shards)?;
        self.set_membership(Membership { cluster, has_left: false })?;
        tracing::info!(%cluster, "joined a cluster");
        Ok(())
    }

    pub(super) fn leave(&mut self) -> Result<(), ClusterError> {
        if let Some(membership) = self.membership.filter(|it| !it.has_left) {
            tracing::info!("this node has left the cluster. Stop it, and delete its data folder");
            self.set_membership(Membership { has_left: true, ..membership })?;
        }
        Ok(())
    }

    fn set_membership(&mut self, membership: Membership) -> Result<(), StoreError> {
        record::write(&self.storage, [record::put(CLUSTER_KEY, &membership)])?;
        self.membership = Some(membership);
        Ok(())
    }

    pub(super) fn info(&self, settings: &Settings) -> NodeInfo {
        let store = match self.membership {
            Some(membership) => StoreState::Member(membership.cluster),
            None if self.has_data => StoreState::Standalone,
            None => StoreState::Empty,
        };
        let Settings { name, address, .. } = settings.clone();
        NodeInfo { id: self.id, name, address, shards: settings.store.shards, store }
    }

    pub(super) fn begin_frame(&self, to: Option<NodeId>) -> Vec<u8> {
        Envelope { cluster: self.cluster(), from: self.id, to }.begin(Plane::Control)
    }
}
