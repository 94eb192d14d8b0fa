//! `keelmq cluster recover`: merges the surviving nodes' data after a majority is lost for good.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use keelmq::Config;
use keelmq_cluster::{Recovery, RecoveryOutcome};
use keelmq_storage::checkpoint::{DataDir, RocksDisk};
use keelmq_storage::disk::Disk;

use crate::error::Error;
use crate::repair;

#[derive(Args)]
pub struct Options {
    /// The data folder of another stopped node that has survived. It is used up
    #[arg(long, value_name = "DIR")]
    with: Vec<PathBuf>,
    /// Accept the losses. Without this nothing is changed
    #[arg(long)]
    yes: bool,
}

const CONSEQUENCES: [(RecoveryOutcome, &str); 3] = [
    (RecoveryOutcome::Whole, "have all that was acknowledged"),
    (
        RecoveryOutcome::MayBeBehind,
        "may lack acknowledged messages, subscriptions and sessions that only the lost nodes had",
    ),
    (
        RecoveryOutcome::Lost,
        "have no replica here: their sessions, queues and retained messages are lost",
    ),
];

pub fn recover(config: &Config, options: &Options) -> Result<(), Error> {
    let folders = [&config.node.data_dir].into_iter().chain(&options.with);
    let disks = folders.map(|folder| open(folder, config)).collect::<Result<_, _>>()?;
    let recovery = Recovery::plan(disks, config.storage.shards)?;
    let mut out = io::stdout();
    for (outcome, consequence) in CONSEQUENCES {
        if let count @ 1.. = recovery.outcomes().filter(|it| *it == outcome).count() {
            writeln!(out, "{count} of {} shards {consequence}.", config.storage.shards)
                .map_err(Error::Output)?;
        }
    }
    writeln!(out, "Messages may be delivered again, even at QoS 2.").map_err(Error::Output)?;
    if !options.yes {
        return Err(Error::Unconfirmed);
    }
    recovery.run()?;
    let next =
        "Start it with empty nodes, and it founds a new cluster. No old data folder can join that.";
    writeln!(out, "This node now holds all that is left. {next}").map_err(Error::Output)
}

fn open(folder: &Path, config: &Config) -> Result<Arc<dyn Disk>, repair::Error> {
    if !DataDir::exists(folder) {
        return Err(repair::Error::NoData(folder.into()));
    }
    let dir = DataDir::open(folder, None, config.storage.shards)?;
    Ok(Arc::new(RocksDisk::open(dir, config.storage.min_free_space)?))
}
