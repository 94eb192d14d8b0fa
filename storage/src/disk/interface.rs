//! What the store asks of a disk: ordered keys in a few families, written in atomic batches.

use std::ops::ControlFlow;
use std::path::PathBuf;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::bodies::SharedBodies;

/// An ordered key-value store. All that it holds when it is opened is durable, even a batch that the
/// last process never synced, since the journal is trimmed on the strength of that.
pub trait Disk: Send + Sync {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, DiskError>;

    /// Shows `visit` the keys in `from..until`, in order.
    fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError>;

    /// Writes all of `batch` or none of it, in order.
    ///
    /// After an error it is unknown which of the two happened, and the caller may write the same
    /// batch again.
    fn write(&self, batch: &[Write], durability: Durability) -> Result<(), DiskError>;

    /// Whether free space is under the watermark. Cheap enough to ask often.
    fn is_low_on_space(&self) -> bool;

    /// As cheap as [`Self::is_low_on_space`].
    fn usage(&self) -> Usage;

    /// Frees the reserve, for a writer of other files in the data folder that has met a full volume.
    fn release_reserve(&self);

    /// Other files in the data folder have grown by `bytes`, so free space is measured sooner.
    fn count_written(&self, bytes: u64);

    /// Starts giving back the space of deleted keys, without waiting. The store calls this when
    /// it falls idle; it writes nothing if there is little to gain.
    fn reclaim(&self);

    /// Records for the next start that the store, which is empty, has this many shards from now on.
    fn set_shards(&self, _shards: u8) -> Result<(), DiskError> {
        Ok(())
    }

    /// Who this node is in its cluster. It is kept apart from the keys and from the journal, so
    /// that it outlives both.
    fn member(&self) -> Option<String>;

    fn set_member(&self, member: Option<&str>) -> Result<(), DiskError>;

    /// Reads all its files through, past every cache of its own, and fails if any is damaged.
    fn verify(&self, _pace: Pace<'_>) -> Result<(), DiskError> {
        Ok(())
    }

    /// The large messages that are in use on this node, so that a read need not make another copy.
    fn bodies(&self) -> &SharedBodies;

    /// The keys as they are now. Their space is not given back while it lives.
    fn snapshot(&self) -> Result<Box<dyn Snapshot>, DiskError>;
}

/// Is told of the bytes that a long read has just got through. It may wait, or end the read.
pub type Pace<'a> = &'a mut dyn FnMut(u64) -> ControlFlow<()>;

/// What the store takes of its volume, and what is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Roughly. Other files on the volume are not in this.
    pub stored_bytes: u64,
    /// What can be written before space is low.
    pub room_bytes: u64,
    /// What the store can still count on if something else fills the volume.
    pub reserve_bytes: u64,
    /// Whether space is not only low, but so low that a write may soon fail.
    pub is_critical: bool,
}

impl Usage {
    pub const UNLIMITED: Self =
        Self { stored_bytes: 0, room_bytes: u64::MAX, reserve_bytes: u64::MAX, is_critical: false };
}

/// A view of a [`Disk`] that later writes do not change. A write that fails may end it.
pub trait Snapshot: Send {
    /// As [`Disk::scan`].
    fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError>;
}

/// A column family. `Log` has keys only in format 1, since the logs are now in the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    Log,
    Meta,
    Sessions,
    Inflight,
    Queues,
    Messages,
    Retained,
    Outbox,
    Timers,
    Delayed,
    Directory,
}

impl Family {
    pub const ALL: [Self; 11] = [
        Self::Log,
        Self::Meta,
        Self::Sessions,
        Self::Inflight,
        Self::Queues,
        Self::Messages,
        Self::Retained,
        Self::Outbox,
        Self::Timers,
        Self::Delayed,
        Self::Directory,
    ];

    /// The first of them, which format 1 has too.
    pub const FORMAT_1: &[Self] = Self::ALL.split_at(Self::Directory as usize).0;

    pub fn name(self) -> &'static str {
        match self {
            Self::Log => "log",
            Self::Meta => "meta",
            Self::Sessions => "sessions",
            Self::Inflight => "inflight",
            Self::Queues => "queues",
            Self::Messages => "messages",
            Self::Retained => "retained",
            Self::Outbox => "outbox",
            Self::Timers => "timers",
            Self::Delayed => "delayed",
            Self::Directory => "directory",
        }
    }
}

/// Where a scan goes after the key that it has just shown.
#[derive(Debug, PartialEq, Eq)]
pub enum Scan {
    Next,
    /// To the first key at or after this one, which lies ahead.
    Seek(Vec<u8>),
    Stop,
}

/// One change in a batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Write {
    Put {
        family: Family,
        #[serde(with = "serde_bytes")]
        key: Vec<u8>,
        value: Bytes,
    },
    Delete {
        family: Family,
        key: Vec<u8>,
    },
    DeleteRange {
        family: Family,
        from: Vec<u8>,
        until: Vec<u8>,
    },
}

impl Write {
    /// Its family, and its first key.
    #[inline]
    pub fn place(&self) -> (Family, &[u8]) {
        let (Self::Put { family, key, .. }
        | Self::Delete { family, key }
        | Self::DeleteRange { family, from: key, .. }) = self;
        (*family, key)
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Put { key, value, .. } => key.len() + value.len(),
            Self::Delete { key, .. } => key.len(),
            Self::DeleteRange { from, until, .. } => from.len() + until.len(),
        }
    }
}

/// What a write has survived once it returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Durability {
    /// A power cut.
    #[default]
    Fsync,
    /// A crash of the process.
    Os,
}

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    /// It may work later: the volume is full, or the device failed a request.
    #[error("cannot use the data in {}: {cause}", .path.display())]
    Unavailable { path: PathBuf, cause: String },
    #[error(
        "the data in {} is damaged: {cause}. Restore a copy, or run `keelmq repair` to keep what \
         is still readable",
        .path.display()
    )]
    Damaged { path: PathBuf, cause: String },
}

impl DiskError {
    /// Whether the device has failed a request, as it does for a bad sector. RocksDB gives only a text.
    pub fn is_io_error(&self) -> bool {
        matches!(self, Self::Unavailable { cause, .. } if cause.contains("Input/output error"))
    }

    /// What is damaged, without the advice that suits only a lone node.
    pub fn damage(&self) -> Option<String> {
        let Self::Damaged { path, cause } = self else { return None };
        Some(format!("the data in {} is damaged: {cause}", path.display()))
    }
}

/// The first key that sorts after `key`.
pub(crate) fn key_after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}
