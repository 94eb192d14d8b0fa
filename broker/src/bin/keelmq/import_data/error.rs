//! Why nothing was imported.

use std::path::PathBuf;
use std::{fmt, io};

use keelmq_storage::import;

#[derive(Debug, thiserror::Error)]
#[error("nothing was imported from {}: {cause}", file.display())]
pub struct Error {
    pub(super) file: PathBuf,
    pub(super) cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error("it is empty")]
    Empty,
    #[error("it is a folder or a pipe; name the file, which is usually called mosquitto.db")]
    NoFile,
    #[error(
        "it is an SQLite file without Mosquitto's tables. If Mosquitto was killed, they are in the \
         file whose name ends in -wal, which must be beside it"
    )]
    NoTables,
    #[error("it is neither a mosquitto.db nor the SQLite file of Mosquitto 2.1")]
    Foreign,
    #[error(
        "it has format {0}, from before Mosquitto 1.6. To convert it, start and stop Mosquitto 1.6 \
         on a copy. Later versions may drop its sessions"
    )]
    OlderFormat(u32),
    #[error("it has format {0}, which is later than that of Mosquitto 2.1")]
    NewerFormat(String),
    #[error("it is damaged {0}: {1}")]
    Damaged(Place, String),
    #[error("it is damaged, says SQLite: {0}")]
    DamagedPages(String),
    #[error("--bridge: the config has no bridge called {0:?}")]
    NoSuchBridge(String),
    #[error("--mount-point: no listener of the config has the tenant {0:?}")]
    NoSuchTenant(String),
    #[error("the mount points of the tenants {0} and {1} overlap, and a topic can be in only one")]
    MountsOverlap(String, String),
    #[error("--users {}: {}", .0.display(), .1)]
    Users(PathBuf, String),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("SQLite: {0}")]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Storage(#[from] import::Error),
}

/// Where a record is in its store.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Byte(u64),
    Row(&'static str, i64),
}

impl Place {
    pub fn damaged(self, problem: impl fmt::Display) -> Cause {
        Cause::Damaged(self, problem.to_string())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Byte(offset) => write!(f, "in the record at byte {offset}"),
            Self::Row(table, row) => write!(f, "in row {row} of the table {table}"),
        }
    }
}
