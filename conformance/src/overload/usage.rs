//! The memory, CPU time and log of one node during one phase, as Linux reports them.

use std::fs;
use std::time::Duration;

use serde::Serialize;

use super::Node;
use crate::bench::process;

#[derive(Debug, Default, Serialize)]
pub struct Usage {
    /// The highest sample. A spike between two samples shows only in the node's high-water mark.
    pub peak_resident_bytes: u64,
    pub last_resident_bytes: u64,
    /// What the container holds that the kernel cannot drop, unlike cached files.
    pub peak_anonymous_bytes: Option<u64>,
    pub cpu_seconds: f64,
    pub log_bytes: u64,
}

pub struct Meter {
    pub usage: Usage,
    first_cpu: Duration,
    first_log_bytes: u64,
}

impl Meter {
    pub fn start(node: &mut Node) -> Self {
        let first_cpu = process::usage(&[node.pid]).unwrap_or_default().cpu;
        let mut meter =
            Self { usage: Usage::default(), first_cpu, first_log_bytes: log_bytes(node) };
        meter.sample(node);
        meter
    }

    /// A node that has died keeps its last figures.
    pub fn sample(&mut self, node: &mut Node) {
        let usage = &mut self.usage;
        usage.log_bytes = log_bytes(node).saturating_sub(self.first_log_bytes);
        let Some(peak_kib) = field(&format!("/proc/{}/status", node.pid), "VmHWM:") else { return };
        let Ok(now) = process::usage(&[node.pid]) else { return };
        node.peak_resident_bytes = node.peak_resident_bytes.max(peak_kib * 1024);
        usage.cpu_seconds = now.cpu.saturating_sub(self.first_cpu).as_secs_f64();
        usage.last_resident_bytes = now.resident_bytes;
        usage.peak_resident_bytes = usage.peak_resident_bytes.max(now.resident_bytes);
        if node.container.is_some() {
            usage.peak_anonymous_bytes = usage.peak_anonymous_bytes.max(anonymous_bytes(node.pid));
        }
    }
}

fn log_bytes(node: &Node) -> u64 {
    node.log.metadata().map_or(0, |about| about.len())
}

fn anonymous_bytes(pid: u32) -> Option<u64> {
    let (file, name) = anonymous_source(&fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?)?;
    field(&file, name)
}

/// The file and the field, given `/proc/PID/cgroup`. With both versions, memory is in version 1.
fn anonymous_source(groups: &str) -> Option<(String, &'static str)> {
    let group = |marker| groups.lines().find_map(|line| Some(line.split_once(marker)?.1));
    Some(match group(":memory:") {
        Some(group) => (format!("/sys/fs/cgroup/memory{group}/memory.stat"), "total_rss "),
        None => (format!("/sys/fs/cgroup{}/memory.stat", group("0::")?), "anon "),
    })
}

/// The number after `name`, in a file with one field on each line.
fn field(file: &str, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn anonymous_memory_is_found_in_both_versions_of_cgroups() {
        let v1 = ("/sys/fs/cgroup/memory/docker/a/memory.stat".into(), "total_rss ");
        assert_eq!(anonymous_source("5:pids:/b\n4:memory:/docker/a\n0::/\n"), Some(v1));
        let v2 = ("/sys/fs/cgroup/system.slice/docker-a.scope/memory.stat".into(), "anon ");
        assert_eq!(anonymous_source("0::/system.slice/docker-a.scope\n"), Some(v2));
    }
}
