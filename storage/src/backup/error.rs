//! Why a backup cannot be taken, read or restored.

use std::io;

use crate::disk::DiskError;
use crate::error::StoreError;
use crate::folder::{self, DataDirError};
use crate::format::FORMAT;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a shard is unavailable, or this node is not serving")]
    Unavailable,
    #[error("shard {shard} cannot be read: {cause}")]
    Shard { shard: u8, cause: String },
    #[error("it is not a KeelMQ backup")]
    Foreign,
    #[error("it has format {0}, and this KeelMQ reads format {FORMAT}. Run a newer KeelMQ")]
    NewerFormat(u32),
    #[error("it is damaged before byte {0}")]
    Damaged(u64),
    #[error("it breaks off at byte {0}")]
    Incomplete(u64),
    #[error(transparent)]
    Input(io::Error),
    #[error(transparent)]
    Folder(#[from] DataDirError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<folder::Error> for Error {
    fn from(error: folder::Error) -> Self {
        match error {
            folder::Error::Folder(error) => error.into(),
            folder::Error::Disk(error) => error.into(),
        }
    }
}
