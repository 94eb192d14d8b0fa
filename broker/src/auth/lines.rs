//! The lines of a password or ACL file, whichever editor has saved it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{Cause, Error};

/// Reads the file that the setting `key` names, and hands its bytes to `parse`.
pub fn load<T>(
    key: &'static str,
    path: &Path,
    parse: impl FnOnce(&[u8]) -> Result<T, BadLine>,
) -> Result<T, Error> {
    let bytes = read(path).map_err(|cause| Error::file(key, path, cause))?;
    if split(&bytes).all(|line| content(line) == Ok(None)) {
        tracing::warn!(file = ?path, "{key} has no entries, so it allows nothing");
    }
    parse(&bytes).map_err(|bad| bad.in_file(path))
}

/// Waits while `keelmq passwd` changes the file. A file system without locks is no reason to fail.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    _ = file.lock_shared();
    file.read_to_end(&mut bytes).map(|_| bytes)
}

#[derive(Debug)]
pub struct BadLine {
    number: usize,
    problem: String,
}

impl BadLine {
    pub fn in_file(self, path: &Path) -> Error {
        Error::new(Cause::Line { path: path.into(), number: self.number, problem: self.problem })
    }
}

/// Shows `read` each line that is neither blank nor a comment, trimmed.
pub fn each(bytes: &[u8], mut read: impl FnMut(&str) -> Result<(), String>) -> Result<(), BadLine> {
    split(bytes).zip(1..).try_for_each(|(line, number)| {
        let result = content(line).and_then(|line| line.map_or(Ok(()), &mut read));
        result.map_err(|mut problem| {
            if String::from_utf8_lossy(line).contains('\u{a0}') {
                problem += "; the line has a no-break space";
            }
            BadLine { number, problem }
        })
    })
}

/// Each line with its ending, which is LF, CRLF or CR.
pub fn split(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.chunk_by(|&last, &next| last != b'\n' && (last != b'\r' || next == b'\n'))
}

/// `None` for a blank line or a comment.
pub fn content(line: &[u8]) -> Result<Option<&str>, String> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    let text = match str::from_utf8(line) {
        _ if line.contains(&0) => None,
        _ if line.is_empty() || line.starts_with(b"#") => return Ok(None),
        text => text.ok(),
    };
    text.map(Some).ok_or_else(|| "this is not UTF-8 text; save the file as UTF-8".into())
}
