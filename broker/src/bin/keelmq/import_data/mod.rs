//! `keelmq import --data`: fills an empty data folder from what Mosquitto has stored.
//!
//! Mosquitto has two stores: `db_file`, which is made of `chunk`s, and `sqlite`. Either yields the
//! same `record`s, which `transfer` turns into KeelMQ's sessions and messages.

mod bridges;
mod chunk;
mod db_file;
mod deliveries;
mod error;
mod messages;
mod owners;
mod progress;
mod record;
mod report;
mod sqlite;
mod store;
mod tenants;
mod transfer;
mod users;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{self, Path, PathBuf};

use keelmq::Config;
use keelmq_storage::import::Import;
use keelmq_storage::time;

use self::bridges::{BridgeIds, LocalId};
use self::db_file::DbFile;
use self::error::Cause;
pub use self::error::Error;
use self::owners::Owners;
use self::progress::Progress;
use self::report::Report;
use self::sqlite::Sqlite;
use self::store::Store;
use self::tenants::Tenants;
use self::transfer::{Destinations, Transfer};
use self::users::Users;
use crate::import::Mount;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Fill an empty data folder from Mosquitto's mosquitto.db, or from its SQLite file
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// With --data: give the bridge NAME the queue that Mosquitto keeps under this local_clientid
    #[arg(long, value_name = "NAME=ID")]
    bridge: Vec<LocalId>,
    /// With --data: also store the users and roles of this dynamic-security file
    #[arg(long, value_name = "FILE")]
    users: Option<PathBuf>,
    /// With --data or --acl: the mount_point that a tenant stands for [default with --data: TENANT/]
    #[arg(long, value_name = "TENANT=PREFIX")]
    pub mount_point: Vec<Mount>,
}

pub fn import(config: &Config, has_config_file: bool, options: Options) -> Result<(), Error> {
    let file = options.data.clone().unwrap_or_default();
    let mut report = fill(config, &file, options).map_err(|cause| Error { file, cause })?;
    match (config.has_stored_users(), report.users_and_roles) {
        (true, None) => report.remark(
            "no users are stored yet, so none can log in. Once the broker has started, load them \
             with `keelmq users import FILE`",
        ),
        (false, Some(_)) => {
            report.remark("the users cannot log in until you set auth.users = true")
        }
        _ => {}
    }
    if !has_config_file && !config.listeners.iter().any(|it| config.checks_user_names(it)) {
        report.remark(
            "no config was given, so the data is in the default folder, and every session is \
             anonymous. If the broker will have a config, remove that folder and import again with -c",
        );
    }
    // The import is complete, so a closed stream is no failure.
    for warning in report.warnings() {
        _ = writeln!(io::stderr(), "warning: {warning}");
    }
    let next = match config.cluster {
        Some(_) => "Start this node together with empty ones, and it founds a new cluster.",
        None => "The broker can start.",
    };
    let folder = path::absolute(&config.node.data_dir).unwrap_or_default();
    _ = writeln!(io::stdout(), "Imported to {}\n{report}{next}", folder.display());
    Ok(())
}

/// Whether the file is one of Mosquitto's stores.
pub fn is_store(path: &Path) -> bool {
    let is_magic = |start: Vec<u8>| start.starts_with(db_file::MAGIC) || start == sqlite::MAGIC;
    path.is_file() && File::open(path).and_then(|file| first_bytes(&file)).is_ok_and(is_magic)
}

fn first_bytes(file: &File) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    file.take(sqlite::MAGIC.len() as u64).read_to_end(&mut start)?;
    Ok(start)
}

fn fill(config: &Config, path: &Path, options: Options) -> Result<Report, Cause> {
    let bridges = BridgeIds::new(&config.bridges, options.bridge)?;
    let mut tenants = Tenants::new(config, &options.mount_point)?;
    if !fs::metadata(path)?.is_file() {
        return Err(Cause::NoFile);
    }
    let (file, mut progress) = (File::open(path)?, Progress::new()?);
    let start = first_bytes(&file)?;

    let (node, date) = (&config.node, time::wall());
    let mut import =
        Import::begin(&node.data_dir, node.name.as_deref(), config.storage.shards, date)?;
    let mut report = Report::default();
    let users = options.users.map(|path| Users::import(&path, &mut import, &mut report));
    let owners = Owners::new(config, users.transpose()?.unwrap_or_default());
    let store: Box<dyn Store> = match start == sqlite::MAGIC {
        true => Box::new(Sqlite::open(path, &mut progress)?),
        false => Box::new(DbFile::open(file, &import.scratch_file(), &mut progress)?),
    };
    tenants.place_clients((&*store, config), &bridges, &mut report)?;
    let to = Destinations { config, bridges: &bridges, tenants: &tenants, owners };
    let report = Transfer::new(&*store, &mut import, to, date, report)?.run(&mut progress)?;
    drop(store);
    import.finish()?;
    Ok(report)
}
