//! `keelmq import`: a `mosquitto.conf` as TOML, with a note on all that does not carry over.
//!
//! The result admits no more than Mosquitto did. Where KeelMQ lacks a check, or where versions of
//! Mosquitto read a line differently, the listeners in question are written as comments.

mod bridge;
mod convert;
mod directive;
mod draft;
mod error;
mod layout;
mod limits;
mod listener;
mod login;
mod restrictions;
mod tls;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use keelmq::Config;

pub use self::error::Error;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Mosquitto's config file. Relative paths in it start at the working folder, as they do there
    #[arg(required_unless_present = "data", conflicts_with_all = ["data", "bridge"])]
    pub file: Option<PathBuf>,
    #[command(flatten)]
    pub data: crate::import_data::Options,
}

/// Returns the text of the new config, and prints the notes to standard error.
pub fn import(file: &Path) -> Result<String, Error> {
    if crate::import_data::is_store(file) {
        let cause = io::Error::other("it is Mosquitto's data; import that with --data");
        return Err(Error::File { path: file.into(), cause });
    }
    let draft = convert::convert(&directive::read(file)?)?;
    Config::from_toml(&draft.sections()).map_err(Error::Invalid)?;
    for note in draft.notes.lines() {
        _ = writeln!(io::stderr(), "{note}");
    }
    if !draft.has_enabled_listener() {
        _ = writeln!(io::stderr(), "No listener is left: KeelMQ will not start until you add one.");
    }
    Ok(draft.file())
}
