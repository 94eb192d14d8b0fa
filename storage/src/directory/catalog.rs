//! The part of the directory that every node keeps in memory: roles, tenants, bans, and the latest
//! changes to users.
//!
//! A login copies its user's roles, together with the catalog's version. The session stores that copy.
//! The latest changes then say what has become of it, so no node has to read a user from disk in order
//! to judge a message.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::changed_users::{ChangedUsers, UserChange};
use super::forgotten::{Class, Forgotten, class_of};
use super::{Ban, BanKind, Name, Role, Tenant};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    pub(crate) marks: Marks,
    roles: BTreeMap<Name, Arc<Role>>,
    tenants: BTreeMap<Name, Tenant>,
    /// By [`BanKind`].
    bans: [BTreeMap<Name, Ban>; BanKind::ALL.len()],
    /// The values of the bans of addresses, after the length of their prefix.
    ranges: BTreeSet<(u8, IpAddr)>,
    changed_users: ChangedUsers,
    pub(crate) forgotten: BTreeMap<Class, Forgotten>,
}

/// Versions of the catalog.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Marks {
    /// It counts the changes.
    pub(crate) version: u64,
    /// The last change to a user that is no longer kept, and the last such change of rights.
    forgotten: u64,
    rights_forgotten: u64,
    /// Before this, any user may have got any role.
    repaired: u64,
}

/// Each makes the next version. `None` removes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CatalogChange {
    Role(Name, Option<Arc<Role>>),
    Tenant(Name, Option<Tenant>),
    Ban(BanKind, Name, Option<Ban>),
    User(Name, UserChange),
}

/// What brings a node's catalog up to date.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CatalogUpdate {
    /// Those that follow the version which the node has.
    Changes(Vec<CatalogChange>),
    Whole(Box<Catalog>),
}

impl Catalog {
    pub fn version(&self) -> u64 {
        self.marks.version
    }

    pub fn roles(&self) -> &BTreeMap<Name, Arc<Role>> {
        &self.roles
    }

    pub fn tenants(&self) -> &BTreeMap<Name, Tenant> {
        &self.tenants
    }

    pub fn bans(&self, kind: BanKind) -> &BTreeMap<Name, Ban> {
        &self.bans[kind as usize]
    }

    /// Looks once for each length of prefix that a ban has.
    pub fn bans_address(&self, address: IpAddr) -> bool {
        let (address, lowest) = (address.to_canonical(), IpAddr::from([0; 4]));
        let next_length = |from: u8| self.ranges.range((from, lowest)..).next().map(|it| it.0);
        std::iter::successors(next_length(0), |length| next_length(length + 1)).any(|length| {
            IpNet::new(address, length)
                .is_ok_and(|it| self.ranges.contains(&(length, it.network())))
        })
    }

    /// The latest change to `user`, if it has come after the version `as_of`.
    pub fn change_since(&self, user: &str, as_of: u64) -> Option<&UserChange> {
        self.changed_users.by_name().get(user).filter(|change| change.version > as_of)
    }

    /// The same for all users.
    pub fn changes_since(&self, as_of: u64) -> impl Iterator<Item = (&Name, &UserChange)> {
        self.changed_users.by_name().iter().filter(move |(_, change)| change.version > as_of)
    }

    /// Whether [`Self::change_since`] knows of every change after `as_of`.
    pub fn remembers_since(&self, as_of: u64) -> bool {
        self.marks.forgotten <= as_of
    }

    /// The same for the changes of roles and tenants.
    pub fn remembers_rights_since(&self, as_of: u64) -> bool {
        self.marks.rights_forgotten <= as_of
    }

    /// The roles that `user` may have got after `as_of`, by a change that has been forgotten. `None` if
    /// it may have got any. `tenant` is that of its session.
    pub fn possible_roles(
        &self,
        (tenant, user): (Option<&str>, &str),
        as_of: u64,
    ) -> Option<Vec<Name>> {
        let mut roles = Vec::new();
        for tenant in [None].into_iter().chain(tenant.map(|it| Some(it.into()))) {
            if let Some(class) = self.forgotten.get(&class_of(tenant, user)) {
                roles.extend(class.roles_since(as_of)?.cloned());
            }
        }
        (self.marks.repaired..=self.version()).contains(&as_of).then_some(roles)
    }

    /// Returns the users whose changes have been forgotten to make room, each with the class that
    /// has changed by that.
    pub fn apply(&mut self, change: CatalogChange) -> Vec<(Name, Option<Class>)> {
        self.marks.version += 1;
        self.insert(change);
        std::iter::from_fn(|| self.make_room()).collect()
    }

    fn make_room(&mut self) -> Option<(Name, Option<Class>)> {
        let (user, change) = self.changed_users.make_room()?;
        self.marks.forgotten = self.marks.forgotten.max(change.version);
        let class = change.standing.filter(|_| change.rights_version > 0).map(|standing| {
            let class = class_of(standing.tenant.clone(), &user);
            self.forgotten.entry(class.clone()).or_default().add(&standing, change.rights_version);
            self.marks.rights_forgotten = self.marks.rights_forgotten.max(change.rights_version);
            class
        });
        Some((user, class))
    }

    /// Takes a stored record back in, without making a version.
    pub(crate) fn insert(&mut self, change: CatalogChange) {
        match change {
            CatalogChange::Role(name, role) => set(&mut self.roles, name, role),
            CatalogChange::Tenant(name, tenant) => set(&mut self.tenants, name, tenant),
            CatalogChange::Ban(kind, value, ban) => {
                if let (BanKind::Address, Ok(range)) = (kind, value.parse::<IpNet>()) {
                    let range = (range.prefix_len(), range.network());
                    self.ranges.remove(&range);
                    self.ranges.extend(ban.is_some().then_some(range));
                }
                set(&mut self.bans[kind as usize], value, ban);
            }
            CatalogChange::User(name, change) => self.changed_users.insert(name, change),
        }
    }

    /// How many roles, tenants and bans it has.
    pub(crate) fn records(&self) -> u64 {
        (self.roles.len() + self.tenants.len() + self.ban_count()) as u64
    }

    /// How many records it has of changes to users.
    pub(crate) fn changed_users(&self) -> u64 {
        (self.changed_users.by_name().len() + self.forgotten.len()) as u64
    }

    pub fn ban_count(&self) -> usize {
        self.bans.iter().map(BTreeMap::len).sum()
    }

    /// After a repair, when any change to a user may be missing. Stored sessions may even know of a
    /// later version than the last that is left, so this makes one that none can have reached.
    pub(crate) fn forget_all(&mut self) {
        const LEAP: u64 = 1 << 40;
        let version = self.marks.version + LEAP;
        self.marks =
            Marks { version, forgotten: version, rights_forgotten: version, repaired: version };
    }
}

fn set<T>(map: &mut BTreeMap<Name, T>, name: Name, value: Option<T>) {
    match value {
        Some(value) => map.insert(name, value),
        None => map.remove(&name),
    };
}
