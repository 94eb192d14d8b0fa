//! `keelmq import`: a `mosquitto.conf` as TOML, with a note on all that does not carry over.
//!
//! The result admits no more than Mosquitto did. Where KeelMQ lacks a check, or where versions of
//! Mosquitto read a line differently, the listeners in question are written as comments.

mod bridge;
mod convert;
mod directive;
mod draft;
mod guard;
mod layout;
mod limits;
mod listener;
mod login;

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;

use self::directive::Place;
use crate::{Config, ConfigError};

#[derive(Args)]
pub struct Options {
    /// Mosquitto's config file. Relative paths in it start at the working folder, as they do there
    file: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{0}: {1}")]
    Line(Place, String),
    #[error("the result would not be a valid config:\n{0}")]
    Invalid(#[from] ConfigError),
}

pub fn import(options: Options) -> Result<(), super::Error> {
    let draft = convert::convert(&directive::read(&options.file)?)?;
    Config::from_toml(&draft.sections()).map_err(Error::Invalid)?;
    for note in draft.notes.lines() {
        _ = writeln!(io::stderr(), "{note}");
    }
    if !draft.has_open_listener() {
        _ = writeln!(io::stderr(), "No listener is left: KeelMQ will not start until you add one.");
    }
    io::stdout().write_all(draft.file().as_bytes()).map_err(super::Error::Output)
}
