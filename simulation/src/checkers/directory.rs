//! The states that the directory has gone through, and in which of them it can have been at a time.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::{Access, matches};
use keelmq_storage::directory::{BanKind, Change, Name, Role, UserEdit};

use crate::history::{Credentials, DeviceHistory, Moment, Ordered};

pub(super) struct Timeline<'a> {
    /// Those that took effect, in that order.
    orders: Vec<&'a Ordered>,
    /// The empty directory, and the state after each order.
    states: Vec<State<'a>>,
}

/// States that follow each other.
///
/// A node reads a user from the directory, and roles and bans from its own catalog. So while changes
/// are unanswered, it may join the user of one state with the roles or the bans of another.
#[derive(Clone, Copy)]
pub(super) struct Window<'a>(&'a [State<'a>]);

#[derive(Clone, Default)]
struct State<'a> {
    users: BTreeMap<&'a str, Account<'a>>,
    roles: BTreeMap<&'a str, &'a Role>,
    bans: BTreeSet<(BanKind, &'a str)>,
}

#[derive(Clone, Copy, Default)]
struct Account<'a> {
    password: Option<&'a str>,
    previous_password: Option<&'a str>,
    roles: &'a [Name],
    is_disabled: bool,
}

impl<'a> Timeline<'a> {
    pub(super) fn of(devices: &'a DeviceHistory) -> Self {
        let orders = Vec::from_iter(devices.applied.iter().map(|order| &devices.orders[*order]));
        let mut states = vec![State::default()];
        for order in &orders {
            let next = states[states.len() - 1].after(&order.change);
            states.push(next);
        }
        Self { orders, states }
    }

    /// From the last change that was answered before `from`, to the last that was ordered by `to`.
    pub(super) fn between(&self, from: Moment, to: Moment) -> Window<'_> {
        let is_answered = |it: &&Ordered| it.answer.as_ref().is_some_and(|(at, _)| *at < from);
        let first = self.orders.iter().rposition(is_answered).map_or(0, |at| at + 1);
        let last = self.orders.iter().take_while(|it| it.sent < to).count();
        Window(&self.states[first..=last.max(first)])
    }
}

impl Window<'_> {
    pub(super) fn may_admit(self, who: &Credentials) -> bool {
        self.0.iter().any(|it| it.knows(who)) && self.0.iter().any(|it| !it.bans(who))
    }

    pub(super) fn must_admit(self, who: &Credentials) -> bool {
        self.0.iter().all(|it| it.knows(who) && !it.bans(who))
    }

    pub(super) fn may_allow(self, who: &Credentials, request: (Access, &str)) -> bool {
        let allows =
            |users: &State| self.0.iter().any(|it| it.grants(users.roles_of(who), request));
        self.may_admit(who) && self.0.iter().any(allows)
    }

    pub(super) fn must_allow(self, who: &Credentials, request: (Access, &str)) -> bool {
        let allows =
            |users: &State| self.0.iter().all(|it| it.grants(users.roles_of(who), request));
        self.must_admit(who) && self.0.iter().all(allows)
    }

    /// Whether each state on its own gives the right. A move to another role then changes nothing.
    pub(super) fn always_grants(self, who: &Credentials, request: (Access, &str)) -> bool {
        self.0.iter().all(|it| it.grants(it.roles_of(who), request))
    }
}

impl<'a> State<'a> {
    fn after(&self, change: &'a Change) -> Self {
        let mut next = self.clone();
        match change {
            Change::PutUser(name, _, edit) => next.users.entry(name).or_default().edit(edit),
            Change::DeleteUser(name) => _ = next.users.remove(&**name),
            Change::PutRole(name, role) => _ = next.roles.insert(name, role),
            Change::DeleteRole(name) => _ = next.roles.remove(&**name),
            Change::PutBan(kind, value, ..) => _ = next.bans.insert((*kind, value)),
            Change::DeleteBan(kind, value) => _ = next.bans.remove(&(*kind, &**value)),
            other => panic!("no random run orders {other:?}"),
        }
        next
    }

    fn knows(&self, who: &Credentials) -> bool {
        self.users.get(&*who.user).is_some_and(|it| {
            !it.is_disabled && [it.password, it.previous_password].contains(&Some(&*who.password))
        })
    }

    fn bans(&self, who: &Credentials) -> bool {
        let prefix = who.tenant().map_or(String::new(), |tenant| format!("$tenant/{tenant}/"));
        self.bans.iter().any(|(kind, value)| {
            let name = if *kind == BanKind::User { &who.user } else { &who.client_id };
            value.strip_prefix(&prefix).unwrap_or(value) == name
        })
    }

    fn roles_of(&self, who: &Credentials) -> &'a [Name] {
        self.users.get(&*who.user).map_or(&[], |it| it.roles)
    }

    fn grants(&self, roles: &[Name], (access, topic): (Access, &str)) -> bool {
        roles.iter().filter_map(|name| self.roles.get(&**name)).any(|role| {
            let filters = if access == Access::Read { &role.subscribe } else { &role.publish };
            filters.iter().any(|filter| matches(filter, topic))
        })
    }
}

impl<'a> Account<'a> {
    fn edit(&mut self, edit: &'a UserEdit) {
        if let Some(new) = edit.password.as_ref().filter(|it| Some(&*it.hash) != self.password) {
            let previous = self.password.replace(&new.hash);
            self.previous_password = previous.filter(|_| !new.overlap.is_zero());
        }
        self.previous_password.take_if(|_| edit.ends_overlap);
        self.roles = edit.roles.as_deref().unwrap_or(self.roles);
        self.is_disabled = edit.is_disabled.unwrap_or(self.is_disabled);
    }
}
