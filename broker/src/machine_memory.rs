//! The memory that the broker may use, from which several limits take their defaults.

use std::sync::LazyLock;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// That of the container or the systemd unit if it has a limit, and otherwise the machine's.
pub fn machine_memory_bytes() -> usize {
    static BYTES: LazyLock<Option<usize>> = LazyLock::new(|| read()?.try_into().ok());
    BYTES.unwrap_or(usize::MAX)
}

fn read() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    let this = ProcessesToUpdate::Some(&[pid]);
    system.refresh_processes_specifics(this, false, ProcessRefreshKind::nothing());
    let limits = system.process(pid).and_then(|process| process.cgroup_limits());
    Some(limits.map_or(system.total_memory(), |limits| limits.total_memory))
}
