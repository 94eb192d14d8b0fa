//! Changes a password file, and leaves its other lines as they are.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{self, Path, PathBuf};

use super::passwords::split_entry;
use super::scram_credential::ScramCredential;
use super::{hash, lines};

/// A password file to edit. It is made if it is missing, and replaced in one step.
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
        let hash = match scheme {
            PasswordScheme::Argon2id => hash::argon2id(password)?,
            PasswordScheme::Scram => ScramCredential::generate(password)?.to_string(),
        };
        self.replace(user, Some(format!("{user}:{hash}")))
    }

    /// Removes a user. It fails with [`ErrorKind::NotFound`] if the file has no such user.
    pub fn delete(&self, user: &str) -> io::Result<()> {
        self.replace(user, None)
    }

    fn replace(&self, user: &str, mut entry: Option<String>) -> io::Result<()> {
        let path = fs::canonicalize(&self.0).or_else(|_| path::absolute(&self.0))?;
        if fs::metadata(&path).is_ok_and(|it| !it.is_file()) {
            let cause = "it is not a regular file, and would be replaced by one; name another";
            return Err(io::Error::new(ErrorKind::InvalidInput, cause));
        }
        // The folder is locked, since the file is replaced.
        let folder = File::open(path.parent().unwrap_or(&path))?;
        folder.lock()?;
        let (old, metadata) = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound && entry.is_some() => (vec![], None),
            read => (read?, Some(fs::metadata(&path)?)),
        };
        let ending = if old.windows(2).any(|pair| pair == b"\r\n") { "\r\n" } else { "\n" };
        let (mut new, mut was_found) = (Vec::new(), false);
        for line in lines::split(&old) {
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
        write(&path, &new, metadata)?;
        folder.sync_all()
    }
}

/// Keeps the owner and mode of the `old` file, so that the broker can still read it.
fn write(path: &Path, bytes: &[u8], old: Option<Metadata>) -> io::Result<()> {
    let draft = path.with_added_extension(format!("{:08x}", getrandom::u32()?));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let fill = || {
        if let Some(old) = old {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
            file.set_permissions(old.permissions())?;
        }
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    fill().inspect_err(|_| _ = fs::remove_file(&draft))
}
