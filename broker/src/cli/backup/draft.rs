//! A backup's file, which gets its name only once it is whole and synced.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::ARCHIVE;

const DRAFT: &str = "keelmq.backup.partial";

/// Dropping it unkept removes the file, and the folders that were made for it.
pub struct Draft {
    folder: PathBuf,
    /// How many folders it has made, from `folder` upwards.
    made: usize,
    file: File,
}

impl Draft {
    /// Only the owner may read it, since it holds every stored message.
    pub fn create(folder: &Path) -> io::Result<Self> {
        let folder = std::path::absolute(folder)?;
        let made = folder.ancestors().take_while(|it| !it.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let mut options = File::options();
        let file = options.create(true).append(true).mode(0o600).open(folder.join(DRAFT))?;
        // Some network file systems have no locks.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(io::Error::other("another backup is being written there"));
        }
        let draft = Self { folder, made, file };
        if draft.folder.join(ARCHIVE).try_exists()? {
            return Err(io::Error::other("it holds a backup already. Name another folder"));
        }
        // A run that was killed has left its part.
        draft.file.set_len(0)?;
        Ok(draft)
    }

    pub fn add(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    pub fn keep(self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(self.folder.join(DRAFT), self.folder.join(ARCHIVE))?;
        self.folder.ancestors().take(self.made + 1).try_for_each(|it| File::open(it)?.sync_all())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if fs::remove_file(self.folder.join(DRAFT)).is_ok() {
            _ = self.folder.ancestors().take(self.made).try_for_each(fs::remove_dir);
        }
    }
}
