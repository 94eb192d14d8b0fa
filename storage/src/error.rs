//! Why the store cannot start or go on.

use std::fmt::Display;

use crate::disk::{DiskError, Family};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(
        "the stored data is damaged: in column family `{family}`, {detail}. Restore a copy, or \
         run `keelmq repair` to keep what is still readable"
    )]
    Inconsistent { family: &'static str, detail: String },
    #[error(
        "the data folder belongs to a node of a cluster, and may hold only some of the shards. \
         Restore the [cluster] section, or set `node.data_dir` to another folder"
    )]
    Clustered,
    #[error("cannot start a thread of the store: {0}")]
    Thread(std::io::Error),
    #[error("the store has stopped, or cannot reach a shard")]
    Stopped,
}

impl StoreError {
    pub fn inconsistent(family: Family, detail: impl Display) -> Self {
        Self::Inconsistent { family: family.name(), detail: detail.to_string() }
    }

    /// What is damaged, without the advice that suits only a lone node.
    pub fn damage(&self) -> Option<String> {
        match self {
            Self::Disk(error) => error.damage(),
            Self::Inconsistent { family, detail } => {
                Some(format!("the stored data is damaged: in column family `{family}`, {detail}"))
            }
            _ => None,
        }
    }
}
