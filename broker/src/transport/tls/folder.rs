//! Which files of a folder hold its certificates.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

const EXTENSIONS: [&str; 3] = ["pem", "crt", "cer"];

/// OpenSSL reads only the names that `openssl rehash` makes. So in a folder that has such names, a
/// certificate without one is not trusted by other programs, and must not be here.
pub fn members(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files =
        fs::read_dir(folder)?.map(|it| Ok(it?.path())).collect::<io::Result<Vec<_>>>()?;
    let is_hashed = files.iter().any(|file| has_hashed_name(file));
    let has_extension =
        |file: &Path| EXTENSIONS.iter().any(|it| file.extension() == Some(it.as_ref()));
    files.retain(|it| if is_hashed { has_hashed_name(it) } else { has_extension(it) });
    // A link whose certificate has been removed vouches for nothing.
    files.retain(|file| !file.is_dir() && file.try_exists().unwrap_or(true));
    files.sort_unstable();
    Ok(files)
}

/// Such as `3513523f.0`.
fn has_hashed_name(file: &Path) -> bool {
    let name = file.file_name().and_then(OsStr::to_str).and_then(|name| name.split_once('.'));
    name.is_some_and(|(hash, number)| {
        hash.len() == 8
            && hash.bytes().all(|it| it.is_ascii_hexdigit())
            && number.parse::<u8>().is_ok()
    })
}
