//! A value that is made from files, and made again when they change.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::{FileError, folder};

pub struct Watched<T> {
    /// From the last load that worked.
    pub value: T,
    paths: Vec<PathBuf>,
    /// Taken before that load, so that a change in the middle of it is not missed.
    stamps: Vec<Option<Stamp>>,
    failure: Option<FileError>,
}

/// Differs once a path leads to another file, or that file has been written to.
#[derive(PartialEq)]
struct Stamp {
    file: (u64, u64),
    len: u64,
    changed: (i64, i64),
}

impl<T> Watched<T> {
    pub fn load<'a>(
        paths: impl IntoIterator<Item = &'a PathBuf>,
        load: impl FnOnce() -> Result<T, FileError>,
    ) -> Result<Self, FileError> {
        let paths: Vec<_> = paths.into_iter().cloned().collect();
        let stamps = stamp(&paths);
        Ok(Self { value: load()?, paths, stamps, failure: None })
    }

    /// Returns what is new. A failed load is tried again each time, and reported once.
    pub fn refresh(
        &mut self,
        load: impl FnOnce() -> Result<T, FileError>,
    ) -> Option<Result<(), FileError>> {
        let stamps = stamp(&self.paths);
        if stamps == self.stamps && self.failure.is_none() {
            return None;
        }
        match load() {
            Ok(value) => {
                (self.value, self.stamps, self.failure) = (value, stamps, None);
                Some(Ok(()))
            }
            Err(error) if self.failure.as_ref() == Some(&error) => None,
            Err(error) => Some(Err(self.failure.insert(error).clone())),
        }
    }
}

fn stamp(paths: &[PathBuf]) -> Vec<Option<Stamp>> {
    let stamp = |about: fs::Metadata| Stamp {
        file: (about.dev(), about.ino()),
        len: about.len(),
        changed: (about.ctime(), about.ctime_nsec()),
    };
    // A folder's own stamp does not change when one of its files is written to.
    let members = paths.iter().filter_map(|path| folder::members(path).ok()).flatten();
    let all = paths.iter().cloned().chain(members);
    all.map(|path| fs::metadata(path).ok().map(stamp)).collect()
}
