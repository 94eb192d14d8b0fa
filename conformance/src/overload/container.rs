//! A Docker container with a memory limit, around a program of this machine.
//!
//! Its image is empty, and the program and its libraries are mounted read-only. So nothing is
//! pulled or built, and what is measured is the very program that was given.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use rustix::process::{getgid, getuid};

use super::{Error, Result};

/// Two blocks of zeros.
const EMPTY_TAR: [u8; 1024] = [0; 1024];

/// Dropping it removes the container and its image, which have the same name.
pub struct Container {
    name: String,
}

impl Container {
    pub fn new(folder: &Path) -> Result<Self> {
        let name = format!("keelmq-overload-{:016x}", fastrand::u64(..));
        let archive = folder.join("empty.tar");
        fs::write(&archive, EMPTY_TAR)?;
        output(Command::new("docker").arg("import").arg(archive).arg(&name))?;
        Ok(Self { name })
    }

    /// The command that runs `program` in the container, where it can write only to `folder`.
    pub fn command(
        &self,
        program: &Path,
        folder: &Path,
        memory: &str,
    ) -> Result<tokio::process::Command> {
        let libraries = libraries(program)?;
        let search = BTreeSet::from_iter(libraries.iter().filter_map(|library| library.parent()));
        let search = env::join_paths(search).map_err(std::io::Error::other)?;
        let mut command = tokio::process::Command::new("docker");
        // On the host's network no proxy stands in between, and the node binds loopback itself.
        command.args(["run", "--name", &self.name, "--network", "host", "--read-only"]);
        command.args(["--memory", memory, "--memory-swap", memory, "--log-driver", "none"]);
        command.arg(format!("--user={}:{}", getuid().as_raw(), getgid().as_raw()));
        command.arg(format!("--env=LD_LIBRARY_PATH={}", search.display()));
        command.arg(format!("--volume={0}:{0}", folder.display()));
        for file in libraries.iter().map(PathBuf::as_path).chain([program]) {
            command.arg(format!("--volume={0}:{0}:ro", file.display()));
        }
        command.arg(&self.name).arg(program);
        Ok(command)
    }

    pub fn pid(&self) -> Result<u32> {
        let pid = self.inspect("{{.State.Pid}}")?;
        pid.parse().map_err(|_| Error::Setup(format!("Docker gave {pid:?} as a process id")))
    }

    pub fn was_oom_killed(&self) -> Result<bool> {
        Ok(self.inspect("{{.State.OOMKilled}}")? == "true")
    }

    fn inspect(&self, format: &str) -> Result<String> {
        output(Command::new("docker").args(["container", "inspect", "-f", format, &self.name]))
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        for kind in ["container", "image"] {
            if let Err(error) = output(Command::new("docker").args([kind, "rm", "-f", &self.name]))
            {
                eprintln!("overload: {error}");
            }
        }
    }
}

/// The shared libraries and the loader. `ldd` fails on a static program, which needs none.
fn libraries(program: &Path) -> Result<BTreeSet<PathBuf>> {
    let listing = Command::new("ldd").arg(program).output()?.stdout;
    let listing = String::from_utf8_lossy(&listing);
    let paths = listing.split_whitespace().filter(|word| word.starts_with('/'));
    Ok(paths.map(PathBuf::from).collect())
}

fn output(command: &mut Command) -> Result<String> {
    let reason = match command.stdin(Stdio::null()).output() {
        Ok(done) if done.status.success() => {
            return Ok(String::from_utf8_lossy(&done.stdout).trim().into());
        }
        Ok(done) => String::from_utf8_lossy(&done.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Error::Setup(format!("{command:?} failed: {reason}")))
}
