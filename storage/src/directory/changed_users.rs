//! The latest change to each user, for as many users as there is room for.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Name, Standing};

/// That is 32,768 users, unless they have very many roles or very long names.
const MAX_WEIGHT: usize = 16 << 20;
const MIN_CHANGE_WEIGHT: usize = 512;

/// The latest change to a user. Making a new one is no change, since it concerns no login.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserChange {
    pub version: u64,
    /// The version at which its roles or its tenant last changed, or 0.
    pub(crate) rights_version: u64,
    /// `None` if it is deleted.
    pub standing: Option<Standing>,
    /// The one that it is in, or was in until it was deleted.
    pub(crate) tenant: Option<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ChangedUsers {
    by_name: BTreeMap<Name, UserChange>,
    by_tenant: BTreeMap<(Option<Name>, u64), Name>,
    /// What the changes of each tenant weigh, the same by weight, and the sum.
    weights: BTreeMap<Option<Name>, usize>,
    by_weight: BTreeSet<(usize, Option<Name>)>,
    weight: usize,
}

impl ChangedUsers {
    pub(super) fn by_name(&self) -> &BTreeMap<Name, UserChange> {
        &self.by_name
    }

    pub(super) fn insert(&mut self, user: Name, change: UserChange) {
        self.remove(&user);
        self.weigh(&user, &change, 1);
        self.by_tenant.insert((change.tenant.clone(), change.version), user.clone());
        self.by_name.insert(user, change);
    }

    /// If it is too full, takes out the oldest change of the tenant that has the most. So a busy
    /// tenant does not push out the revocations of a quiet one.
    pub(super) fn make_room(&mut self) -> Option<(Name, UserChange)> {
        let (_, tenant) = self.by_weight.last().filter(|_| self.weight > MAX_WEIGHT)?;
        let user = self.by_tenant.range((tenant.clone(), 0)..).next()?.1.clone();
        self.remove(&user).map(|change| (user, change))
    }

    fn remove(&mut self, user: &str) -> Option<UserChange> {
        let change = self.by_name.remove(user)?;
        self.by_tenant.remove(&(change.tenant.clone(), change.version));
        self.weigh(user, &change, -1);
        Some(change)
    }

    fn weigh(&mut self, user: &str, UserChange { standing, tenant, .. }: &UserChange, sign: isize) {
        let names = standing.iter().flat_map(|it| it.roles.iter().chain(&it.client_id));
        let bytes = user.len() + names.map(|it| it.len() + 2 * size_of::<Name>()).sum::<usize>();
        let difference = sign * bytes.max(MIN_CHANGE_WEIGHT) as isize;
        let old = self.weights.remove(tenant).unwrap_or(0);
        self.by_weight.remove(&(old, tenant.clone()));
        let new = old.saturating_add_signed(difference);
        if new > 0 {
            self.weights.insert(tenant.clone(), new);
            self.by_weight.insert((new, tenant.clone()));
        }
        self.weight = self.weight.saturating_add_signed(difference);
    }
}
