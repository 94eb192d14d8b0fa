//! Changes a password file, and leaves its other lines as they are.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::lines;
use super::passwords::split_entry;
use super::secrets::hash_password;

/// A password file to edit. It is made if it is missing.
///
/// It is changed in place, under a lock that a broker waits for. A file that is mounted into a
/// container cannot be replaced from inside, and one that is replaced outside stays as it was there.
pub struct PasswordFile(PathBuf);

/// How a password is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PasswordScheme {
    Argon2id,
    /// Serves SCRAM-SHA-256 as well as a plain password, but is quicker to guess against.
    Scram,
}

impl PasswordFile {
    /// Names the file, and does not open it yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// Adds a user, or changes its password.
    pub fn set(&self, user: &str, password: &[u8], scheme: PasswordScheme) -> io::Result<()> {
        let is_awkward = |c: char| matches!(c, ':' | '\u{feff}') || c.is_control();
        if user.is_empty()
            || user.contains(is_awkward)
            || user.starts_with('#')
            || user.trim_ascii() != user
        {
            let rule = "a user name must not be empty, hold a colon or a control character, \
                        start with #, or start or end with a space";
            return Err(io::Error::new(ErrorKind::InvalidInput, rule));
        }
        let hash = hash_password(password, scheme)?;
        self.replace(user, Some(format!("{user}:{hash}")))
    }

    /// Removes a user. It fails with [`ErrorKind::NotFound`] if the file has no such user.
    pub fn delete(&self, user: &str) -> io::Result<()> {
        self.replace(user, None)
    }

    fn replace(&self, user: &str, entry: Option<String>) -> io::Result<()> {
        if fs::metadata(&self.0).is_ok_and(|it| !it.is_file()) {
            let cause = "it is not a regular file; name another";
            return Err(io::Error::new(ErrorKind::InvalidInput, cause));
        }
        let mut options = File::options();
        options.read(true).write(true).create(entry.is_some()).mode(0o600);
        let (mut file, mut old) = (options.open(&self.0)?, Vec::new());
        file.lock()?;
        file.read_to_end(&mut old)?;
        let new = with_entry(&old, user, entry)?;
        // It outlasts a crash that tears the file. A folder that takes no copy stops no change.
        let copy = self.0.with_added_extension("keelmq-new");
        _ = fs::remove_file(&copy);
        _ = write_copy(&copy, &new);
        overwrite(&file, &old, &new)?;
        _ = fs::remove_file(copy);
        if old.is_empty() {
            let path = fs::canonicalize(&self.0)?;
            File::open(path.parent().unwrap_or(&path))?.sync_all()?;
        }
        Ok(())
    }
}

/// `old` with `entry` as the line of `user`, or without that line.
fn with_entry(old: &[u8], user: &str, mut entry: Option<String>) -> io::Result<Vec<u8>> {
    let ending = if old.windows(2).any(|pair| pair == b"\r\n") { "\r\n" } else { "\n" };
    let (mut new, mut was_found) = (Vec::new(), false);
    for line in lines::split(old) {
        let content = lines::content(line).map_err(io::Error::other)?;
        if content.and_then(split_entry).is_some_and(|(name, _)| name == user) {
            was_found = true;
            new.extend(entry.take().map_or(vec![], |entry| (entry + ending).into_bytes()));
        } else {
            new.extend(line);
        }
    }
    if let Some(entry) = entry {
        if new.last().is_some_and(|last| !b"\r\n".contains(last)) {
            new.extend(ending.bytes());
        }
        new.extend((entry + ending).bytes());
    } else if !was_found {
        return Err(io::Error::new(ErrorKind::NotFound, format!("there is no user {user:?}")));
    }
    Ok(new)
}

fn write_copy(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut copy = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    copy.write_all(contents)?;
    copy.sync_all()
}

/// Writes only what has changed. The file grows first, so that a full disk leaves it as it was.
fn overwrite(file: &File, old: &[u8], new: &[u8]) -> io::Result<()> {
    let (within, beyond) = new.split_at(old.len().min(new.len()));
    let end = old.len() as u64;
    file.write_all_at(beyond, end).inspect_err(|_| _ = file.set_len(end))?;
    let same = old.iter().zip(within).take_while(|(old, new)| old == new).count();
    file.write_all_at(&within[same..], same as u64)?;
    file.set_len(new.len() as u64)?;
    file.sync_all()
}
