//! What the operating system says of a process on this machine.

use std::fs;
use std::path::Path;
use std::time::Duration;

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::Error;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// User and system time of all threads.
    pub cpu: Duration,
    pub resident_bytes: u64,
}

/// The sum over these processes.
pub fn usage(pids: &[u32]) -> Result<Usage, Error> {
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_cpu().with_memory();
    let mut system = System::new().map_err(Error::setup)?;
    let mut sum = Usage::default();
    for &pid in pids {
        let id = Pid::from_u32(pid);
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, wanted);
        let process = system.process(id).ok_or(Error::NoProcess(pid))?;
        sum.cpu += Duration::from_millis(process.accumulated_cpu_time());
        sum.resident_bytes += process.memory();
    }
    Ok(sum)
}

/// The length of all files under `folder`. Those that vanish meanwhile are left out.
pub fn folder_bytes(folder: &Path) -> u64 {
    let bytes = |entry: fs::DirEntry| match entry.metadata() {
        Ok(about) if about.is_dir() => folder_bytes(&entry.path()),
        about => about.map_or(0, |about| about.len()),
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(bytes).sum()
}

/// How many bytes a backlog may have. A broker that keeps it in memory may hold each byte twice,
/// and each of three nodes may hold it three times on the disk of `folder`.
pub fn room_for_backlog(folder: Option<&Path>) -> Result<u64, Error> {
    const MAX_BYTES: u64 = 1 << 30;
    // Without a folder, the broker may be on a machine of which nothing is known.
    let Some(folder) = folder else { return Ok(MAX_BYTES / 4) };
    let disk = rustix::fs::statvfs(folder).map_err(Error::setup)?;
    let mut system = System::new().map_err(Error::setup)?;
    system.refresh_memory();
    Ok(MAX_BYTES.min(system.available_memory() / 8).min(disk.f_bavail * disk.f_frsize / 16))
}

/// Raises this process's limit on open files, which the brokers that it starts inherit.
pub fn allow_connections(connections: usize) -> Result<(), Error> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    const OTHER_FILES: u64 = 64;
    let needed = connections as u64 + OTHER_FILES;
    let limit = getrlimit(Resource::Nofile);
    let raised = Rlimit { current: limit.maximum.or(Some(needed)), ..limit };
    let allowed = if setrlimit(Resource::Nofile, raised).is_ok() { raised } else { limit };
    match allowed.current {
        Some(allowed) if allowed < needed => Err(Error::OpenFiles { needed, allowed }),
        _ => Ok(()),
    }
}
