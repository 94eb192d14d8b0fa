//! `keelmq cluster recover`: merges the surviving nodes' data after a majority is lost for good.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use keelmq::Config;
use keelmq_cluster::{Recovery, RecoveryOutcome};
use keelmq_storage::disk::{Durability, Retry};
use keelmq_storage::folder::{self, DataDir};
use keelmq_storage::store::Storage;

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
    let opened = folders.map(|folder| open(folder, config, options.yes));
    let (stores, counts): (Vec<_>, Vec<_>) = opened.collect::<Result<_, _>>()?;
    let shards = counts[0];
    let recovery = Recovery::plan(stores, shards)?;
    let mut out = io::stdout();
    for (outcome, consequence) in CONSEQUENCES {
        if let count @ 1.. = recovery.outcomes().filter(|it| *it == outcome).count() {
            writeln!(out, "{count} of {shards} shards {consequence}.").map_err(Error::Output)?;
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

/// Also returns how many shards the folder has. A damaged one is repaired if it `may_change`.
fn open(folder: &Path, config: &Config, may_change: bool) -> Result<(Storage, u8), repair::Error> {
    if !DataDir::exists(folder) {
        return Err(repair::Error::NoData(folder.into()));
    }
    let dir = DataDir::open(folder, None, config.storage.shards)?;
    let (shards, min_free_space) = (dir.shards(), config.storage.min_free_space);
    if !may_change {
        let opened = folder::open(dir, min_free_space, Durability::Fsync);
        let opened = opened.map_err(|it| it.damage().map_or(it.into(), repair::Error::Damaged))?;
        return Ok((Storage::of(opened, Retry::never()), shards));
    }
    let (opened, account) = folder::salvage(dir, min_free_space)?;
    let storage = Storage::of(opened, Retry::never());
    if account != folder::NO_DAMAGE {
        Recovery::distrust(&storage)?;
        let report = keelmq_storage::repair::repair(&storage, shards)?;
        _ = writeln!(io::stdout(), "In {}:\n{account}\n{report}\n", folder.display());
    }
    Ok((storage, shards))
}
