//! This node's id, and the cluster that it belongs to, as its data folder records them.

use std::sync::Arc;

use keelmq_storage::journal::Record;
use keelmq_storage::store::Storage;
use keelmq_storage::{CLUSTER_KEY, StoreError};

use super::message::{NodeInfo, StoreState};
use crate::consensus::Loss;
use crate::error::ClusterError;
use crate::frame::{Envelope, Plane};
use crate::ids::{ClusterId, NodeId};
use crate::record::{self, Identity, Membership, NODE_KEY, RESET_KEY};
use crate::settings::Settings;
use crate::start;
use crate::witness::{Progress, Witness};

pub(super) struct LocalNode {
    pub(super) id: NodeId,
    pub(super) witness: Arc<Witness>,
    pub(super) storage: Storage,
    /// `None` while the node looks for a cluster.
    membership: Option<Membership>,
    has_data: bool,
}

impl LocalNode {
    pub(super) fn open(
        witness: Arc<Witness>,
        storage: Storage,
        has_data: bool,
    ) -> Result<Self, ClusterError> {
        let membership = record::load(&storage, CLUSTER_KEY)?;
        let node = Self { id: witness.id, witness, storage, membership, has_data };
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
        self.record_member(cluster)
    }

    pub(super) fn join(&mut self, cluster: ClusterId, shards: u8) -> Result<(), StoreError> {
        self.storage.disk.set_shards(shards)?;
        self.set_membership(Membership { cluster, has_left: false })?;
        tracing::info!(%cluster, "joined a cluster");
        self.record_member(cluster)
    }

    fn record_member(&self, cluster: ClusterId) -> Result<(), StoreError> {
        let identity = Identity { id: self.id, starts: self.witness.starts() };
        start::record_member(&self.storage, cluster, identity)
    }

    /// A peer has seen this node come as far as `seen`, so it has started from an old copy. Returns
    /// the error that stops it. Its next start goes on from after `seen`, and in doubt.
    pub(super) fn on_exposed(&self, seen: Progress) -> ClusterError {
        self.witness.set_exposed();
        let identity = Identity { id: self.id, starts: self.witness.starts().max(seen.starts) + 1 };
        let recorded = start::doubt(&self.storage, Loss::Certain).and_then(|doubts| {
            record::write(
                &self.storage,
                doubts.into_iter().chain([
                    record::put(NODE_KEY, &identity),
                    record::put(RESET_KEY, &identity.starts),
                ]),
            )
        });
        recorded.map_or_else(ClusterError::Store, |()| ClusterError::OldCopy)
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
            None if settings.has_lost_data => StoreState::Lost,
            None => StoreState::Empty,
        };
        let Settings { name, address, zone, .. } = settings.clone();
        NodeInfo { id: self.id, name, address, zone, shards: settings.store.shards, store }
    }

    pub(super) fn begin_frame(&self, to: Option<NodeId>) -> Vec<u8> {
        let stamp = Some(self.witness.stamp());
        Envelope { cluster: self.cluster(), from: self.id, to, stamp }.begin(Plane::Control)
    }
}
