//! The data folder: who holds it, and whether all its parts are there.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytesize::ByteSize;

use super::manifest::{MANIFEST, Manifest};
use crate::format::FORMAT;
use crate::ids::DEFAULT_SHARDS;

pub(super) const PID: &str = "pid";
pub(crate) const RESERVE: &str = "reserve";
pub(crate) const DATABASE: &str = "db";
/// Made before the manifest and renamed to [`DATABASE`] once complete, which tells a first start
/// that was cut short from a database that has vanished.
pub(crate) const UNFINISHED_DATABASE: &str = "db.new";
/// The complete result of a salvage, about to take the place of [`DATABASE`].
pub(crate) const SALVAGED_DATABASE: &str = "db.salvaged";
pub(super) const JOURNAL: &str = "journal";
/// An empty file, made before the manifest and removed once [`JOURNAL`] is complete.
pub(super) const UNFINISHED_JOURNAL: &str = "journal.new";
/// Where a restore or an import makes its data. It is removed last.
pub(super) const STAGING: &str = "restoring";

/// A data folder that this process has to itself until the value is dropped.
#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
    /// As it was when the folder was opened.
    manifest: Manifest,
    /// As it is to be on disk.
    current: Mutex<Manifest>,
    _lock: Lock,
}

impl DataDir {
    /// Opens the folder, or makes it. The node is called `name`, else what it was called before,
    /// else after the host. A folder of format 1 stays as it is, until [`open`](super::open) has
    /// upgraded it.
    pub fn open(path: &Path, name: Option<&str>, shards: u8) -> Result<Self, DataDirError> {
        let path = std::path::absolute(path).map_err(failed_at(path))?;
        create_folder(&path).map_err(failed_at(&path))?;
        let lock = Lock::take(&path)?;
        if path.join(STAGING).exists() {
            return Err(DataDirError::HalfRestored { path });
        }
        let stored = Manifest::read(&path)?;
        let (wanted, shards) = (shards, stored.as_ref().map_or(shards, |it| it.shards));
        if wanted != shards && wanted != DEFAULT_SHARDS {
            return Err(DataDirError::ShardCount { path, stored: shards, wanted });
        }
        prepare(&path, stored.is_some())?;

        let name = name.or(stored.as_ref().map(|it| it.name.as_str()));
        let name = name.map_or_else(host_name, str::to_owned);
        let mut manifest = Manifest::new(name, shards);
        manifest.member = stored.as_ref().and_then(|it| it.member.clone());
        let current = Mutex::new(manifest.clone());
        manifest.format = stored.as_ref().map_or(FORMAT, |it| it.format);
        let dir = Self { path, manifest, current, _lock: lock };
        if dir.has_format_1() {
            return Ok(dir);
        }
        match stored {
            Some(stored) if stored == dir.manifest => dir.record_pid(),
            _ => dir.record()?,
        }
        Ok(dir)
    }

    /// Whether `path` holds, or may hold, the data of a node.
    pub fn exists(path: &Path) -> bool {
        [MANIFEST, DATABASE, JOURNAL]
            .iter()
            .any(|name| path.join(name).try_exists().unwrap_or(true))
    }

    /// The absolute path of the folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn name(&self) -> &str {
        &self.manifest.name
    }

    pub fn shards(&self) -> u8 {
        self.manifest.shards
    }

    /// Whether the folder had format 1 when it was opened.
    pub(super) fn has_format_1(&self) -> bool {
        self.manifest.format == 1
    }

    /// Writes the manifest with the present format, which an earlier KeelMQ refuses.
    pub(super) fn record(&self) -> Result<(), DataDirError> {
        self.current().write(&self.path).map_err(failed_at(&self.path.join(MANIFEST)))?;
        self.record_pid();
        Ok(())
    }

    pub(crate) fn record_shards(&self, shards: u8) -> io::Result<()> {
        self.amend(|manifest| manifest.shards = shards)
    }

    pub(crate) fn member(&self) -> Option<String> {
        self.current().member.clone()
    }

    pub(crate) fn record_member(&self, member: Option<&str>) -> io::Result<()> {
        self.amend(|manifest| manifest.member = member.map(String::from))
    }

    /// Writes the manifest again if the file no longer holds it.
    pub(crate) fn mend_manifest(&self) -> io::Result<()> {
        let current = self.current();
        if Manifest::read(&self.path).is_ok_and(|stored| stored.as_ref() == Some(&current)) {
            return Ok(());
        }
        let path = self.path.join(MANIFEST);
        tracing::warn!("{} is damaged, and is written again", path.display());
        current.write(&self.path)
    }

    fn amend(&self, change: impl FnOnce(&mut Manifest)) -> io::Result<()> {
        let mut current = self.current();
        let mut next = current.clone();
        change(&mut next);
        if next != *current {
            next.write(&self.path)?;
            *current = next;
        }
        Ok(())
    }

    fn current(&self) -> MutexGuard<'_, Manifest> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn record_pid(&self) {
        // The pid only improves an error message, so a full volume may refuse it.
        let _ = fs::write(self.path.join(PID), format!("{}\n", std::process::id()));
    }
}

/// Checks that the manifest and the database are both there, or begins a first start.
fn prepare(path: &Path, has_manifest: bool) -> Result<(), DataDirError> {
    let has = |name| path.join(name).try_exists().map_err(failed_at(path));
    match (has_manifest, has(DATABASE)?) {
        (true, true) => Ok(()),
        (false, true) => Err(DataDirError::NoManifest { path: path.into() }),
        (false, false) if has(JOURNAL)? => Err(DataDirError::NoManifest { path: path.into() }),
        (false, false) => begin(path).map_err(failed_at(path)),
        (true, false) if has(SALVAGED_DATABASE)? => {
            rename(&path.join(SALVAGED_DATABASE), &path.join(DATABASE)).map_err(failed_at(path))
        }
        (true, false) if has(UNFINISHED_DATABASE)? => Ok(()),
        (true, false) => Err(DataDirError::NoDatabase { path: path.into() }),
    }
}

pub(super) fn begin(path: &Path) -> io::Result<()> {
    create_folder(&path.join(UNFINISHED_DATABASE))?;
    File::create(path.join(UNFINISHED_JOURNAL))?;
    File::open(path)?.sync_all()
}

/// A `flock` on the folder itself: it needs no free space, and no file that could be deleted.
#[derive(Debug)]
pub(super) struct Lock(File);

impl Lock {
    pub(super) fn take(path: &Path) -> Result<Self, DataDirError> {
        let folder = File::open(path).map_err(failed_at(path))?;
        match folder.try_lock() {
            Ok(()) => Ok(Self(folder)),
            Err(TryLockError::Error(error)) => Err(failed_at(path)(error)),
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(path.join(PID)).unwrap_or_default();
                Err(DataDirError::InUse { path: path.into(), pid: pid.trim().parse().ok() })
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child between fork and exec shares the descriptor.
        let _ = self.0.unlock();
    }
}

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Makes a private folder and its missing parents, so that they outlast a power cut.
pub(super) fn create_folder(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|it| !it.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    path.ancestors().take(missing).try_for_each(sync_parent)
}

/// A rename that outlasts a power cut.
pub(crate) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    sync_parent(to)
}

pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

/// For a removal, which has nothing to do if the file is gone already.
pub(super) fn unless_missing(removed: io::Result<()>) -> io::Result<()> {
    removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub(super) fn failed_at(path: &Path) -> impl FnOnce(io::Error) -> DataDirError {
    move |cause| DataDirError::Io { path: path.into(), cause }
}

#[derive(Debug, thiserror::Error)]
pub enum DataDirError {
    #[error("cannot use {}: {cause}. Fix that, or set `data_dir` to another folder", .path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error(
        "the data folder {} is in use by another KeelMQ{}. Stop it, or set `data_dir` to another \
         folder",
        .path.display(),
        .pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default()
    )]
    InUse { path: PathBuf, pid: Option<u32> },
    #[error(
        "the data in {} has format {format}, and this KeelMQ reads format {FORMAT}. Run a newer \
         KeelMQ; the folder is unchanged",
        .path.display()
    )]
    NewerFormat { path: PathBuf, format: u32 },
    #[error(
        "the data in {} is split into {stored} shards, not {wanted}, and that cannot change. Use \
         {stored}, or set `data_dir` to an empty folder",
        .path.display()
    )]
    ShardCount { path: PathBuf, stored: u8, wanted: u8 },
    #[error(
        "cannot understand {}: {cause}. Restore the file from a copy, or run `keelmq repair`",
        .path.display()
    )]
    UnreadableManifest { path: PathBuf, cause: String },
    #[error(
        "{} holds data but no {MANIFEST}. Restore that file from a copy, run `keelmq repair`, or \
         set `data_dir` to an empty folder",
        .path.display()
    )]
    NoManifest { path: PathBuf },
    #[error(
        "the database {} has vanished. Restore it from a copy, or empty {} to start with no data",
        .path.join(DATABASE).display(),
        .path.display()
    )]
    NoDatabase { path: PathBuf },
    #[error(
        "the data in {} has format 1, and upgrading it needs {} more free space. Make room, or run \
         the earlier KeelMQ until consumers have drained it; the data is unchanged",
        .path.display(),
        ByteSize(*.missing_bytes)
    )]
    NoRoomToUpgrade { path: PathBuf, missing_bytes: u64 },
    #[error(
        "the data folder {} is not empty: it holds `{name}`. Move the folder aside, or set `data_dir` to \
         another folder",
        .path.display()
    )]
    NotEmpty { path: PathBuf, name: String },
    #[error(
        "a restore or an import into {} was cut short. Run `keelmq restore` or `keelmq import \
         --data` again, or empty the folder to start with no data",
        .path.display()
    )]
    HalfRestored { path: PathBuf },
}

impl DataDirError {
    /// What is damaged, without the advice that suits only a lone node.
    pub fn damage(&self) -> Option<String> {
        let missing = |path: &Path, name: &str| format!("{} is missing", path.join(name).display());
        Some(match self {
            Self::UnreadableManifest { path, cause } => {
                format!("{} is damaged: {cause}", path.display())
            }
            Self::NoManifest { path } => missing(path, MANIFEST),
            Self::NoDatabase { path } => missing(path, DATABASE),
            _ => return None,
        })
    }
}
