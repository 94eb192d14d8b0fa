//! Why an import has failed, and at which line of which file.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fmt, io};

use keelmq::ConfigError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{0}: {1}")]
    Line(Location, String),
    #[error("the result would not be a valid config:\n{0}")]
    Invalid(#[from] ConfigError),
    #[error("--acl takes one --mount-point, as each tenant has a file of its own")]
    SeveralMounts,
}

#[derive(Clone, Debug)]
pub struct Location {
    pub file: Rc<Path>,
    pub line: usize,
}

/// The path is escaped, because it is also written into the new config's comments.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.to_string_lossy().escape_debug(), self.line)
    }
}
