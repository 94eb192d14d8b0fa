//! What is wrong with a config, and where.

use std::fmt;
use std::path::PathBuf;

/// Why a config was refused. It displays one mistake a line, each with its place and key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError(pub(super) Vec<(Place, Mistake)>);

impl ConfigError {
    pub(super) fn new(place: Place, key: &str, message: impl fmt::Display) -> Self {
        Self(vec![(place, Mistake::new(key, message))])
    }

    /// For a library's error that belongs to no key.
    pub(super) fn unplaced(error: impl fmt::Display) -> Self {
        Self::new(Place::Program, "", error)
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (place, Mistake { key, message })) in self.0.iter().enumerate() {
            if index > 0 {
                writeln!(f)?;
            }
            match place {
                Place::Line(Some(file), line) => write!(f, "{}:{line}: ", file.display())?,
                Place::Line(None, line) => write!(f, "line {line}: ")?,
                Place::File(file) => write!(f, "{}: ", file.display())?,
                Place::Variable(name) => write!(f, "environment variable {name}: ")?,
                Place::Program => {}
            }
            if !key.is_empty() {
                write!(f, "{key}: ")?;
            }
            f.write_str(message)?;
        }
        Ok(())
    }
}

impl std::error::Error for ConfigError {}

/// Where a setting was written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Line(Option<PathBuf>, usize),
    File(PathBuf),
    Variable(String),
    Program,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mistake {
    /// The whole path, such as `listeners[0].bind`.
    pub key: String,
    pub message: String,
}

impl Mistake {
    pub fn new(key: impl Into<String>, message: impl fmt::Display) -> Self {
        Self { key: key.into(), message: message.to_string() }
    }
}

/// Mistakes are collected, so that one attempt shows the operator all of them.
#[derive(Default)]
pub(super) struct Mistakes(pub Vec<Mistake>);

impl Mistakes {
    pub fn add(&mut self, key: impl Into<String>, message: impl fmt::Display) {
        self.0.push(Mistake::new(key, message));
    }

    pub fn check<T>(&mut self, key: &str, result: Result<T, String>) {
        if let Err(message) = result {
            self.add(key, message);
        }
    }
}
