//! What each node's scrub has found.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Scrubs {
    pub nodes: Vec<NodeScrub>,
    /// The nodes that have not answered.
    pub unanswered: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeScrub {
    pub node: String,
    /// Whether a pass is under way, or is about to begin.
    pub running: bool,
    /// The passes that have ended since the node started, and what all passes have read.
    pub passes: u64,
    pub read_bytes: u64,
    /// When the last pass ended. The fields below are of that pass.
    pub ended_seconds_ago: Option<f64>,
    /// What is damaged on this node, if anything is.
    pub damage: Option<String>,
    /// Why the pass could not read everything, if it could not.
    pub failure: Option<String>,
    /// Of the shards that this node leads: how many had their replicas compared, and how many of
    /// those differ.
    pub compared_shards: u8,
    pub differing_shards: u8,
}
