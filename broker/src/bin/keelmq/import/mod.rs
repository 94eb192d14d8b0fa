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
mod mount;
mod mounted_acl;
mod plugin;
mod restrictions;
mod tls;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use keelmq::Config;

pub use self::error::Error;
pub use self::mount::Mount;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Mosquitto's config file. Relative paths in it start at the working folder, as they do there
    #[arg(
        required_unless_present_any = ["data", "acl"],
        conflicts_with_all = ["data", "bridge", "users", "mount_point", "acl"]
    )]
    pub file: Option<PathBuf>,
    /// Print this ACL file as the tenant of one --mount-point needs it
    #[arg(long, value_name = "FILE", requires = "mount_point")]
    #[arg(conflicts_with_all = ["data", "bridge", "users"])]
    pub acl: Option<PathBuf>,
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

/// Returns the text of a tenant's ACL file, and prints the notes to standard error.
pub fn import_acl(file: &Path, mounts: &[Mount]) -> Result<String, Error> {
    let [mount] = mounts else { return Err(Error::SeveralMounts) };
    let (text, notes) = mounted_acl::translate(file, &mount.prefix)?;
    notes.iter().for_each(|note| _ = writeln!(io::stderr(), "{note}"));
    Ok(text)
}
