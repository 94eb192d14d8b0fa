//! How a checkpoint stores a backlog.
//!
//! What grows with its members and its jobs is cut into *parts*, each under a key of its own after
//! the backlog's `inflight` key. So a checkpoint writes only what has changed.

use std::sync::Arc;

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use super::group::StoredGroup;
use super::state::{BacklogState, Role};
use super::stream::StoredStream;
use crate::format::{self, encode};
use crate::ids::QueueKey;
use crate::log::MemberId;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StoredBacklog {
    route: Option<Box<str>>,
    role: StoredRole,
}

#[derive(Debug, Serialize, Deserialize)]
enum StoredRole {
    Group(StoredGroup),
    Stream(StoredStream),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum PartKey {
    /// A member of a group, or a reader of a stream.
    Member(MemberId),
    /// A page of a group's jobs, by its number.
    Jobs(u64),
    /// How many messages a stream's overtaken readers of this pattern have missed.
    Missed(Arc<str>),
}

pub(crate) struct Part {
    pub(crate) key: PartKey,
    pub(crate) value: Vec<u8>,
}

impl Part {
    /// `rest` is what follows the backlog's id in the key.
    pub(crate) fn decode(rest: &[u8], value: Vec<u8>) -> Option<Self> {
        Some(Self { key: postcard::from_bytes(rest).ok()?, value })
    }
}

impl StoredBacklog {
    /// Whether it is of format 1, and holds what belongs in parts.
    pub(crate) fn is_inline(&self) -> bool {
        match &self.role {
            StoredRole::Group(group) => group.is_inline(),
            StoredRole::Stream(stream) => stream.is_inline(),
        }
    }

    /// `parts` are in the order of their keys, and `mark` is that of its queue. `None` if the parts
    /// are not the ones that were stored with it.
    pub(crate) fn load(self, parts: Vec<Part>, mark: Position) -> Option<BacklogState> {
        let role = match self.role {
            StoredRole::Group(group) => Role::Group(group.load(parts, mark)?),
            StoredRole::Stream(stream) => Role::Stream(stream.load(parts)?),
        };
        Some(BacklogState { route: self.route, role })
    }
}

impl BacklogState {
    /// Shows `write` the key and value of each part that has changed, and returns the rest. A part
    /// that is gone has no value.
    pub(crate) fn save(
        &mut self,
        backlog: QueueKey,
        mut write: impl FnMut(Vec<u8>, Option<Vec<u8>>),
    ) -> StoredBacklog {
        let write = &mut |part: PartKey, value: Option<Vec<u8>>| {
            write(format::key(backlog.shard, &[backlog.id.0], &encode(&part)), value);
        };
        let role = match &mut self.role {
            Role::Group(group) => StoredRole::Group(group.save(write)),
            Role::Stream(stream) => StoredRole::Stream(stream.save(write)),
        };
        StoredBacklog { route: self.route.clone(), role }
    }

    /// Shows `delete` the keys of all its parts.
    pub(super) fn end(mut self, backlog: QueueKey, mut delete: impl FnMut(Vec<u8>)) {
        match &mut self.role {
            Role::Group(group) => group.clear(),
            Role::Stream(stream) => stream.clear(),
        }
        self.save(backlog, |key, _| delete(key));
    }
}
