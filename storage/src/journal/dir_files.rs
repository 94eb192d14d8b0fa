//! The journal's files in a real folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::SystemTime;

use rustix::fs::{FallocateFlags, fallocate};

use super::files::{FileName, Files};
use super::note::NOTE_LEN;
use crate::disk::{DiskError, Durability};

const NOTE: &str = "synced";

/// More than a journal has while it keeps to its capacity.
const MAX_OPEN_FILES: usize = 32;

#[cfg(target_os = "linux")]
const O_DIRECT: i32 = rustix::fs::OFlags::DIRECT.bits() as i32;
#[cfg(not(target_os = "linux"))]
const O_DIRECT: i32 = 0;

pub struct DirFiles {
    path: PathBuf,
    /// Whether files bypass the page cache. It ends when the file system first refuses that.
    is_direct: AtomicBool,
    open: Mutex<BTreeMap<FileName, Arc<File>>>,
    note: OnceLock<File>,
}

impl DirFiles {
    /// Uses the folder at `path`, and makes it if only its parent exists.
    pub fn open(path: &Path, durability: Durability) -> Result<Self, DiskError> {
        let created = match fs::create_dir(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created,
        };
        created.and_then(|()| File::open(path.join(".."))?.sync_all()).map_err(|error| {
            DiskError::Unavailable { path: path.into(), cause: error.to_string() }
        })?;
        let is_direct = AtomicBool::new(durability == Durability::Fsync);
        Ok(Self { path: path.into(), is_direct, open: Mutex::default(), note: OnceLock::new() })
    }

    /// A file system may refuse `O_DIRECT` when a file is opened, or only when it is used.
    fn with_file(
        &self,
        name: FileName,
        mut operation: impl FnMut(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        match self.file(name).and_then(|file| operation(&file)) {
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                self.is_direct.store(false, Ordering::Relaxed);
                let closed = std::mem::take(&mut *self.open_files());
                drop(closed);
                operation(&*self.file(name)?)
            }
            done => done,
        }
    }

    fn file(&self, name: FileName) -> io::Result<Arc<File>> {
        if let Some(file) = self.open_files().get(&name) {
            return Ok(Arc::clone(file));
        }
        let flags = if self.is_direct.load(Ordering::Relaxed) { O_DIRECT } else { 0 };
        let file = File::options().read(true).write(true).custom_flags(flags).open(self.of(name));
        let file = Arc::new(file?);
        let mut open = self.open_files();
        let closed = if open.len() < MAX_OPEN_FILES { None } else { open.pop_last() };
        open.insert(name, Arc::clone(&file));
        // Closing a file may wait for the disk, so the lock goes first.
        drop((open, closed));
        Ok(file)
    }

    fn forget(&self, name: FileName) {
        let closed = self.open_files().remove(&name);
        drop(closed);
    }

    fn open_files(&self) -> MutexGuard<'_, BTreeMap<FileName, Arc<File>>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn of(&self, name: FileName) -> PathBuf {
        self.path.join(name.to_string())
    }
}

impl Files for DirFiles {
    fn path(&self) -> &Path {
        &self.path
    }

    fn list(&self) -> io::Result<Vec<(FileName, u64)>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_str().and_then(FileName::parse) {
                files.push((name, entry.metadata()?.len()));
            }
        }
        files.sort();
        Ok(files)
    }

    fn create(&self, name: FileName) -> io::Result<()> {
        self.forget(name);
        File::options().append(true).create(true).open(self.of(name)).map(drop)
    }

    fn allocate(&self, name: FileName, len: u64) -> io::Result<()> {
        Ok(fallocate(self.file(name)?, FallocateFlags::empty(), 0, len)?)
    }

    fn remove(&self, name: FileName) -> io::Result<()> {
        let removed = fs::remove_file(self.of(name));
        self.forget(name);
        removed
    }

    fn read_at(&self, name: FileName, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.with_file(name, |file| file.read_exact_at(buffer, offset))
    }

    fn write_at(&self, name: FileName, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.with_file(name, |file| file.write_all_at(bytes, offset))
    }

    fn sync(&self, name: FileName) -> io::Result<()> {
        self.file(name)?.sync_data()
    }

    fn sync_folder(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()
    }

    fn write_note(&self, note: &[u8; NOTE_LEN]) -> io::Result<()> {
        if let Some(file) = self.note.get() {
            return file.write_all_at(note, 0);
        }
        let file =
            File::options().write(true).create(true).truncate(false).open(self.path.join(NOTE))?;
        self.note.get_or_init(|| file).write_all_at(note, 0)
    }

    fn read_note(&self) -> io::Result<[u8; NOTE_LEN]> {
        let mut note = [0; NOTE_LEN];
        File::open(self.path.join(NOTE))?.read_exact_at(&mut note, 0).map(|()| note)
    }

    fn created(&self) -> Option<SystemTime> {
        fs::metadata(self.of(FileName::Head(0))).and_then(|it| it.created()).ok()
    }
}
