//! `keelmq backup` and `keelmq restore`. Both verify all that they read, and undo what they have
//! made if they fail or are interrupted.

mod input;
mod partial_file;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use hyper::Method;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use keelmq::Config;
use keelmq_storage::backup::{self, Contents, Reader};
use keelmq_storage::ids::DEFAULT_SHARDS;

use self::input::{Download, Interruptible};
use self::partial_file::{ARCHIVE, PartialFile};
use crate::admin::{self, AdminClient};
use crate::signals::Signals;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no backup was made in {}: {}", .0.display(), .1)]
    Backup(PathBuf, Cause),
    #[error("nothing was restored from {}: {}", .0.display(), .1)]
    Restore(PathBuf, Cause),
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error("it has {0} shards, and that cannot change. Set `storage.shards` to {0}")]
    ShardCount(u8),
    #[error(transparent)]
    Archive(#[from] backup::Error),
    #[error(transparent)]
    Admin(#[from] admin::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn backup(admin: &AdminClient, folder: &Path) -> Result<(), Error> {
    let summary = download(admin, folder).map_err(|cause| Error::Backup(folder.into(), cause))?;
    // The backup is complete, so a closed standard output is no failure.
    _ = writeln!(io::stdout(), "Backed up to {}\n{summary}", folder.display());
    Ok(())
}

pub fn restore(config: &Config, folder: &Path) -> Result<(), Error> {
    let file = folder.join(ARCHIVE);
    let summary = unpack(config, &file).map_err(|cause| Error::Restore(file, cause))?;
    let next = match config.cluster {
        Some(_) => "Start this node together with empty ones, and it founds a new cluster.",
        None => "The broker can start.",
    };
    _ = writeln!(io::stdout(), "Restored to {}\n{summary}\n{next}", config.node.data_dir.display());
    Ok(())
}

fn download(admin: &AdminClient, folder: &Path) -> Result<String, Cause> {
    let mut signals = Signals::catch()?;
    let mut partial = PartialFile::create(folder)?;
    let body = signals.race(admin.stream(Method::POST, "backup"))??;
    let mut archive = Reader::open(Download::new(signals, body, &mut partial))?;
    let show = progress_bar();
    while archive.next_keys()?.is_some() {
        show(&archive);
    }
    drop(show);
    let summary = summary(&archive);
    partial.commit()?;
    Ok(summary)
}

fn unpack(config: &Config, file: &Path) -> Result<String, Cause> {
    let mut archive = Reader::open(Interruptible(Signals::catch()?, File::open(file)?))?;
    let (node, shards) = (&config.node, archive.contents().shards);
    if ![shards, DEFAULT_SHARDS].contains(&config.storage.shards) {
        return Err(Cause::ShardCount(shards));
    }
    backup::restore(&mut archive, &node.data_dir, node.name.as_deref(), progress_bar())?;
    Ok(summary(&archive))
}

/// The bar is drawn only on a terminal, and is erased when the returned function is dropped.
fn progress_bar<R: Read>() -> impl Fn(&Reader<R>) + use<R> {
    let style = ProgressStyle::with_template("{bar:30} {pos}%, {msg} in {elapsed}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::new(100).with_style(style).with_finish(ProgressFinish::AndClear);
    move |archive| {
        bar.set_message(ByteSize(archive.bytes()).to_string());
        bar.set_position(archive.percent());
    }
}

fn summary(archive: &Reader<impl Read>) -> String {
    let Contents { taken, sessions, queued, retained, .. } = archive.contents();
    let taken = SystemTime::UNIX_EPOCH + Duration::from_millis(taken.wall.0);
    let rows = [
        ("taken", humantime::format_rfc3339_seconds(taken).to_string()),
        ("size", ByteSize(archive.bytes()).to_string()),
        ("sessions", sessions.to_string()),
        ("queued", queued.to_string()),
        ("retained", retained.to_string()),
    ];
    rows.map(|(name, value)| format!("  {name:<9} {value}")).join("\n")
}
