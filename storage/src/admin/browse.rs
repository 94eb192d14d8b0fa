//! Shows an operator the retained messages in order, or one level of their topics' tree.

use serde::{Deserialize, Serialize};

use super::queues::Excerpt;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Browse {
    pub subset: Subset,
    /// The topic that has ended the previous page.
    pub after: Option<String>,
    /// The [`Branches::rest`] of this shard's last answer, or empty.
    pub from: Box<[u8]>,
    pub limit: usize,
    pub max_payload: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Subset {
    Matching(String),
    /// The topics one level under this one, or the first levels.
    Children(Option<String>),
}

/// In the order of their levels.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Branches {
    pub list: Vec<Branch>,
    /// Where to go on, if the query has used up its share of work.
    pub rest: Option<Box<[u8]>>,
}

/// A topic with a retained message, or with children, or with both.
#[derive(Debug, Serialize, Deserialize)]
pub struct Branch {
    pub topic: String,
    pub retained: Option<Excerpt>,
    /// Only looked for among [`Subset::Children`].
    pub has_children: bool,
}
