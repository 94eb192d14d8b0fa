//! `keelmq check`: finds what would stop a start, while changing nothing and binding nothing.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path};

use keelmq::Config;
use rustix::fs::{Access, access};

use super::{Error, logging};

pub fn check(config: &Config) -> Result<(), Error> {
    logging::init(&config.log);
    named("node.data_dir", &config.node.data_dir, check_folder)?;
    if let Some(file) = config.admin.token_file.as_ref().filter(|_| config.admin.enabled) {
        named("admin.token_file", file, check_secret)?;
    }
    summarise(config, &mut io::stdout()).map_err(Error::Output)
}

fn named(key: &'static str, path: &Path, check: fn(&Path) -> io::Result<()>) -> Result<(), Error> {
    check(path).map_err(|cause| Error::NamedPath { key, path: path.into(), cause })
}

/// A folder passes if it can be written to, or made.
fn check_folder(folder: &Path) -> io::Result<()> {
    for ancestor in path::absolute(folder)?.ancestors() {
        match fs::metadata(ancestor) {
            Ok(found) if found.is_dir() => {
                return Ok(access(ancestor, Access::WRITE_OK | Access::EXEC_OK)?);
            }
            Ok(_) => return Err(ErrorKind::NotADirectory.into()),
            Err(error) if error.kind() == ErrorKind::NotFound && !ancestor.is_symlink() => {}
            Err(error) => return Err(error),
        }
    }
    Err(ErrorKind::NotFound.into())
}

fn check_secret(file: &Path) -> io::Result<()> {
    if fs::read_to_string(file)?.trim().is_empty() {
        return Err(io::Error::other("the file is empty"));
    }
    if fs::metadata(file)?.permissions().mode() & 0o044 != 0 {
        tracing::warn!(?file, "other users can read this secret; chmod 600 stops that");
    }
    Ok(())
}

fn summarise(config: &Config, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "The config is valid.")?;
    for listener in &config.listeners {
        writeln!(out, "  mqtt   {}", listener.bind)?;
    }
    if config.admin.enabled {
        writeln!(out, "  admin  {}", config.admin.bind)?;
    }
    writeln!(out, "  data   {}", path::absolute(&config.node.data_dir)?.display())
}
