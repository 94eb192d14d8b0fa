//! Why a broker cannot start or go on.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use keelmq_storage::StoreError;
use keelmq_storage::disk::DiskError;
use keelmq_storage::folder::{self, DataDirError};

use crate::config::ConfigError;
use crate::transport;

/// Why a broker cannot start or go on. Its text tells an operator what to change.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Cause>);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    DataDir(#[from] DataDirError),
    #[error(transparent)]
    Folder(#[from] folder::Error),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Cluster(#[from] keelmq_cluster::ClusterError),
    #[error(
        "{0}. No other node has a copy. Restore one, or keep what is still readable: with \
         `keelmq cluster recover` if the folder has been in a cluster, and otherwise with `keelmq \
         repair` and no [cluster] section"
    )]
    OnlyCopy(String),
    #[error("{key}: cannot listen on {address}: {cause}")]
    Bind { key: String, address: String, cause: io::Error },
    #[error("{key}: {}: {cause}", path.display())]
    File { key: &'static str, path: PathBuf, cause: io::Error },
    #[error("{}:{number}: {problem}", path.display())]
    Line { path: PathBuf, number: usize, problem: String },
    #[error(
        "{0}. That has happened after each of several rebuilds. Check the disk, and move \
         the folders set-aside-N out of the data folder to try again"
    )]
    DamagedAgain(String),
    #[error("cannot accept connections: {0}")]
    Accept(io::Error),
    #[error("listeners[{index}].{cause}")]
    Tls { index: usize, cause: transport::FileError },
    #[error("admin.{0}")]
    AdminTls(transport::FileError),
    #[error("bridges[{index}].{cause}")]
    Bridge { index: usize, cause: String },
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
    #[error("the thread {0} has panicked")]
    Panic(String),
}

impl Error {
    pub(crate) fn new(cause: impl Into<Cause>) -> Self {
        Self(Box::new(cause.into()))
    }

    /// What is damaged, if that is the cause.
    pub(crate) fn damage(&self) -> Option<String> {
        match &*self.0 {
            Cause::DataDir(error) => error.damage(),
            Cause::Folder(error) => error.damage(),
            Cause::Disk(error) => error.damage(),
            Cause::Store(error) => error.damage(),
            Cause::Cluster(error) => error.damage(),
            _ => None,
        }
    }

    /// The same, at a start. A sector that cannot be read would stop every start.
    pub(crate) fn damage_or_bad_sector(&self) -> Option<String> {
        match &*self.0 {
            Cause::Folder(keelmq_storage::folder::Error::Disk(error)) if error.is_io_error() => {
                Some(error.to_string())
            }
            _ => self.damage(),
        }
    }

    pub(crate) fn is_old_copy(&self) -> bool {
        matches!(*self.0, Cause::Cluster(keelmq_cluster::ClusterError::OldCopy))
    }

    /// The listener at this index in the config cannot have `address`, because of its setting `key`.
    pub(crate) fn bind(index: usize, key: &str, address: impl Display, cause: io::Error) -> Self {
        let (key, address) = (format!("listeners[{index}].{key}"), address.to_string());
        Self::new(Cause::Bind { key, address, cause })
    }

    /// A TLS file of the listener at this index in the config cannot be used.
    pub(crate) fn tls(index: usize, cause: transport::FileError) -> Self {
        Self::new(Cause::Tls { index, cause })
    }

    /// The file that the setting `key` names cannot be used.
    pub(crate) fn file(key: &'static str, path: &Path, cause: io::Error) -> Self {
        Self::new(Cause::File { key, path: path.into(), cause })
    }
}

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        Self::new(error)
    }
}
