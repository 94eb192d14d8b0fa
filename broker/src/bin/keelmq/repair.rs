//! `keelmq repair`: keeps what is readable of a damaged data folder, and makes that consistent.

use std::io::{self, Write};
use std::path::PathBuf;

use keelmq::Config;
use keelmq_storage::disk::Retry;
use keelmq_storage::folder::{self, DataDir, DataDirError};
use keelmq_storage::store::Storage;
use keelmq_storage::{CLUSTER_KEY, StoreError};

use crate::logging;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no KeelMQ data in {}. Name the folder with `node.data_dir`", .0.display())]
    NoData(PathBuf),
    #[error(
        "the data folder belongs to a node of a cluster, and a repair would make it differ from the \
         other replicas. Start the node, which rebuilds damaged data from those. If there are none, \
         see `keelmq cluster recover`"
    )]
    Clustered,
    #[error("{0}. With --yes, what is still readable of it is kept")]
    Damaged(String),
    #[error(transparent)]
    Folder(#[from] DataDirError),
    #[error(transparent)]
    Files(#[from] folder::Error),
    #[error("the repair failed: {0}")]
    Records(#[from] StoreError),
}

pub fn repair(config: &Config) -> Result<(), Error> {
    let _log = logging::Logger::start(&config.log);
    let folder = &config.node.data_dir;
    // Opening any other folder would make an empty store there, and find it healthy.
    if !DataDir::exists(folder) {
        return Err(Error::NoData(folder.clone()));
    }
    if config.cluster.is_some() {
        return Err(Error::Clustered);
    }
    if let Some(shards) = folder::remake_manifest(folder)? {
        print_progress(format_args!(
            "Made a new manifest.toml, for the {shards} shards in the database"
        ));
    }
    let dir = DataDir::open(folder, None, config.storage.shards)?;
    let shards = dir.shards();
    print_progress(format_args!("Reading all files in {}", dir.path().display()));
    let (opened, salvaged) = folder::salvage(dir, config.storage.min_free_space)?;
    let storage = Storage::of(opened, Retry::never());
    if storage.journal.value(CLUSTER_KEY).is_some() {
        return Err(Error::Clustered);
    }
    print_progress(format_args!("{salvaged}\n\nChecking sessions, queues and retained messages"));
    let report = keelmq_storage::repair::repair(&storage, shards)?;
    storage.close()?;
    print_progress(format_args!("{report}\n\nThe broker can start."));
    Ok(())
}

/// Ignores errors, because a closed standard output must not stop a repair halfway.
fn print_progress(text: std::fmt::Arguments) {
    _ = writeln!(io::stdout(), "{text}");
}
