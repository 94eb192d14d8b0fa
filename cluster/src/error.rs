//! Why a node cannot take part in its cluster.

use keelmq_storage::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the cluster refuses this node: {0}")]
    Refused(String),
    #[error(
        "this node and {other:?} hold the data of different brokers, and two stores never merge. \
         A node with data can found a cluster with empty nodes; to join one, empty `node.data_dir`"
    )]
    TwoStores { other: String },
    #[error(
        "this node has left its cluster. To join again as a new node, delete what is in \
         `node.data_dir`"
    )]
    HasLeft,
    #[error(
        "this node's data is older than what the other nodes have seen of it, as after a restore \
         from a copy. It catches up from them when it starts again"
    )]
    OldCopy,
    #[error("a recovery needs data folders that all belong to one cluster")]
    NotOneCluster,
    #[error("cannot start the cluster's links: {0}")]
    Start(std::io::Error),
}

impl ClusterError {
    /// See [`StoreError::damage`].
    pub fn damage(&self) -> Option<String> {
        if let Self::Store(error) = self { error.damage() } else { None }
    }
}
