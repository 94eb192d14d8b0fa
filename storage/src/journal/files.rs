//! What the journal asks of a folder.

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::time::SystemTime;

use super::buffer::Buffer;
use super::note::NOTE_LEN;
use crate::disk::DiskError;

/// Every read and write starts and ends at a multiple of this, in the file and in memory.
pub(super) const BLOCK: u64 = 4096;

/// No read or write is much longer than this, apart from a head's.
pub(super) const MAX_IO_BYTES: u64 = 1 << 20;

/// A folder of files that are read and written in aligned blocks of 4 KiB.
pub trait Files: Send + Sync {
    /// For error messages.
    fn path(&self) -> &Path;

    /// Every file with its length, in the order of their names.
    fn list(&self) -> io::Result<Vec<(FileName, u64)>>;

    /// Makes an empty file, unless it exists.
    fn create(&self, name: FileName) -> io::Result<()>;

    /// Lengthens a file to `len` with zeros that take their room on the volume, without writing them.
    /// Some file systems fail with [`ErrorKind::Unsupported`].
    fn allocate(&self, name: FileName, len: u64) -> io::Result<()>;

    fn remove(&self, name: FileName) -> io::Result<()>;

    /// Fills `buffer`, or fails with [`ErrorKind::UnexpectedEof`].
    fn read_at(&self, name: FileName, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    fn write_at(&self, name: FileName, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// Makes the file's bytes and length outlast a power cut. If it fails, what was written since
    /// the last sync must be written again: a second sync would succeed without storing it.
    fn sync(&self, name: FileName) -> io::Result<()>;

    /// Makes creations and removals outlast a power cut.
    fn sync_folder(&self) -> io::Result<()>;

    /// Replaces the note, a small file of its own, without waiting for the disk.
    fn write_note(&self, note: &[u8; NOTE_LEN]) -> io::Result<()>;

    fn read_note(&self) -> io::Result<[u8; NOTE_LEN]>;

    /// When the files were made, which tells them from a copy. `None` if that is not recorded.
    fn created(&self) -> Option<SystemTime>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileName {
    Head(u8),
    Segment(u32),
}

impl FileName {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let name = match text.split_once('-')? {
            ("head", copy) => Self::Head(copy.parse().ok()?),
            ("segment", number) => Self::Segment(number.parse().ok()?),
            _ => return None,
        };
        (name.to_string() == text).then_some(name)
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Head(copy) => write!(f, "head-{copy}"),
            Self::Segment(number) => write!(f, "segment-{number:04}"),
        }
    }
}

/// Makes a file of `len` zeros. Writing them leaves later syncs no extents to convert.
pub(super) fn create_zeroed(files: &dyn Files, name: FileName, len: u64) -> Result<(), DiskError> {
    create_with(files, name, || write_zeros(files, name, 0..len))
}

/// The same without writing the zeros, where the file system can do that.
pub(super) fn create_allocated(
    files: &dyn Files,
    name: FileName,
    len: u64,
) -> Result<(), DiskError> {
    create_with(files, name, || match files.allocate(name, len) {
        Err(error) if error.kind() == ErrorKind::Unsupported => write_zeros(files, name, 0..len),
        allocated => allocated,
    })
}

fn create_with(
    files: &dyn Files,
    name: FileName,
    fill: impl FnOnce() -> io::Result<()>,
) -> Result<(), DiskError> {
    let create = || {
        files.create(name)?;
        fill()?;
        files.sync(name)?;
        files.sync_folder()
    };
    create().inspect_err(|_| _ = files.remove(name)).map_err(failure(files, name))
}

pub(super) fn write_zeros(files: &dyn Files, name: FileName, range: Range<u64>) -> io::Result<()> {
    let mut buffer = Buffer::default();
    range.clone().step_by(MAX_IO_BYTES as usize).try_for_each(|offset| {
        files.write_at(name, offset, buffer.first((range.end - offset).min(MAX_IO_BYTES) as usize))
    })
}

pub(super) fn failure(files: &dyn Files, name: FileName) -> impl FnOnce(io::Error) -> DiskError {
    move |error| match error.kind() {
        ErrorKind::NotFound => damaged(files, format!("{name} is missing")),
        ErrorKind::UnexpectedEof => damaged(files, format!("{name} is cut short")),
        _ => {
            DiskError::Unavailable { path: files.path().into(), cause: format!("{name}: {error}") }
        }
    }
}

pub(super) fn folder_failure(files: &dyn Files) -> impl FnOnce(io::Error) -> DiskError {
    move |error| DiskError::Unavailable { path: files.path().into(), cause: error.to_string() }
}

pub(super) fn damaged(files: &dyn Files, cause: String) -> DiskError {
    DiskError::Damaged { path: files.path().into(), cause }
}
