//! Which topics a client may publish to and read.

use std::sync::Arc;

use keelmq_protocol::{Access, intersection, matches};
use keelmq_session::access::TopicRules;
use keelmq_storage::identity::{Principal, Scope};

use super::rule::{Names, Permission, Rule};

/// The rights of a connection whose token lists its topics.
pub struct ClaimedTopics(pub Arc<Scope>);

/// The rights of a connection under an ACL file.
pub struct AclRules {
    pub own: Arc<[Rule]>,
    pub patterns: Arc<[Rule]>,
    pub principal: Principal,
}

/// The lines of an ACL that apply to one client.
pub struct Rules<'a> {
    pub own: &'a [Rule],
    pub patterns: &'a [Rule],
    pub names: Names<'a>,
}

impl TopicRules for ClaimedTopics {
    fn allow(&self, access: Access, topic: &str) -> bool {
        claims_allow(&self.0, access, topic)
    }

    fn allow_some_of(&self, pattern: &str) -> bool {
        claimed(&self.0, Access::Read).iter().any(|it| intersection(it, pattern).is_some())
    }
}

impl TopicRules for AclRules {
    fn allow(&self, access: Access, topic: &str) -> bool {
        self.borrowed().allow(access, topic)
    }

    fn allow_some_of(&self, pattern: &str) -> bool {
        self.borrowed().allow_some_of(pattern)
    }
}

impl AclRules {
    #[inline]
    fn borrowed(&self) -> Rules<'_> {
        let Principal { client_id, identity } = &self.principal;
        let names = Names { client_id, user: identity.user.as_deref() };
        Rules { own: &self.own, patterns: &self.patterns, names }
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

fn claimed(scope: &Scope, access: Access) -> &[String] {
    match (scope, access) {
        (Scope::Topics { subscribe, .. }, Access::Read) => subscribe,
        (Scope::Topics { publish, .. }, Access::Write) => publish,
        (Scope::AclFile(_) | Scope::Unclaimed, _) => &[],
    }
}
