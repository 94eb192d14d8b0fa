//! Turns the errors of RocksDB and of the file system into a [`DiskError`].

use std::io;
use std::path::Path;

use crate::disk::DiskError;

pub(super) fn io_failure(path: &Path) -> impl FnOnce(io::Error) -> DiskError {
    move |error| DiskError::Unavailable { path: path.into(), cause: error.to_string() }
}

pub(super) fn rocks_failure(path: &Path) -> impl FnOnce(rocksdb::Error) -> DiskError {
    move |error| {
        let (kind, cause) = (error.kind(), error.into_string());
        if kind == rocksdb::ErrorKind::Corruption || cause.contains(".sst: No such file") {
            return damaged(path, cause);
        }
        DiskError::Unavailable { path: path.into(), cause }
    }
}

/// After a failed compaction RocksDB stalls writes, and seldom says why.
pub(super) fn stalled(path: &Path) -> impl FnOnce(rocksdb::Error) -> DiskError {
    move |error| {
        let cause = format!(
            "writes have stopped because a compaction has failed ({error}). No space left on the \
             volume is the usual reason"
        );
        DiskError::Unavailable { path: path.into(), cause }
    }
}

pub(super) fn damaged(path: &Path, cause: String) -> DiskError {
    DiskError::Damaged { path: path.into(), cause }
}
