//! What the operating system says of a process on this machine.

use std::time::Duration;

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::Error;

#[derive(Clone, Copy)]
pub struct Usage {
    /// User and system time of all threads.
    pub cpu: Duration,
    pub resident_bytes: u64,
}

pub fn usage(pid: u32) -> Result<Usage, Error> {
    let id = Pid::from_u32(pid);
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_cpu().with_memory();
    let mut system = System::new().map_err(Error::setup)?;
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, wanted);
    let process = system.process(id).ok_or(Error::NoProcess(pid))?;
    Ok(Usage {
        cpu: Duration::from_millis(process.accumulated_cpu_time()),
        resident_bytes: process.memory(),
    })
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
