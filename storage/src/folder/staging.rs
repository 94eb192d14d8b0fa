//! Fills an empty data folder wholly or not at all.
//!
//! The folder may be a mount point, so it cannot be made elsewhere and renamed. The data is made in
//! [`STAGING`] inside it and then moved up, and no broker starts while that exists.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};

use super::data_dir::{
    DATABASE, DataDirError, JOURNAL, Lock, PID, STAGING, UNFINISHED_DATABASE, UNFINISHED_JOURNAL,
    create_folder, failed_at, rename, sync_parent, unless_missing,
};
use super::manifest::MANIFEST;

/// Dropping it unfinished removes all that it has made.
pub(crate) struct Staging {
    path: PathBuf,
    /// How many folders it has made, from `path` upwards.
    made: usize,
    is_finished: bool,
    _lock: Lock,
}

impl Staging {
    pub(crate) fn begin(path: &Path) -> Result<Self, DataDirError> {
        let path = std::path::absolute(path).map_err(failed_at(path))?;
        let made = path.ancestors().take_while(|it| !it.exists()).count();
        create_folder(&path).map_err(failed_at(&path))?;
        let lock = Lock::take(&path)?;
        let was_cut_short = path.join(STAGING).exists();
        // A first start that failed, as it does while another broker has the port, has stored nothing.
        let is_unused = path.join(UNFINISHED_DATABASE).exists();
        for entry in fs::read_dir(&path).map_err(failed_at(&path))? {
            let name = entry.map_err(failed_at(&path))?.file_name().to_string_lossy().into_owned();
            let is_left_over = (was_cut_short
                && [STAGING, DATABASE, JOURNAL, MANIFEST].contains(&&*name))
                || (is_unused
                    && [UNFINISHED_DATABASE, UNFINISHED_JOURNAL, MANIFEST, PID].contains(&&*name));
            if !is_left_over && name != "lost+found" {
                return Err(DataDirError::NotEmpty { path, name });
            }
        }
        let staging = Self { path, made, is_finished: false, _lock: lock };
        let prepared = staging.clear().and_then(|()| create_folder(&staging.folder()));
        prepared.map_err(failed_at(&staging.path))?;
        Ok(staging)
    }

    /// Where to make the data.
    pub(crate) fn folder(&self) -> PathBuf {
        self.path.join(STAGING)
    }

    /// The database and the journal must be closed.
    pub(crate) fn finish(mut self) -> Result<(), DataDirError> {
        self.move_up().map_err(failed_at(&self.path))?;
        self.is_finished = true;
        Ok(())
    }

    fn move_up(&self) -> io::Result<()> {
        // A service must be able to use what root has put into its folder.
        if rustix::process::geteuid().is_root() {
            give(&self.folder(), &self.path.metadata()?)?;
        }
        for name in [DATABASE, JOURNAL, MANIFEST] {
            rename(&self.folder().join(name), &self.path.join(name))?;
        }
        fs::remove_dir_all(self.folder())?;
        sync_parent(&self.folder())
    }

    /// [`STAGING`] goes last, since it is what marks the others as unfinished.
    fn clear(&self) -> io::Result<()> {
        for name in [MANIFEST, PID, UNFINISHED_JOURNAL] {
            unless_missing(fs::remove_file(self.path.join(name)))?;
        }
        for name in [UNFINISHED_DATABASE, DATABASE, JOURNAL, STAGING] {
            unless_missing(fs::remove_dir_all(self.path.join(name)))?;
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if !self.is_finished && self.clear().is_ok() {
            _ = self.path.ancestors().take(self.made).try_for_each(fs::remove_dir);
        }
    }
}

/// Gives all that is in `folder` the owner and group of `model`.
fn give(folder: &Path, model: &fs::Metadata) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            give(&entry.path(), model)?;
        }
        lchown(entry.path(), Some(model.uid()), Some(model.gid()))?;
    }
    Ok(())
}
