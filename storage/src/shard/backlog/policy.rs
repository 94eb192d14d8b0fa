//! How an operator wants groups and streams to behave. A shard learns it from its log.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policies {
    pub queues: Vec<QueuePolicy>,
    pub streams: Vec<StreamPolicy>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuePolicy {
    pub group: String,
    pub dispatch: Dispatch,
    pub max_deliveries: Option<u32>,
    pub ack_timeout: Option<Duration>,
    /// The first levels of the topics that dead letters are published to.
    pub dead_letter: Option<String>,
    pub keep_dead_letters: Retention,
}

/// Which member of a group gets a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dispatch {
    /// The one with the fewest in flight, among those with room.
    #[default]
    Spread,
    /// The one that its topic hashes to.
    Sticky,
    /// The one that has been connected for longest.
    Single,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamPolicy {
    pub name: String,
    pub pattern: String,
    pub retention: Retention,
}

/// The oldest messages go once either limit is passed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    pub max_age: Option<Duration>,
    pub max_bytes: Option<u64>,
}

impl Policies {
    pub(in crate::shard) fn queue(&self, group: &str) -> Option<&QueuePolicy> {
        self.queues.iter().find(|policy| policy.group == group)
    }

    pub(in crate::shard) fn stream(&self, name: &str) -> Option<&StreamPolicy> {
        self.streams.iter().find(|policy| policy.name == name)
    }
}
