//! What is wrong with a config, and where.

use std::fmt;
use std::path::PathBuf;

/// Why a config was refused. It displays one mistake a line, each with its place and key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError(pub(super) Vec<(Origin, Mistake)>);

impl ConfigError {
    pub(super) fn new(origin: Origin, key: &str, message: impl Into<String>) -> Self {
        Self(vec![(origin, Mistake { key: key.into(), message: message.into() })])
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (origin, Mistake { key, message })) in self.0.iter().enumerate() {
            if index > 0 {
                writeln!(f)?;
            }
            match origin {
                Origin::Line(Some(file), line) => write!(f, "{}:{line}: ", file.display())?,
                Origin::Line(None, line) => write!(f, "line {line}: ")?,
                Origin::File(file) => write!(f, "{}: ", file.display())?,
                Origin::Variable(name) => write!(f, "environment variable {name}: ")?,
                Origin::Program => {}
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
pub(super) enum Origin {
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

/// Mistakes are collected, so that one attempt shows the operator all of them.
#[derive(Default)]
pub(super) struct Mistakes(pub Vec<Mistake>);

impl Mistakes {
    pub fn add(&mut self, key: impl Into<String>, message: impl Into<String>) {
        self.0.push(Mistake { key: key.into(), message: message.into() });
    }

    pub fn check<T>(&mut self, key: &str, result: Result<T, String>) {
        if let Err(message) = result {
            self.add(key, message);
        }
    }
}
