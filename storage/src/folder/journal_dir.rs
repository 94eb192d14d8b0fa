//! The journal's folder: making it, missing it, and keeping its files when they are damaged.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::io::Errno;

use super::data_dir::{DataDir, JOURNAL, UNFINISHED_JOURNAL, sync_parent, unless_missing};
use crate::bodies::SharedBodies;
use crate::checkpoint::volume;
use crate::disk::{DiskError, Durability};
use crate::journal::{self, DirFiles, FileName, Files, Journal, Options, VANISHED};

pub(super) struct JournalDir {
    path: PathBuf,
    pub(super) capacity_bytes: u64,
}

impl JournalDir {
    pub(super) fn of(dir: &DataDir) -> Result<Self, DiskError> {
        let mut this = Self { path: dir.path().join(JOURNAL), capacity_bytes: 0 };
        let volume = volume(dir.path()).map_err(|error| this.failure(error))?;
        this.capacity_bytes = journal::capacity_for(volume.total_bytes);
        Ok(this)
    }

    /// An empty journal in the place of one that has vanished would hide the loss.
    pub(super) fn check_presence(&self) -> Result<(), DiskError> {
        if self.marker().exists() || self.has_segments()? {
            return Ok(());
        }
        Err(DiskError::Damaged { path: self.path.clone(), cause: VANISHED.into() })
    }

    /// Opens the journal, or makes it if the first start has not yet done so.
    pub(super) fn open(
        &self,
        durability: Durability,
        bodies: &SharedBodies,
    ) -> Result<Journal, DiskError> {
        if self.marker().exists() {
            self.remove()?;
        }
        let journal = Journal::open(self.files(durability)?, self.options(durability, bodies))?;
        // This is synced every time, in case a crash has come between the two steps. A marker that
        // returned after a power cut would have the journal deleted.
        let unmarked = unless_missing(fs::remove_file(self.marker()));
        unmarked.and_then(|()| sync_parent(&self.path)).map_err(|error| self.failure(error))?;
        Ok(journal)
    }

    /// The account is `None` if the journal is sound.
    pub(super) fn salvage(
        &self,
        bodies: &SharedBodies,
    ) -> Result<(Journal, Option<String>), DiskError> {
        let durability = Durability::Fsync;
        match self.check_presence().and_then(|()| self.open(durability, bodies)) {
            Err(DiskError::Damaged { .. }) => {}
            opened => return Ok((opened?, None)),
        }
        let files = self.files(durability)?;
        let aside = self.keep_aside(&*files).map_err(|error| self.failure(error))?;
        let (journal, mut findings) = Journal::salvage(files, self.options(durability, bodies))?;
        findings.extend(aside.map(|aside| {
            let aside = aside.display();
            format!(
                "The old files are in {aside}; delete that folder once you no longer need them."
            )
        }));
        Ok((journal, Some(findings.join("\n"))))
    }

    pub(super) fn remove(&self) -> Result<(), DiskError> {
        unless_missing(fs::remove_dir_all(&self.path)).map_err(|error| self.failure(error))
    }

    /// A salvage deletes segments but never changes them, so links to them will do.
    fn keep_aside(&self, files: &dyn Files) -> io::Result<Option<PathBuf>> {
        let listing = files.list()?;
        if listing.is_empty() {
            return Ok(None);
        }
        let mut names = (1u64..).map(|it| self.path.with_file_name(format!("damaged-{it}")));
        let aside = names.find(|name| !name.exists()).expect("a folder holds finitely many names");
        fs::create_dir(&aside)?;
        for (name, _) in listing {
            let (from, to) = (self.path.join(name.to_string()), aside.join(name.to_string()));
            if matches!(name, FileName::Head(_)) || fs::hard_link(&from, &to).is_err() {
                match fs::copy(&from, &to) {
                    // A bad sector must not stand in the way of the salvage.
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) => {}
                    copied => copied.and_then(|_| fs::File::open(&to)?.sync_all())?,
                }
            }
        }
        fs::File::open(&aside)?.sync_all()?;
        sync_parent(&aside).map(|()| Some(aside))
    }

    pub(super) fn has_segments(&self) -> Result<bool, DiskError> {
        if !self.path.try_exists().map_err(|error| self.failure(error))? {
            return Ok(false);
        }
        let listing = self.files(Durability::Os)?.list().map_err(|error| self.failure(error))?;
        Ok(listing.iter().any(|(name, _)| matches!(name, FileName::Segment(_))))
    }

    fn files(&self, durability: Durability) -> Result<Arc<dyn Files>, DiskError> {
        Ok(Arc::new(DirFiles::open(&self.path, durability)?))
    }

    fn options(&self, durability: Durability, bodies: &SharedBodies) -> Options {
        // The standard library draws the keys of its hashers from the operating system.
        let seed = RandomState::new().hash_one(());
        Options { durability, capacity_bytes: self.capacity_bytes, bodies: bodies.clone(), seed }
    }

    fn marker(&self) -> PathBuf {
        self.path.with_file_name(UNFINISHED_JOURNAL)
    }

    fn failure(&self, error: io::Error) -> DiskError {
        DiskError::Unavailable { path: self.path.clone(), cause: error.to_string() }
    }
}
