//! `[node]`, `[storage]` and `[log]`: the process, and what it writes.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::{KIB, MIB, PIB};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::Mistakes;
use super::value::{DAY, FilePath, Period, Size};

/// This broker process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Node {
    /// This node's name. Default: the host name at the first start, then stored.
    pub name: Option<String>,
    /// In a cluster: the rack, room or site that this node may fail together with. The replicas of
    /// each shard are spread over as many zones as there are. Default: a zone of its own.
    pub zone: Option<String>,
    /// The folder for everything that is stored. It is made if it is missing.
    #[serde(with = "FilePath")]
    pub data_dir: PathBuf,
    /// Threads that serve connections. Default: one for each available core.
    #[schemars(range(min = 1, max = 256))]
    pub workers: Option<usize>,
    /// Threads that store messages, each for some of the shards. Default: as many as `workers`.
    #[schemars(range(min = 1, max = 64))]
    pub lanes: Option<usize>,
    /// How often the `$SYS/broker` topics are updated. Zero turns them off.
    #[serde(with = "Period::<0, DAY>")]
    pub sys_interval: Duration,
}

impl Default for Node {
    fn default() -> Self {
        let sys_interval = Duration::from_secs(10);
        Self {
            name: None,
            zone: None,
            data_dir: "data".into(),
            workers: None,
            lanes: None,
            sys_interval,
        }
    }
}

impl Node {
    pub(super) fn check(&self, mistakes: &mut Mistakes) {
        // Any host name passes, and the name is safe in a topic, a URL and a metric's label.
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        for (key, name) in [("node.name", &self.name), ("node.zone", &self.zone)] {
            if let Some(name) = name
                && !((1..=255).contains(&name.len()) && name.chars().all(allowed))
            {
                let rule = "must be 1 to 255 ASCII letters, digits, dots, dashes or underscores";
                mistakes.add(key, format!("{rule}, not {name:?}"));
            }
        }
    }
}

/// How messages and sessions are stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Storage {
    pub durability: Durability,
    /// How many parts sessions and retained messages are spread over. It is fixed when the data
    /// folder is made. With 64, a folder, backup or cluster that has fewer keeps its number.
    #[schemars(range(min = 1, max = 64))]
    pub shards: u8,
    /// With less free space, publishes that need storing are refused. Default: 256 MiB or a fifth
    /// of the volume, whichever is less.
    #[serde(with = "Size::<0, PIB>")]
    pub min_free_space: Option<u64>,
    /// The time between two scrubs, which read all that is stored to find damage. Zero turns them
    /// off.
    #[serde(with = "Period::<0, { 365 * DAY }>")]
    pub scrub_interval: Duration,
    /// How much a scrub reads in a second.
    #[serde(with = "Size::<{ 64 * KIB }, PIB>")]
    pub scrub_rate: u64,
}

/// How safely a message is stored before it is acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Durability {
    /// Synced to disk: it survives a power cut.
    Fsync,
    /// Handed to the operating system: it survives a crash of the broker, not of the machine.
    Os,
}

impl Default for Storage {
    fn default() -> Self {
        Self {
            durability: Durability::Fsync,
            shards: 64,
            min_free_space: None,
            scrub_interval: Duration::from_hours(24),
            scrub_rate: 16 * MIB,
        }
    }
}

/// The log of the `keelmq` command. A program that embeds the broker sets up `tracing` itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Log {
    /// The least severe level that is logged.
    pub level: LogLevel,
    /// Plain text, or one JSON object a line.
    pub format: LogFormat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}
