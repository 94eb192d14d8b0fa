//! Which topics a client may publish to and read.

use std::sync::Arc;

use keelmq_protocol::{intersection, matches};
use keelmq_storage::identity::{Principal, Scope};

use super::rule::{Access, Names, Permission, Rule};

/// A longer topic is not remembered, which bounds what a connection holds.
const MAX_REMEMBERED_BYTES: usize = 256;

/// The rights of one connection, which are looked up once.
pub struct Rights {
    source: Source,
    /// For each access, the topic that was last allowed. A device mostly keeps to one.
    last: [Vec<u8>; 2],
}

pub enum Source {
    Claims(Arc<Scope>),
    Acl { own: Arc<[Rule]>, patterns: Arc<[Rule]>, principal: Principal },
}

/// The lines of an ACL that apply to one client.
pub struct Rules<'a> {
    pub own: &'a [Rule],
    pub patterns: &'a [Rule],
    pub names: Names<'a>,
}

impl Rights {
    pub(super) fn new(source: Source) -> Box<Self> {
        Box::new(Self { source, last: Default::default() })
    }

    /// `topic` is valid, and so is not empty.
    #[inline]
    pub fn allow(&mut self, access: Access, topic: &[u8]) -> bool {
        self.last[access as usize] == topic || self.judge(access, topic)
    }

    /// Whether a subscription to `pattern` could receive anything.
    pub fn allow_some_of(&self, pattern: &str) -> bool {
        match &self.source {
            Source::Claims(scope) => {
                claimed(scope, Access::Read).iter().any(|it| intersection(it, pattern).is_some())
            }
            Source::Acl { own, patterns, principal } => {
                Rules { own, patterns, names: names(principal) }.allow_some_of(pattern)
            }
        }
    }

    #[inline(never)]
    fn judge(&mut self, access: Access, bytes: &[u8]) -> bool {
        let is_allowed = str::from_utf8(bytes).is_ok_and(|topic| match &self.source {
            Source::Claims(scope) => claims_allow(scope, access, topic),
            Source::Acl { own, patterns, principal } => {
                Rules { own, patterns, names: names(principal) }.allow(access, topic)
            }
        });
        if is_allowed && bytes.len() <= MAX_REMEMBERED_BYTES {
            bytes.clone_into(&mut self.last[access as usize]);
        }
        is_allowed
    }
}

impl Rules<'_> {
    /// The first line that covers the topic decides.
    #[inline]
    pub fn allow(&self, access: Access, topic: &str) -> bool {
        let decides = |rule: &&Rule| rule.concerns(access) && rule.covers(topic, self.names);
        let pattern = || self.patterns.iter().find(decides).filter(|_| self.names.fit_patterns());
        let rule = self.own.iter().find(decides).or_else(pattern);
        rule.is_some_and(|rule| rule.permission != Permission::Deny)
    }

    fn allow_some_of(&self, pattern: &str) -> bool {
        let patterns = if self.names.fit_patterns() { self.patterns } else { &[] };
        let mut denied: Vec<String> = Vec::new();
        for rule in self.own.iter().chain(patterns).filter(|rule| rule.concerns(Access::Read)) {
            let Some(part) = rule.filter(self.names).and_then(|it| intersection(&it, pattern))
            else {
                continue;
            };
            if rule.permission == Permission::Deny {
                denied.push(part);
            } else if !denied.iter().any(|it| intersection(it, &part).as_ref() == Some(&part)) {
                return true;
            }
        }
        false
    }
}

pub fn claims_allow(scope: &Scope, access: Access, topic: &str) -> bool {
    claimed(scope, access).iter().any(|pattern| matches(pattern, topic))
}

/// `$SYS` is the broker's, but for the topics on which Mosquitto's bridges report their state.
#[inline]
pub fn is_reserved(topic: &str) -> bool {
    topic.starts_with("$SYS")
        && matches("$SYS/#", topic)
        && !matches("$SYS/broker/connection/+/state", topic)
}

fn claimed(scope: &Scope, access: Access) -> &[String] {
    match (scope, access) {
        (Scope::Topics { subscribe, .. }, Access::Read) => subscribe,
        (Scope::Topics { publish, .. }, Access::Write) => publish,
        (Scope::AclFile(_), _) => &[],
    }
}

#[inline]
fn names(principal: &Principal) -> Names<'_> {
    Names { client_id: &principal.client_id, user: principal.identity.user.as_deref() }
}
