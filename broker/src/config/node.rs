//! `[node]`, `[storage]` and `[log]`: the process, and what it writes.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::PIB;

use super::error::Mistakes;
use super::reader::Section;
use super::value::{self, Count, Period, Size};

const WORKERS: Count = Count(1, 256);
const SYS_INTERVAL: Period = Period(Duration::ZERO, Duration::from_secs(86_400));
const SHARDS: Count = Count(1, 64);
const FREE_SPACE: Size = Size(0, PIB);

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Node {
    /// `None` is the host name at first start, and the stored name after that.
    pub name: Option<String>,
    pub data_dir: PathBuf,
    /// Threads that serve connections. `None` is one for each available core.
    pub workers: Option<usize>,
    /// How often the `$SYS/broker` topics are updated. Zero turns them off.
    pub sys_interval: Duration,
}

impl Default for Node {
    fn default() -> Self {
        let sys_interval = Duration::from_secs(10);
        Self { name: None, data_dir: "data".into(), workers: None, sys_interval }
    }
}

impl Node {
    pub(super) fn read(section: &Section) -> Self {
        let default_dir = || section.resolve(Self::default().data_dir);
        Self {
            name: section.get("name", value::text),
            data_dir: section.path("data_dir").unwrap_or_else(default_dir),
            workers: section.get("workers", WORKERS.parse()),
            sys_interval: (section.get("sys_interval", SYS_INTERVAL.parse()))
                .unwrap_or(Self::default().sys_interval),
        }
    }

    pub(super) fn check(&self, mistakes: &mut Mistakes) {
        // Any host name passes, and the name is safe in a topic, a URL and a metric's label.
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if let Some(name) = &self.name
            && !((1..=255).contains(&name.len()) && name.chars().all(allowed))
        {
            let rule = "must be 1 to 255 ASCII letters, digits, dots, dashes or underscores";
            mistakes.add("node.name", format!("{rule}, not {name:?}"));
        }
        if self.data_dir.as_os_str().is_empty() {
            mistakes.add("node.data_dir", "must not be empty");
        }
        mistakes.check("node.sys_interval", SYS_INTERVAL.check(self.sys_interval));
        if let Some(workers) = self.workers {
            mistakes.check("node.workers", WORKERS.check(workers));
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Storage {
    pub durability: Durability,
    /// Fixed when the data folder is made.
    pub shards: u8,
    /// Below this many free bytes, publishes that need storing are refused. `None` is 256 MiB or
    /// a fifth of the volume, whichever is less.
    pub min_free_space: Option<u64>,
}

/// How far a message has come when it is acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// Synced to disk: it survives a power cut.
    Fsync,
    /// Handed to the operating system: it survives a crash of the broker, not of the machine.
    Os,
}

impl Default for Storage {
    fn default() -> Self {
        Self { durability: Durability::Fsync, shards: 16, min_free_space: None }
    }
}

impl Storage {
    pub(super) fn read(section: &Section) -> Self {
        let default = Self::default();
        let durability = value::choice(&[("fsync", Durability::Fsync), ("os", Durability::Os)]);
        Self {
            durability: section.get("durability", durability).unwrap_or(default.durability),
            shards: section.get("shards", SHARDS.parse()).unwrap_or(default.shards),
            min_free_space: section.get("min_free_space", FREE_SPACE.parse()),
        }
    }

    pub(super) fn check(&self, mistakes: &mut Mistakes) {
        mistakes.check("storage.shards", SHARDS.check(self.shards));
        if let Some(bytes) = self.min_free_space {
            mistakes.check("storage.min_free_space", FREE_SPACE.check(bytes));
        }
    }
}

/// Used by the `keelmq` command. A program that embeds the broker sets up `tracing` itself.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Log {
    pub level: LogLevel,
    pub format: LogFormat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Log {
    pub(super) fn read(section: &Section) -> Self {
        let level = value::choice(&[
            ("error", LogLevel::Error),
            ("warn", LogLevel::Warn),
            ("info", LogLevel::Info),
            ("debug", LogLevel::Debug),
            ("trace", LogLevel::Trace),
        ]);
        let format = value::choice(&[("text", LogFormat::Text), ("json", LogFormat::Json)]);
        Self {
            level: section.get("level", level).unwrap_or_default(),
            format: section.get("format", format).unwrap_or_default(),
        }
    }
}
