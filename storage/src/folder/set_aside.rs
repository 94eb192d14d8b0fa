//! Empties the damaged folder of a cluster's node, so that it can be filled from the other nodes.
//!
//! Nothing is deleted yet. The data moves into a folder `set-aside-N` within the data folder, and
//! stays there until the node has seen that the others hold all of it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::data_dir::{
    DATABASE, DataDirError, JOURNAL, Lock, SALVAGED_DATABASE, begin, failed_at, host_name, rename,
    sync_parent, unless_missing,
};
use super::manifest::Manifest;
use crate::disk::Durability;
use crate::journal::{self, DirFiles, Values};

const PREFIX: &str = "set-aside-";

/// An empty file in a folder that is set aside, if its data is known to be that of a cluster.
const REPLACEABLE: &str = "replaceable";

/// Holds what a running node has found, which the next start might not find again.
const FINDING: &str = "damage";

/// What a damaged folder still says about whose it is. The folder is locked while this lives.
pub struct Remains {
    /// `None` unless a head of the journal is intact.
    pub values: Option<Values>,
    manifest: Option<Manifest>,
    folder: PathBuf,
    _lock: Lock,
}

impl Remains {
    pub fn read(folder: &Path) -> Result<Self, DataDirError> {
        let _lock = Lock::take(folder)?;
        let journal = Some(folder.join(JOURNAL)).filter(|path| path.is_dir());
        let files = journal.and_then(|path| DirFiles::open(&path, Durability::Os).ok());
        let values = files.and_then(|files| journal::peek_values(&files));
        Ok(Self {
            values,
            manifest: Manifest::read(folder).ok().flatten(),
            folder: folder.into(),
            _lock,
        })
    }

    pub fn has_manifest(&self) -> bool {
        self.manifest.is_some()
    }

    /// See [`Disk::member`](crate::disk::Disk::member).
    pub fn member(&self) -> Option<String> {
        self.manifest.as_ref()?.member.clone()
    }

    /// Leaves an empty store of this `member`, and returns where the data has gone. `shards` counts
    /// only if the manifest is lost.
    ///
    /// If this is cut short, the folder still looks damaged, or else has lost nothing.
    pub fn set_aside(self, member: Option<String>, shards: u8) -> Result<PathBuf, DataDirError> {
        let Self { folder, manifest, .. } = &self;
        let (name, shards) =
            manifest.clone().map_or_else(|| (host_name(), shards), |it| (it.name, it.shards));
        let mut manifest = Manifest::new(name, shards);
        manifest.member = member;
        let mut names = (1u64..).map(|number| folder.join(format!("{PREFIX}{number}")));
        let aside = names.find(|name| !name.exists()).expect("a folder holds finitely many names");
        let empty = || {
            fs::create_dir(&aside)?;
            manifest.write(&aside)?;
            if manifest.member.is_some() {
                File::create(aside.join(REPLACEABLE))?;
            }
            manifest.write(folder)?;
            for name in [SALVAGED_DATABASE, DATABASE, JOURNAL] {
                unless_missing(rename(&folder.join(name), &aside.join(name)))?;
            }
            File::open(folder)?.sync_all()?;
            forget_damage(folder)?;
            begin(folder)
        };
        empty().map_err(failed_at(folder))?;
        Ok(aside)
    }
}

/// Leaves word for the next start.
pub fn record_damage(folder: &Path, finding: &str) -> io::Result<()> {
    let path = folder.join(FINDING);
    // A full volume may leave the file empty, and that is enough.
    fs::write(&path, finding).or_else(|error| if path.exists() { Ok(()) } else { Err(error) })?;
    sync_parent(&path)
}

pub fn recorded_damage(folder: &Path) -> Option<String> {
    fs::read_to_string(folder.join(FINDING)).ok()
}

pub fn forget_damage(folder: &Path) -> io::Result<()> {
    unless_missing(fs::remove_file(folder.join(FINDING)))
}

/// The folders that [`Remains::set_aside`] has made, each with whether its data is known to be that
/// of a cluster.
pub fn folders_set_aside(folder: &Path) -> Vec<(PathBuf, bool)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let aside =
        entries.filter(|it| it.file_name().to_str().is_some_and(|it| it.starts_with(PREFIX)));
    aside.map(|it| (it.path(), it.path().join(REPLACEABLE).exists())).collect()
}
