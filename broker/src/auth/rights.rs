//! Which topics a client may publish to and read.

use std::sync::Arc;

use keelmq_protocol::{Access, TENANT_PREFIX, intersection, matches};
use keelmq_session::access::TopicRules;
use keelmq_storage::identity::{Principal, Scope};

use super::rule::{Names, Permission, Rule, first_to_allow};

/// The rights of a connection whose token, or the login service, lists its topics.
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
        let mut parts =
            claimed(&self.0, Access::Read).iter().filter_map(|it| intersection(it, pattern));
        parts.any(|part| {
            !denied(&self.0).iter().any(|it| intersection(it, &part).as_ref() == Some(&part))
        })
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
        first_to_allow(self.own.iter().chain(patterns), self.names, pattern).is_some()
    }
}

pub fn claims_allow(scope: &Scope, access: Access, topic: &str) -> bool {
    let covers = |pattern: &String| matches(pattern, topic);
    // As in a [`Rule`], a denial that names a tenant covers its `$` topics too.
    let denies = |pattern: &String| match [pattern, topic].map(|it| it.strip_prefix(TENANT_PREFIX))
    {
        [Some(pattern), Some(topic)] => matches(pattern, topic),
        _ => covers(pattern),
    };
    claimed(scope, access).iter().any(covers) && !denied(scope).iter().any(denies)
}

/// Whether it lists topics itself, so that no ACL file applies.
pub fn has_claims(scope: &Scope) -> bool {
    matches!(scope, Scope::Topics { .. } | Scope::Rules { .. })
}

/// The login service's rules, with the client's names filled in.
pub fn scope_of(rules: &[Rule], names: Names<'_>) -> Scope {
    let filters = |permission| {
        let is_wanted = |rule: &&Rule| {
            rule.permission == permission && (permission == Permission::Deny || rule.suits(names))
        };
        Vec::from_iter(rules.iter().filter(is_wanted).filter_map(|rule| rule.filter(names)))
    };
    let [publish, subscribe, deny] =
        [Permission::Write, Permission::Read, Permission::Deny].map(filters);
    Scope::Rules { publish, subscribe, deny }
}

fn claimed(scope: &Scope, access: Access) -> &[String] {
    let (Scope::Topics { publish, subscribe } | Scope::Rules { publish, subscribe, .. }) = scope
    else {
        return &[];
    };
    if access == Access::Read { subscribe } else { publish }
}

fn denied(scope: &Scope) -> &[String] {
    if let Scope::Rules { deny, .. } = scope { deny } else { &[] }
}
