//! The memory and disk that the broker uses.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::Broker;

/// The length of each file, and when it was last written.
pub type Files = BTreeMap<PathBuf, (u64, SystemTime)>;

/// The files under `folder`, at any depth. One that vanishes meanwhile is left out.
pub fn files(folder: &Path) -> Files {
    let mut found = Files::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        match entry.metadata() {
            Ok(about) if about.is_dir() => found.extend(files(&entry.path())),
            Ok(about) => _ = found.insert(entry.path(), (about.len(), about.modified().unwrap())),
            Err(_) => {}
        }
    }
    found
}

impl Broker {
    /// The size of the database, which leaves out the journal and the reserve file.
    pub fn disk_bytes(&self) -> u64 {
        files(&self.setup.data_dir().join("db")).values().map(|(bytes, _)| bytes).sum()
    }

    pub fn rss_bytes(&self) -> u64 {
        self.memory_bytes("VmRSS")
    }

    /// The part of that which is not mapped from files, such as the program's own.
    pub fn private_bytes(&self) -> u64 {
        self.memory_bytes("RssAnon")
    }

    /// The highest RSS since the process started.
    pub fn peak_rss_bytes(&self) -> u64 {
        self.memory_bytes("VmHWM")
    }

    /// The time that all its threads have spent on a core.
    pub fn cpu_time(&self) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        let stats =
            threads.filter_map(|it| fs::read_to_string(it.ok()?.path().join("schedstat")).ok());
        Duration::from_nanos(
            stats.map(|it| it.split(' ').next().unwrap().parse::<u64>().unwrap()).sum(),
        )
    }

    /// A size from `/proc/PID/status`.
    pub fn memory_bytes(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap().trim().trim_end_matches(" kB").parse::<u64>().unwrap() << 10
    }
}
