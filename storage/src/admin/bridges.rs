//! Reports on bridges and their dead letters.

use std::sync::Arc;

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use super::queues::Queued;
use super::sessions::SessionReport;
use crate::bridge::Rejection;
use crate::ids::QueueKey;

/// What a shard holds for a bridge, whether or not any config still has it.
#[derive(Debug, Serialize, Deserialize)]
pub struct BridgeReport {
    pub client_id: Arc<str>,
    pub key: QueueKey,
    pub session: SessionReport,
    pub dead_letters: u64,
}

/// A page of a bridge's dead letters.
#[derive(Debug, Serialize, Deserialize)]
pub struct BridgeDeadLetters {
    pub list: QueueKey,
    pub bridge: QueueKey,
    /// The length and the end of the whole list.
    pub len: u64,
    pub end: Position,
    pub letters: Vec<BridgeDeadLetter>,
    pub has_more: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BridgeDeadLetter {
    pub rejection: Rejection,
    pub is_incoming: bool,
    pub queued: Queued,
}
