//! A node's copy of the directory's [`Catalog`].

use std::ops::Deref;
use std::sync::{Arc, PoisonError};

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard};
use foldhash::{HashMap, HashSet};
use keelmq_protocol::Access;
use keelmq_storage::directory::{Catalog, CatalogChange, CatalogUpdate, Name, UserChange};

use super::roles::{self, RoleRules};
use super::rule::Names;

/// Lanes read it for each message that they queue, so readers share no lock with each other.
#[derive(Default)]
pub struct NodeCatalog(ShardedLock<CatalogView>);

/// The catalog, with its roles ready for use.
#[derive(Default)]
pub struct CatalogView {
    catalog: Catalog,
    rules: HashMap<Name, Arc<RoleRules>>,
}

/// What a change of the catalog means for the workers.
#[derive(Default)]
pub(crate) struct Review {
    /// They come with the mail, since the catalog may have forgotten them by the time it is read.
    pub(crate) users: Vec<(Name, UserChange)>,
    /// Those whose quotas may have changed.
    pub(crate) tenants: Vec<Name>,
    pub(crate) roles: HashSet<Name>,
    /// A ban has begun or the whole catalog is new, which may concern any client.
    pub(crate) is_general: bool,
    /// The node has missed changes to users that the catalog has forgotten.
    pub(crate) has_gap: bool,
}

impl NodeCatalog {
    /// Do not hold it across a wait.
    #[inline]
    pub fn read(&self) -> ShardedLockReadGuard<'_, CatalogView> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Only one thread calls this.
    pub(crate) fn update(&self, update: CatalogUpdate) -> Review {
        let write = || self.0.write().unwrap_or_else(PoisonError::into_inner);
        match update {
            CatalogUpdate::Changes(changes) => {
                let (mut view, mut review) = (write(), Review::default());
                changes.into_iter().for_each(|change| view.apply(change, &mut review));
                review
            }
            CatalogUpdate::Whole(catalog) => {
                let view = CatalogView::of(*catalog);
                let review = view.review_since(&self.read());
                let _old = std::mem::replace(&mut *write(), view);
                review
            }
        }
    }
}

impl CatalogView {
    fn of(catalog: Catalog) -> Self {
        let rules = catalog.roles().iter().map(|(name, role)| {
            (name.clone(), Arc::new(RoleRules::new(name.clone(), role.clone())))
        });
        Self { rules: rules.collect(), catalog }
    }

    /// Those of the `roles` that exist, and count in `tenant`.
    #[inline]
    pub fn rules_of<'a>(
        &'a self,
        roles: &'a [Name],
        tenant: Option<&'a str>,
    ) -> impl Iterator<Item = &'a Arc<RoleRules>> {
        roles.iter().filter_map(|name| self.rules.get(name)).filter(move |it| it.role.suits(tenant))
    }

    /// Judges a stored session by the roles that its user has had at the version `as_of`, and by what
    /// has become of the user since.
    ///
    /// If that is unknown, the session's queue takes what the user may have got a right to. Nothing is
    /// lost that way, and nothing leaks: the session's connection has the user's present roles, and
    /// judges each message again.
    #[inline]
    pub(super) fn allows(
        &self,
        (tenant, client_id, user): (Option<&str>, &str, &str),
        (as_of, roles): (u64, &[Name]),
        (access, topic): (Access, &str),
    ) -> bool {
        let names = Names { client_id, user: Some(user) };
        let is_unknown = as_of > self.version() || !self.remembers_rights_since(as_of);
        let roles = match self.change_since(user, as_of).map(|change| &change.standing) {
            None if is_unknown && access == Access::Read => {
                let Some(possible) = self.possible_roles((tenant, user), as_of) else {
                    return true;
                };
                let mut each = [roles].into_iter().chain(possible.chunks(1));
                return each
                    .any(|it| roles::allow(self.rules_of(it, tenant), names, (access, topic)));
            }
            None => roles,
            Some(None) => return false,
            // The queue of a user who is disabled goes on filling.
            Some(Some(it)) if it.is_disabled && access == Access::Write => return false,
            Some(Some(it)) if it.tenant.is_some() && it.tenant.as_deref() != tenant => {
                return false;
            }
            Some(Some(it)) => &it.roles,
        };
        roles::allow(self.rules_of(roles, tenant), names, (access, topic))
    }

    fn apply(&mut self, change: CatalogChange, review: &mut Review) {
        match &change {
            CatalogChange::Role(name, role) => {
                let rules = role.clone().map(|role| Arc::new(RoleRules::new(name.clone(), role)));
                self.rules.remove(name);
                self.rules.extend(rules.map(|rules| (name.clone(), rules)));
                review.roles.insert(name.clone());
            }
            CatalogChange::Tenant(name, _) => review.tenants.push(name.clone()),
            CatalogChange::Ban(.., ban) => review.is_general |= ban.is_some(),
            CatalogChange::User(name, change) => review.users.push((name.clone(), change.clone())),
        }
        self.catalog.apply(change);
    }

    /// For workers that have known the catalog `old`.
    fn review_since(&self, old: &Catalog) -> Review {
        let users = self.changes_since(old.version());
        Review {
            users: users.map(|(name, change)| (name.clone(), change.clone())).collect(),
            tenants: self.tenants().keys().chain(old.tenants().keys()).cloned().collect(),
            roles: HashSet::default(),
            is_general: true,
            has_gap: !self.remembers_since(old.version()),
        }
    }
}

impl Deref for CatalogView {
    type Target = Catalog;

    #[inline]
    fn deref(&self) -> &Catalog {
        &self.catalog
    }
}
