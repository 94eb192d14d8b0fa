//! The metadata with all that the controller has decided, whether that is committed or not.

use crate::ids::NodeId;
use crate::metadata::{ClusterMetadata, Standing};

pub(super) struct Draft {
    metadata: ClusterMetadata,
    /// The version that was last proposed.
    proposed: u64,
}

impl Draft {
    pub(super) fn new(committed: &ClusterMetadata) -> Self {
        Self { metadata: committed.clone(), proposed: committed.version }
    }

    pub(super) fn metadata(&self) -> &ClusterMetadata {
        &self.metadata
    }

    /// Makes a new version, if `change` changes anything.
    pub(super) fn amend(&mut self, change: impl FnOnce(&mut ClusterMetadata)) {
        let mut next = self.metadata.clone();
        change(&mut next);
        if next != self.metadata {
            next.version += 1;
            self.metadata = next;
        }
    }

    pub(super) fn set_standing(&mut self, node: NodeId, standing: Standing) {
        self.amend(|metadata| {
            _ = metadata.members.entry(node).and_modify(|it| it.standing = standing)
        });
    }

    pub(super) fn take_proposal(&mut self) -> Option<&ClusterMetadata> {
        let version = self.metadata.version;
        (std::mem::replace(&mut self.proposed, version) < version).then_some(&self.metadata)
    }
}
