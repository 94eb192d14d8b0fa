//! Retained messages, as a list and as a tree.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::messages::StoredMessage;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RetainedPage {
    pub messages: Vec<StoredMessage>,
    pub next: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TreePage {
    pub levels: Vec<Level>,
    pub next: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Level {
    /// The last level of `topic`.
    pub name: String,
    pub topic: String,
    pub has_children: bool,
    /// The one that is retained at this very topic, if any.
    pub message: Option<StoredMessage>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Cleared {
    pub deleted: usize,
}
