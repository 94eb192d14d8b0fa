//! Files that hold one secret.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{fs, io};

/// The trimmed text of the file. One that other users can read gets a warning.
pub(crate) fn read_secret(file: &Path) -> io::Result<String> {
    let text = fs::read_to_string(file)?;
    let secret = text.trim_start_matches('\u{feff}').trim();
    if secret.is_empty() {
        return Err(io::Error::other("the file is empty"));
    }
    if fs::metadata(file)?.permissions().mode() & 0o044 != 0 {
        tracing::warn!(?file, "other users can read this secret; chmod 600 stops that");
    }
    Ok(secret.to_owned())
}
