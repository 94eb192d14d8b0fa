//! The name of a backlog, which also decides its shard.

use std::sync::Arc;

use keelmq_protocol::{Filter, split_tenant_group};
use serde::{Deserialize, Serialize};

use crate::ids::ShardHash;

/// No client id holds a NUL, so no client can pass for a backlog.
const PREFIX: &str = "\0\0";

/// A name in its stored form: the prefix, one character for the kind, and the rest. On disk it
/// takes the place of a client id. [`Self::kind`] takes it apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct BacklogName(Arc<str>);

#[derive(Clone, Copy)]
pub(crate) enum BacklogKind<'a> {
    Group {
        group: &'a str,
        pattern: &'a str,
    },
    DeadLetters(&'a str),
    Stream(&'a str),
    /// The dead letters of the bridge that has this client id.
    BridgeDeadLetters(&'a str),
}

impl BacklogName {
    /// `None` unless `filter` is a shared subscription.
    pub(crate) fn shared(filter: &str) -> Option<Self> {
        let Filter { group, pattern } = Filter::parse(filter).ok()?;
        Some(Self(format!("{PREFIX}g{}/{pattern}", group?).into()))
    }

    pub(crate) fn dead_letters(group: &str) -> Self {
        Self(format!("{PREFIX}d{group}").into())
    }

    pub(crate) fn bridge_dead_letters(client_id: &str) -> Self {
        Self(format!("{PREFIX}b{client_id}").into())
    }

    pub(crate) fn stream(name: &str) -> Self {
        Self(format!("{PREFIX}s{name}").into())
    }

    /// `None` if `client_id`, from a stored record, is that of a client.
    pub(crate) fn from_stored(client_id: &Arc<str>) -> Option<Self> {
        Self::is_backlog_name(client_id.as_bytes()).then(|| Self(client_id.clone()))
    }

    /// Whether `text` is the name of some backlog.
    pub(crate) fn is_backlog_name(text: &[u8]) -> bool {
        text.starts_with(PREFIX.as_bytes())
    }

    pub(crate) fn kind(&self) -> BacklogKind<'_> {
        let tagged = self.0.strip_prefix(PREFIX).and_then(|it| it.split_at_checked(1));
        match tagged.unwrap_or_default() {
            ("g", rest) => {
                let (group, pattern) = rest.split_once('/').unwrap_or_default();
                BacklogKind::Group { group, pattern }
            }
            ("d", group) => BacklogKind::DeadLetters(group),
            ("b", client_id) => BacklogKind::BridgeDeadLetters(client_id),
            (_, name) => BacklogKind::Stream(name),
        }
    }

    /// All the filters of a group share a shard with its dead letters, as a bridge does with its
    /// own.
    pub(crate) fn shard_hash(&self) -> ShardHash {
        let (BacklogKind::Group { group: name, .. }
        | BacklogKind::DeadLetters(name)
        | BacklogKind::Stream(name)
        | BacklogKind::BridgeDeadLetters(name)) = self.kind();
        ShardHash::of(name.as_bytes())
    }

    /// The tenant of a group, or of its dead letters. Streams are the operator's.
    #[inline]
    pub(crate) fn tenant(&self) -> Option<&str> {
        let (kind, group) = self.0.get(PREFIX.len()..)?.split_at_checked(1)?;
        split_tenant_group(group).0.filter(|_| matches!(kind, "g" | "d"))
    }

    pub(crate) fn route_group(&self) -> &str {
        if let BacklogKind::Group { group, .. } = self.kind() { group } else { "" }
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl From<BacklogName> for Arc<str> {
    fn from(name: BacklogName) -> Self {
        name.0
    }
}
