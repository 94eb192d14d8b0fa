//! The memory that the broker uses and may use. Several limits take their defaults from the latter.

use std::sync::LazyLock;

use keelmq_storage::tally::Tally;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::config::Limits;

/// What the store and the password checks take at their busiest.
const FIXED_MEMORY: usize = 256 << 20;

/// Each takes 500 to 700 bytes. So at their caps, the two together take half of the spare memory.
const MEMORY_PER_SESSION: usize = 4 << 10;
const MEMORY_PER_SUBSCRIPTION: usize = 2 << 10;

impl Limits {
    /// `max_client_memory`, or its default on this machine.
    pub(crate) fn client_memory_bytes(&self) -> usize {
        let default = (machine_memory_bytes() / 4).min(512 << 20).max(self.min_client_memory());
        self.max_client_memory.unwrap_or(default)
    }

    /// The caps on what clients create, or their defaults on this machine.
    pub(crate) fn caps(&self) -> Tally {
        let (memory, budget) = (machine_memory_bytes(), self.client_memory_bytes());
        let spare = memory.saturating_sub(budget + FIXED_MEMORY).max(memory / 4);
        let fitting = |bytes_each: usize| (spare / bytes_each) as u64;
        Tally {
            sessions: self.max_sessions.unwrap_or(fitting(MEMORY_PER_SESSION)),
            subscriptions: self.max_total_subscriptions.unwrap_or(fitting(MEMORY_PER_SUBSCRIPTION)),
            retained: self.max_retained_topics,
            delayed: self.max_delayed_messages,
        }
    }
}

/// That of the container or the systemd unit if it has a limit, and otherwise the machine's.
pub fn machine_memory_bytes() -> usize {
    static BYTES: LazyLock<Option<usize>> = LazyLock::new(|| read()?.try_into().ok());
    BYTES.unwrap_or(usize::MAX)
}

pub fn resident_bytes() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
    Some(system.process(pid)?.memory())
}

fn read() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    let this = ProcessesToUpdate::Some(&[pid]);
    system.refresh_processes_specifics(this, false, ProcessRefreshKind::nothing());
    let limits = system.process(pid).and_then(|process| process.cgroup_limits());
    Some(limits.map_or(system.total_memory(), |limits| limits.total_memory))
}
