//! The count of dropped messages, which sessions, queues, bridges and nodes all report.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Dropped {
    pub dropped: u64,
    /// Only the causes that have occurred.
    pub dropped_by_cause: BTreeMap<String, u64>,
}

impl Dropped {
    pub(crate) fn add(&mut self, other: &Self) {
        self.dropped += other.dropped;
        for (cause, count) in &other.dropped_by_cause {
            *self.dropped_by_cause.entry(cause.clone()).or_default() += count;
        }
    }
}
