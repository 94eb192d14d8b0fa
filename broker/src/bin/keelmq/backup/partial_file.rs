//! A backup's file, which gets its name only once it is whole and synced.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// The one file in a backup's folder.
pub const ARCHIVE: &str = "keelmq.backup";

const PARTIAL: &str = "keelmq.backup.partial";

/// Dropping it before `commit` removes the file, and the folders that were made for it.
pub struct PartialFile {
    folder: PathBuf,
    /// How many folders it has made, from `folder` upwards.
    made: usize,
    file: File,
}

impl PartialFile {
    /// Only the owner may read it, since it holds every stored message.
    pub fn create(folder: &Path) -> io::Result<Self> {
        let folder = std::path::absolute(folder)?;
        let made = folder.ancestors().take_while(|it| !it.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let mut options = File::options();
        let file = options.create(true).append(true).mode(0o600).open(folder.join(PARTIAL))?;
        // Some network file systems have no locks.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(io::Error::other("another backup is being written there"));
        }
        let partial = Self { folder, made, file };
        if partial.folder.join(ARCHIVE).try_exists()? {
            return Err(io::Error::other("it holds a backup already. Name another folder"));
        }
        // A backup that was killed may have left data in the file.
        partial.file.set_len(0)?;
        Ok(partial)
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    pub fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(self.folder.join(PARTIAL), self.folder.join(ARCHIVE))?;
        self.folder.ancestors().take(self.made + 1).try_for_each(|it| File::open(it)?.sync_all())
    }
}

impl Drop for PartialFile {
    fn drop(&mut self) {
        if fs::remove_file(self.folder.join(PARTIAL)).is_ok() {
            _ = self.folder.ancestors().take(self.made).try_for_each(fs::remove_dir);
        }
    }
}
