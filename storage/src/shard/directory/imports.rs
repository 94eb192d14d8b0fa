//! Adds many users and roles, all or none.
//!
//! Their rows are checked and staged under keys of their own. One command then commits the import,
//! and `Tick`s merge the rows into the directory, whatever happens to the caller or the leader.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::orders::Halt;
use super::records::Records;
use super::trail::Deed;
use super::{DirectoryContext, keys, rules};
use crate::directory::RefusalKind::{Conflict, Invalid};
use crate::directory::{
    Actor, CatalogChange, Change, Effect, ImportId, ImportStep, Name, Row, User,
};
use crate::disk::{Family, Scan, key_after};
use crate::error::StoreError;
use crate::format::{decode, encode};
use crate::shard::tables::Tables;
use crate::time::Timestamp;

/// An import whose caller has gone is discarded after this.
const STEP_TIMEOUT: Duration = Duration::from_secs(60);

/// A `Tick` merges this many rows in about 2 ms.
const ROWS_PER_TICK: usize = 256;

/// How many imports the operator, or one tenant, may have at once. That leaves room for a new
/// attempt beside one that is waiting to be discarded.
const IMPORTS_PER_ACTOR: usize = 4;

const GIVEN_UP: &str = "the import has been given up, since one of its users or roles has been \
                        changed meanwhile, or no rows have come for a minute";

/// What an order or a row changes.
pub(super) enum Subject {
    User(Name),
    Role(Name),
}

#[derive(Default)]
pub(super) struct Imports(pub(super) BTreeMap<ImportId, Import>);

/// The order of fields and variants is part of the stored format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Import {
    /// That of the token which has begun it.
    tenant: Option<Name>,
    replaces: bool,
    /// The version of the catalog at which it has begun.
    as_of: u64,
    /// The rows that are staged.
    users: Staged,
    roles: Staged,
    /// By how much those roles weigh more than the ones that they replace.
    role_bytes: u64,
    phase: Phase,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Staged {
    all: u64,
    new: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum Phase {
    /// Until when the next step may come.
    Staging(Timestamp),
    /// With the first key that has not been read. A scan from the start would have to pass over all
    /// that it has deleted.
    Merging(Vec<u8>),
    Discarding(Vec<u8>),
}

impl Imports {
    #[inline]
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        let deadline = |import: &Import| match import.phase {
            Phase::Staging(deadline) => deadline,
            Phase::Merging(_) | Phase::Discarding(_) => Timestamp::default(),
        };
        self.0.values().map(deadline).min()
    }

    /// Only a commit is a deed.
    pub(super) fn take_step(
        &mut self,
        id: ImportId,
        step: ImportStep,
        actor: &Actor,
        records: &mut Records,
        cx: &mut DirectoryContext<'_>,
    ) -> Result<Option<Deed>, Halt> {
        let (phase, first_key) =
            (Phase::Staging(cx.now.after(STEP_TIMEOUT)), keys::staged_range(id).0);
        if let (ImportStep::Begin { replaces }, None) = (&step, self.0.get(&id)) {
            let running = self.0.values().filter(|it| it.tenant == actor.tenant).count();
            rules::check_room(running, IMPORTS_PER_ACTOR, "imports at once")?;
            let (tenant, users, roles) =
                (actor.tenant.clone(), Staged::default(), Staged::default());
            self.0.insert(
                id,
                Import {
                    tenant,
                    replaces: *replaces,
                    as_of: records.catalog.version(),
                    users,
                    roles,
                    role_bytes: 0,
                    phase,
                },
            );
            return Ok(None);
        }
        let is_open =
            |it: &Import| matches!(it.phase, Phase::Staging(_)) && it.tenant == actor.tenant;
        let (unmerged, found) = (self.unmerged_users(actor), self.0.get(&id).cloned());
        let mut import = found.filter(is_open).ok_or_else(|| Conflict.because(GIVEN_UP))?;
        // Unless the step succeeds.
        self.0.insert(id, Import { phase: Phase::Discarding(first_key.clone()), ..import.clone() });
        let deed = match step {
            ImportStep::Begin { .. } | ImportStep::Abort => return Ok(None),
            ImportStep::Stage(rows) => {
                for (number, row) in rows {
                    let subject = Subject::of_row(&row);
                    self.merge_ahead(&subject, records, cx)?;
                    import
                        .stage(id, row, actor, records, cx.tables)
                        .map_err(|it| it.in_row(number))?;
                    self.abort_holders(&subject, cx.tables)?;
                }
                import.phase = phase;
                None
            }
            ImportStep::Commit(rows) if rows != import.users.all + import.roles.all => {
                return Err(Conflict
                    .because("some rows of the import have not been stored")
                    .into());
            }
            ImportStep::Commit(_) => {
                // Other users may have been added since these were staged.
                if let Some(before_last) = import.users.new.checked_sub(1) {
                    rules::check_user_quota(records, actor, unmerged + before_last)?;
                }
                import.phase = Phase::Merging(first_key);
                Some(import.deed())
            }
        };
        self.0.insert(id, import);
        Ok(deed)
    }

    /// Whether a committed import may still add to `tenant`.
    pub(super) fn may_add_to(&self, tenant: &Name) -> bool {
        let mut merging = self.0.values().filter(|it| matches!(it.phase, Phase::Merging(_)));
        merging.any(|import| import.tenant.as_ref().is_none_or(|own| own == tenant))
    }

    /// No fewer than the new users that the committed imports of `actor` have yet to add.
    fn unmerged_users(&self, actor: &Actor) -> u64 {
        let is_merging = |it: &&Import| matches!(it.phase, Phase::Merging(_));
        let own = self.0.values().filter(is_merging).filter(|it| it.tenant == actor.tenant);
        own.map(|import| import.users.new).sum()
    }

    /// Does the next slice of the first import that has one.
    pub(super) fn advance(
        &mut self,
        records: &mut Records,
        cx: &mut DirectoryContext<'_>,
    ) -> Result<(), StoreError> {
        for (id, import) in &mut self.0 {
            if matches!(import.phase, Phase::Staging(deadline) if deadline <= cx.now) {
                import.phase = Phase::Discarding(keys::staged_range(*id).0);
            }
        }
        let next = self.0.iter_mut().find_map(|(id, import)| match &mut import.phase {
            Phase::Staging(_) => None,
            Phase::Merging(from) => Some((*id, from, true)),
            Phase::Discarding(from) => Some((*id, from, false)),
        });
        let Some((id, from, is_merging)) = next else { return Ok(()) };
        let mut rows = Vec::new();
        cx.tables.scan(Family::Directory, from, &keys::staged_range(id).1, |key, value| {
            rows.push((key.to_vec(), decode::<Row>(Family::Directory, value)?));
            Ok(if rows.len() < ROWS_PER_TICK { Scan::Next } else { Scan::Stop })
        })?;
        match rows.get(ROWS_PER_TICK - 1) {
            Some((last, _)) => *from = key_after(last),
            None => _ = self.0.remove(&id),
        }
        for (key, row) in rows {
            cx.tables.delete(Family::Directory, key);
            if is_merging {
                merge(row, records, cx)?;
            }
        }
        Ok(())
    }

    /// An order comes after the imports that are committed, so the row that it concerns is merged
    /// first. Otherwise a user that has been deleted could come back.
    pub(super) fn merge_ahead(
        &self,
        subject: &Subject,
        records: &mut Records,
        cx: &mut DirectoryContext<'_>,
    ) -> Result<(), StoreError> {
        for (id, _) in self.0.iter().filter(|(_, it)| matches!(it.phase, Phase::Merging(_))) {
            let key = subject.key(*id);
            if let Some(row) = cx.tables.load(Family::Directory, &key)? {
                cx.tables.delete(Family::Directory, key);
                merge(row, records, cx)?;
            }
        }
        Ok(())
    }

    /// A staged row has been checked against what has now changed. Merging it could undo a
    /// revocation, or take a user from another tenant.
    pub(super) fn abort_holders(
        &mut self,
        subject: &Subject,
        tables: &Tables,
    ) -> Result<(), StoreError> {
        for (id, import) in
            self.0.iter_mut().filter(|(_, it)| matches!(it.phase, Phase::Staging(_)))
        {
            if tables.get(Family::Directory, &subject.key(*id))?.is_some() {
                import.phase = Phase::Discarding(keys::staged_range(*id).0);
            }
        }
        Ok(())
    }
}

impl Subject {
    pub(super) fn of(change: &Change) -> Option<Self> {
        match change {
            Change::PutUser(name, ..) | Change::DeleteUser(name) => Some(Self::User(name.clone())),
            Change::PutRole(name, _) | Change::DeleteRole(name) => Some(Self::Role(name.clone())),
            _ => None,
        }
    }

    fn of_row(row: &Row) -> Self {
        match row {
            Row::User(name, _) => Self::User(name.clone()),
            Row::Role(name, _) => Self::Role(name.clone()),
        }
    }

    fn key(&self, import: ImportId) -> Vec<u8> {
        match self {
            Self::User(name) => keys::staged_user(import, name),
            Self::Role(name) => keys::staged_role(import, name),
        }
    }
}

impl Import {
    fn stage(
        &mut self,
        id: ImportId,
        mut row: Row,
        actor: &Actor,
        records: &Records,
        tables: &mut Tables,
    ) -> Result<(), Halt> {
        let key = Subject::of_row(&row).key(id);
        let (what, name, exists, staged) = match &mut row {
            Row::Role(name, role) => {
                let pending = (self.roles.new as usize, self.role_bytes as usize);
                rules::check_role(records, actor, (name, role), pending)?;
                let old = records.catalog.roles().get(name).map(|it| it.weight());
                self.role_bytes += role.weight().saturating_sub(old.unwrap_or(0)) as u64;
                ("role", &*name, old.is_some(), &mut self.roles)
            }
            Row::User(name, user) => {
                let exists = self.check_user(id, (name, user), actor, records, tables)?;
                ("user", &*name, exists, &mut self.users)
            }
        };
        if tables.get(Family::Directory, &key)?.is_some() {
            return Err(Invalid.because(format!("the {what} {name:?} is there twice")).into());
        }
        if exists && !self.replaces {
            let cause = format!("the {what} {name:?} exists already, and `replace` is not set");
            return Err(Conflict.because(cause).into());
        }
        *staged = Staged { all: staged.all + 1, new: staged.new + u64::from(!exists) };
        tables.put(Family::Directory, key, encode(&row));
        Ok(())
    }

    /// Returns whether the user exists.
    fn check_user(
        &self,
        id: ImportId,
        (name, user): (&str, &mut User),
        actor: &Actor,
        records: &Records,
        tables: &Tables,
    ) -> Result<bool, Halt> {
        let old = Records::user(name, tables)?;
        rules::check_name(actor, name, old.as_ref().map(|it| it.tenant.as_ref()))?;
        // The row may hold what the caller has read of the user before that change.
        if self.replaces && records.catalog.change_since(name, self.as_of).is_some() {
            return Err(Conflict
                .because(format!("the user {name:?} has been changed meanwhile"))
                .into());
        }
        user.tenant = user.tenant.take().or_else(|| old.as_ref()?.tenant.clone());
        (user.roles, user.previous_password) = (rules::distinct(&user.roles), None);
        rules::confine(actor, &mut user.tenant)?;
        for given in rules::given_roles(old.as_ref(), user) {
            let staged = match self.roles.all {
                0 => None,
                _ => tables.load(Family::Directory, &keys::staged_role(id, given))?,
            };
            let role = match &staged {
                Some(Row::Role(_, role)) => Some(role),
                _ => records.catalog.roles().get(given).map(|it| &**it),
            };
            rules::check_given(actor, user, (given, role))?;
        }
        if old.is_none() {
            rules::check_user_quota(records, actor, self.users.new)?;
        }
        Ok(old.is_some())
    }

    fn deed(&self) -> Deed {
        let count = |Staged { all, new }| format!("{new} new, {} replaced", all - new);
        Deed {
            effect: Effect::Created,
            tenant: self.tenant.clone(),
            action: "user.import".into(),
            target: format!("{} users", self.users.all),
            detail: format!("users: {}; roles: {}", count(self.users), count(self.roles)),
        }
    }
}

fn merge(row: Row, records: &mut Records, cx: &mut DirectoryContext<'_>) -> Result<(), StoreError> {
    match row {
        Row::Role(name, role) => {
            records.change(CatalogChange::Role(name, Some(Arc::new(role))), cx)
        }
        Row::User(name, mut user) => {
            let old = Records::user(&name, cx.tables)?;
            let is_kept = |old: &&User| user.password.is_none() || user.password == old.password;
            if let Some(old) = old.as_ref().filter(is_kept) {
                user.password.clone_from(&old.password);
                user.previous_password.clone_from(&old.previous_password);
            }
            records.set_user(&name, (old.as_ref(), Some(&user)), cx);
        }
    }
    Ok(())
}
