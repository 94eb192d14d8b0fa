//! The rights that roles give. A denial in any of a user's roles goes before all that they grant.

use std::sync::Arc;

use keelmq_protocol::Access;
use keelmq_storage::directory::{Name, Role};
use smallvec::SmallVec;

use super::TopicRules;
use super::rule::{Names, Permission, Rule, first_to_allow};

/// A role, ready to judge topics.
pub struct RoleRules {
    name: Name,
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

/// All the rules that apply to a client, each with its role. The first that covers a topic decides.
#[inline]
pub fn in_order<'a>(
    roles: impl Iterator<Item = &'a Arc<RoleRules>>,
    names: Names<'a>,
) -> impl Iterator<Item = (&'a Name, &'a Rule)> {
    let roles = SmallVec::<[_; 4]>::from_iter(roles);
    let denials =
        roles.clone().into_iter().flat_map(|it| it.denials.iter().map(|rule| (&it.name, rule)));
    let grants = roles.into_iter().flat_map(|it| it.grants.iter().map(|rule| (&it.name, rule)));
    denials.chain(grants.filter(move |(_, rule)| rule.suits(names)))
}

/// What [`in_order`] comes to, in one pass over the roles.
#[inline]
pub(super) fn allow<'a>(
    roles: impl Iterator<Item = &'a Arc<RoleRules>>,
    names: Names<'_>,
    (access, topic): (Access, &str),
) -> bool {
    let grants =
        |rule: &Rule| rule.concerns(access) && rule.covers(topic, names) && rule.suits(names);
    let mut is_granted = false;
    for role in roles {
        if role.denials.iter().any(|rule| rule.covers(topic, names)) {
            return false;
        }
        is_granted = is_granted || role.grants.iter().any(grants);
    }
    is_granted
}

impl UserRules {
    fn names(&self) -> Names<'_> {
        Names { client_id: &self.client_id, user: self.user.as_deref() }
    }
}

impl TopicRules for UserRules {
    fn allow(&self, access: Access, topic: &str) -> bool {
        allow(self.roles.iter(), self.names(), (access, topic))
    }

    fn allow_some_of(&self, pattern: &str) -> bool {
        let rules = in_order(self.roles.iter(), self.names()).map(|(_, rule)| rule);
        first_to_allow(rules, self.names(), pattern).is_some()
    }
}
