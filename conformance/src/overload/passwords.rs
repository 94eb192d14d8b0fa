//! The password file, with a hash from `keelmq passwd` for each user.

use std::path::Path;
use std::process::Stdio;
use std::{fs, thread};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::{Error, Result};

pub const FILE: &str = "passwd";

pub fn of(user: &str) -> String {
    format!("password of {user}")
}

/// No hash is copied, since a broker could then check one and let every user in.
pub async fn write(
    program: &Path,
    folder: &Path,
    users: impl Iterator<Item = String>,
) -> Result<()> {
    let users = Vec::from_iter(users);
    if !users.is_empty() {
        eprintln!("overload: hashing {} passwords", users.len());
    }
    let lines = stream::iter(&users).map(|user| line(program, folder, user));
    let cores = thread::available_parallelism()?.get();
    let lines: Vec<_> = lines.buffer_unordered(cores).try_collect().await?;
    Ok(fs::write(folder.join(FILE), lines.concat())?)
}

async fn line(program: &Path, folder: &Path, user: &str) -> Result<String> {
    let file = folder.join(format!("{user}.passwd"));
    let mut command = Command::new(program);
    command.arg("passwd").arg(&file).arg(user).kill_on_drop(true);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let mut input = child.stdin.take().expect("it is piped");
    input.write_all(format!("{}\n", of(user)).as_bytes()).await?;
    drop(input);
    let output = child.wait_with_output().await?;
    if !output.status.success() {
        let reason = String::from_utf8_lossy(&output.stderr);
        return Err(Error::Setup(format!("`keelmq passwd` failed: {}", reason.trim())));
    }
    Ok(fs::read_to_string(file)?)
}
