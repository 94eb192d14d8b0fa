//! How a tenant's topics, client ids and groups are named outside it.
//!
//! A tenant's client uses *local* names. The broker turns them into *qualified* names as they arrive,
//! and back as they leave. So routes, shards and logs keep tenants apart without knowing of them.
//!
//! | Local | Qualified, in the tenant `acme` |
//! |---|---|
//! | The topic or client id `pump/7` | `$tenant/acme/pump/7` |
//! | The filter `$share/workers/jobs/#` | `$share/$tenant:acme:workers/$tenant/acme/jobs/#` |
//! | The filter `$replay/1h/logs/#` | `$replay/1h/$tenant/acme/logs/#` |

use std::sync::Arc;

use super::{REPLAY_PREFIX, SHARE_PREFIX};
use crate::reason::{Reason, Violation};

/// Begins the qualified name of a topic or a client.
pub const TENANT_PREFIX: &str = "$tenant/";

/// Begins the qualified name of a group, which cannot have a slash.
pub const TENANT_GROUP_PREFIX: &str = "$tenant:";

const MAX_NAME_BYTES: usize = 64;

const INVALID_NAME: Violation = Violation::new(
    Reason::NotAuthorized,
    "a tenant's name has up to 64 letters, digits, `-`, `_` and `.`, and starts with a letter or \
     a digit",
);

/// The names of one tenant. It holds `$tenant/NAME/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Namespace(Arc<str>);

impl Namespace {
    pub fn new(tenant: &str) -> Result<Self, Violation> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let is_valid = tenant.len() <= MAX_NAME_BYTES
            && tenant.starts_with(|first: char| first.is_ascii_alphanumeric())
            && tenant.bytes().all(is_plain);
        is_valid.then(|| Self(format!("{TENANT_PREFIX}{tenant}/").into())).ok_or(INVALID_NAME)
    }

    /// The one that a qualified topic or client id is in.
    pub fn of(name: &str) -> Option<Self> {
        Self::new(split_tenant(name).0?).ok()
    }

    pub fn tenant(&self) -> &str {
        &self.0[TENANT_PREFIX.len()..self.0.len() - 1]
    }

    /// What each of its qualified topics and client ids starts with.
    #[inline]
    pub fn prefix(&self) -> &str {
        &self.0
    }

    /// For a topic, a pattern or a client id.
    pub fn qualify(&self, local: &str) -> String {
        [self.prefix(), local].concat()
    }

    /// `None` if the name is not in this tenant.
    #[inline]
    pub fn localize<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(self.prefix())
    }

    pub fn qualify_group(&self, local: &str) -> String {
        format!("{TENANT_GROUP_PREFIX}{}:{local}", self.tenant())
    }

    /// `None` if the group is not in this tenant.
    pub fn localize_group<'a>(&self, group: &'a str) -> Option<&'a str> {
        let (tenant, local) = split_tenant_group(group);
        (tenant == Some(self.tenant())).then_some(local)
    }

    /// `filter` is valid. A malformed replay stays as it is, and is refused like anyone's.
    pub fn qualify_filter(&self, filter: &str) -> String {
        let (group, replay, pattern) = split_filter(filter);
        let is_malformed = pattern.is_empty() || pattern.starts_with(REPLAY_PREFIX);
        let pattern = if is_malformed { pattern.into() } else { self.qualify(pattern) };
        join_filter(group.map(|it| self.qualify_group(it)).as_deref(), replay, &pattern)
    }

    /// `None` if the filter is not in this tenant.
    pub fn localize_filter(&self, filter: &str) -> Option<String> {
        let (group, replay, pattern) = split_filter(filter);
        let group = match group {
            Some(group) => Some(self.localize_group(group)?),
            None => None,
        };
        Some(join_filter(group, replay, self.localize(pattern)?))
    }
}

/// Splits a topic, a pattern or a client id into its tenant, if it has one, and its local name.
#[inline]
pub fn split_tenant(name: &str) -> (Option<&str>, &str) {
    split(name, TENANT_PREFIX, '/')
}

/// The same for the name of a group.
pub fn split_tenant_group(group: &str) -> (Option<&str>, &str) {
    split(group, TENANT_GROUP_PREFIX, ':')
}

#[inline]
fn split<'a>(name: &'a str, prefix: &str, separator: char) -> (Option<&'a str>, &'a str) {
    match name.strip_prefix(prefix).and_then(|rest| rest.split_once(separator)) {
        Some((tenant, local)) => (Some(tenant), local),
        None => (None, name),
    }
}

/// Whether `levels` is `$tenant/NAME/`.
pub(super) fn is_namespace(levels: &[u8]) -> bool {
    let name = levels.strip_prefix(TENANT_PREFIX.as_bytes()).and_then(|it| it.strip_suffix(b"/"));
    name.is_some_and(|name| !name.contains(&b'/'))
}

/// Returns the group, `$replay/FROM/` or nothing, and the pattern.
fn split_filter(filter: &str) -> (Option<&str>, &str, &str) {
    let (group, rest) = split(filter, SHARE_PREFIX, '/');
    let (_, pattern) = split(rest, REPLAY_PREFIX, '/');
    (group, &rest[..rest.len() - pattern.len()], pattern)
}

fn join_filter(group: Option<&str>, replay: &str, pattern: &str) -> String {
    match group {
        Some(group) => format!("{SHARE_PREFIX}{group}/{replay}{pattern}"),
        None => [replay, pattern].concat(),
    }
}
