//! What the catalog keeps of the changes to users that it has no room for.
//!
//! A session that is older than such a change may belong to a user who has got other roles. Its
//! queue must take all that those could grant, and should take little more. So users are put into
//! classes, and each class keeps the roles that its forgotten users have ended up with.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{Name, Standing};

const ROLES_PER_CLASS: usize = 16;

/// The tenant of its users, and a hash of their names. So no tenant casts doubt on another.
pub(crate) type Class = (Option<Name>, u8);

/// The order of its fields is part of the stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Forgotten {
    /// Each with the last version at which a user that has it got other roles.
    roles: BTreeMap<Name, u64>,
    /// The last such version of the roles that there was no room for.
    others: u64,
}

pub(super) fn class_of(tenant: Option<Name>, user: &str) -> Class {
    (tenant, xxh3_64(user.as_bytes()) as u8)
}

impl Forgotten {
    pub(super) fn add(&mut self, standing: &Standing, rights_version: u64) {
        for role in standing.roles.iter() {
            let version = self.roles.entry(role.clone()).or_default();
            *version = rights_version.max(*version);
        }
        while self.roles.len() > ROLES_PER_CLASS
            && let Some(&oldest) = self.roles.values().min()
        {
            self.roles.retain(|_, version| *version > oldest);
            self.others = self.others.max(oldest);
        }
    }

    /// The roles that a user may have now, if they have changed after `as_of`. `None` if any.
    pub(super) fn roles_since(&self, as_of: u64) -> Option<impl Iterator<Item = &Name>> {
        let later = self.roles.iter().filter(move |(_, version)| **version > as_of);
        (self.others <= as_of).then_some(later.map(|(role, _)| role))
    }
}
