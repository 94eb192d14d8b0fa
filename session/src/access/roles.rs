//! The rights that roles give. A denial in any of a user's roles goes before all that they grant.

use std::sync::Arc;

use keelmq_protocol::Access;
use keelmq_storage::directory::{Name, Role};

use super::TopicRules;
use super::rule::{Names, Permission, Rule, allow_some_of};

/// A role, ready to judge topics.
pub struct RoleRules {
    pub name: Name,
    pub(crate) role: Arc<Role>,
    denials: Box<[Rule]>,
    grants: Box<[Rule]>,
}

/// The rights of a stored user's connection.
pub(super) struct UserRules {
    pub(super) roles: Vec<Arc<RoleRules>>,
    pub(super) client_id: Box<str>,
    pub(super) user: Option<Name>,
}

impl RoleRules {
    /// The filters of a stored role are valid.
    pub(crate) fn new(name: Name, role: Arc<Role>) -> Self {
        let rules = |permission, filters: &[String]| {
            Vec::from_iter(filters.iter().filter_map(|it| Rule::new(permission, it, true).ok()))
        };
        let mut grants = rules(Permission::Write, &role.publish);
        grants.append(&mut rules(Permission::Read, &role.subscribe));
        let denials = rules(Permission::Deny, &role.deny).into();
        Self { name, role, denials, grants: grants.into() }
    }
}

/// The rule that decides on a topic, with its role. If there is none, the topic is refused.
#[inline]
pub fn decide<'a>(
    roles: impl Iterator<Item = &'a RoleRules>,
    names: Names<'_>,
    (access, topic): (Access, &str),
) -> Option<(&'a RoleRules, &'a Rule)> {
    let mut granted = None;
    for role in roles {
        if let Some(denial) = role.denials.iter().find(|rule| rule.covers(topic, names)) {
            return Some((role, denial));
        }
        let grants =
            |rule: &&Rule| rule.concerns(access) && rule.covers(topic, names) && rule.suits(names);
        granted = granted.or_else(|| Some((role, role.grants.iter().find(grants)?)));
    }
    granted
}

#[inline]
pub(crate) fn allow<'a>(
    roles: impl Iterator<Item = &'a RoleRules>,
    names: Names<'_>,
    request: (Access, &str),
) -> bool {
    decide(roles, names, request).is_some_and(|(_, rule)| rule.permission != Permission::Deny)
}

impl UserRules {
    fn names(&self) -> Names<'_> {
        Names { client_id: &self.client_id, user: self.user.as_deref() }
    }
}

impl TopicRules for UserRules {
    fn allow(&self, access: Access, topic: &str) -> bool {
        allow(self.roles.iter().map(Arc::as_ref), self.names(), (access, topic))
    }

    fn allow_some_of(&self, pattern: &str) -> bool {
        let denials = self.roles.iter().flat_map(|role| &role.denials);
        let grants = self.roles.iter().flat_map(|role| &role.grants);
        allow_some_of(
            denials.chain(grants.filter(|it| it.suits(self.names()))),
            self.names(),
            pattern,
        )
    }
}
