//! What a backlog is called, which also says where it is.

use std::sync::Arc;

use keelmq_protocol::Filter;
use serde::{Deserialize, Serialize};

use super::Address;
use crate::shard::session::Record;

/// No client id holds a NUL, so no client can pass for a backlog.
const PREFIX: &str = "\0\0";

/// The prefix, a letter for the kind, and the rest. It stands where a session has its client id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Name(Arc<str>);

#[derive(Clone, Copy)]
pub(crate) enum Kind<'a> {
    Group {
        group: &'a str,
        pattern: &'a str,
    },
    DeadLetters(&'a str),
    Stream(&'a str),
    /// The dead letters of the bridge that has this client id.
    SetAside(&'a str),
}

impl Name {
    /// `None` unless `filter` is a shared subscription.
    pub(crate) fn shared(filter: &str) -> Option<Self> {
        let Filter { group, pattern } = Filter::parse(filter).ok()?;
        Some(Self(format!("{PREFIX}g{}/{pattern}", group?).into()))
    }

    pub(crate) fn dead_letters(group: &str) -> Self {
        Self(format!("{PREFIX}d{group}").into())
    }

    pub(crate) fn set_aside(client_id: &str) -> Self {
        Self(format!("{PREFIX}b{client_id}").into())
    }

    pub(crate) fn stream(name: &str) -> Self {
        Self(format!("{PREFIX}s{name}").into())
    }

    pub(in crate::shard) fn of(record: &Record) -> Self {
        Self(record.client_id.clone())
    }

    /// Whether `text` is the name of some backlog.
    pub(super) fn is_one(text: &[u8]) -> bool {
        text.starts_with(PREFIX.as_bytes())
    }

    pub(crate) fn kind(&self) -> Kind<'_> {
        let tagged = self.0.strip_prefix(PREFIX).and_then(|it| it.split_at_checked(1));
        match tagged.unwrap_or_default() {
            ("g", rest) => {
                let (group, pattern) = rest.split_once('/').unwrap_or_default();
                Kind::Group { group, pattern }
            }
            ("d", group) => Kind::DeadLetters(group),
            ("b", client_id) => Kind::SetAside(client_id),
            (_, name) => Kind::Stream(name),
        }
    }

    /// All the filters of a group share a shard with its dead letters, as a bridge does with its own.
    pub(crate) fn address(&self) -> Address {
        let (Kind::Group { group: name, .. }
        | Kind::DeadLetters(name)
        | Kind::Stream(name)
        | Kind::SetAside(name)) = self.kind();
        Address::of(name.as_bytes())
    }

    pub(super) fn route_group(&self) -> &str {
        if let Kind::Group { group, .. } = self.kind() { group } else { "" }
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl From<Name> for Arc<str> {
    fn from(name: Name) -> Self {
        name.0
    }
}

impl Record {
    pub(in crate::shard) fn is_backlog(&self) -> bool {
        Name::is_one(self.client_id.as_bytes())
    }
}
