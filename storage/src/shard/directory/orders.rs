//! Carries out an order, and says in the audit trail what it has done.

use std::sync::Arc;
use std::time::Duration;

use super::imports::Subject;
use super::records::Records;
use super::rules::{self, MAX_BANS, MAX_TENANTS};
use super::trail::{Deed, describe_quotas, describe_role, describe_user};
use super::{Directory, DirectoryContext};
use crate::directory::RefusalKind::{Conflict, NotFound};
use crate::directory::{
    Actor, Ban, BanKind, CatalogChange, Change, Effect, Expect, Name, NewPassword, Order, Outcome,
    Refusal, Role, Tenant, User, UserEdit,
};
use crate::error::StoreError;
use crate::time::Timestamp;

/// Why an order has got no further.
pub(super) enum Halt {
    Refused(Refusal),
    Failed(StoreError),
}

pub(super) fn carry_out(
    directory: &mut Directory,
    Order { actor, date, change, .. }: Order,
    cx: &mut DirectoryContext<'_>,
) -> Result<Outcome, StoreError> {
    let Directory { records, imports, trail, .. } = directory;
    if let Err(refusal) = rules::check_token(records, &actor) {
        return Ok(Err(refusal));
    }
    let subject = Subject::of(&change);
    subject.iter().try_for_each(|it| imports.merge_ahead(it, records, cx))?;
    let done = match change {
        Change::PutUser(name, expect, edit) => put_user(records, &actor, name, expect, edit, cx),
        Change::DeleteUser(name) => delete_user(records, &actor, name, cx),
        Change::PutRole(name, role) => put_role(records, &actor, name, role, cx),
        Change::DeleteRole(name) => delete_role(records, &actor, name, cx),
        Change::PutTenant(name, quotas) => {
            let detail = describe_quotas(quotas);
            edit_tenant(records, &actor, name, detail, |it| it.quotas = quotas, cx)
        }
        Change::SetTenantToken(name, token) => {
            let detail = if token.is_some() { "a new token" } else { "no token" }.into();
            edit_tenant(records, &actor, name, detail, |it| it.token = token, cx)
        }
        Change::DeleteTenant(name) if imports.may_add_to(&name) => Err(Conflict
            .because("an import is still adding users; try again when it has ended")
            .into()),
        Change::DeleteTenant(name) => delete_tenant(records, &actor, name, cx),
        Change::PutBan(kind, value, time, reason) => {
            put_ban(records, &actor, (kind, value), (time, reason), cx)
        }
        Change::DeleteBan(kind, value) => delete_ban(records, &actor, (kind, value), cx),
        Change::Import(id, step) => match imports.take_step(id, step, &actor, records, cx) {
            Ok(None) => return Ok(Ok(Effect::Updated)),
            Ok(Some(deed)) => Ok(deed),
            Err(halt) => Err(halt),
        },
        Change::Record { tenant, action, target, detail } => {
            Ok(Deed { effect: Effect::Updated, tenant, action, target, detail })
        }
    };
    if let (Ok(_), Some(subject)) = (&done, &subject) {
        imports.abort_holders(subject, cx.tables)?;
    }
    match done {
        Ok(deed) => trail.record(actor, date, deed, cx.tables).map(Ok),
        Err(Halt::Refused(refusal)) => Ok(Err(refusal)),
        Err(Halt::Failed(error)) => Err(error),
    }
}

fn put_user(
    records: &mut Records,
    actor: &Actor,
    name: Name,
    expect: Expect,
    edit: UserEdit,
    cx: &mut DirectoryContext<'_>,
) -> Result<Deed, Halt> {
    let old = Records::user(&name, cx.tables)?;
    let is_seen = old.as_ref().is_some_and(|it| rules::sees(actor, it.tenant.as_ref()));
    match expect {
        Expect::Existing if !is_seen => return Err(missing("user", &name)),
        Expect::Nothing if is_seen => {
            return Err(Conflict.because(format!("the user {name:?} exists already")).into());
        }
        _ => rules::check_name(actor, &name, old.as_ref().map(|it| it.tenant.as_ref()))?,
    }
    let mut new = edited(old.clone().unwrap_or_default(), edit, cx.now);
    rules::confine(actor, &mut new.tenant)?;
    for given in rules::given_roles(old.as_ref(), &new) {
        let role = records.catalog.roles().get(given).map(|it| &**it);
        rules::check_given(actor, &new, (given, role))?;
    }
    if old.is_none() {
        rules::check_user_quota(records, actor, 0)?;
    }
    records.set_user(&name, (old.as_ref(), Some(&new)), cx);
    let detail = describe_user(old.as_ref(), &new, cx.now);
    Ok(Deed::of("user", written(old.is_some()), &name, new.tenant, detail))
}

fn edited(mut user: User, edit: UserEdit, now: Timestamp) -> User {
    let UserEdit { password, ends_overlap, tenant, roles, client_id, is_disabled } = edit;
    if let Some(NewPassword { hash, overlap }) = password
        && user.password.as_ref() != Some(&hash)
    {
        let previous = user.password.replace(hash).filter(|_| !overlap.is_zero());
        user.previous_password = previous.map(|hash| (hash, now.after(overlap)));
    }
    User {
        tenant: tenant.unwrap_or(user.tenant),
        roles: roles.map_or(user.roles, |roles| rules::distinct(&roles)),
        client_id: client_id.unwrap_or(user.client_id),
        is_disabled: is_disabled.unwrap_or(user.is_disabled),
        password: user.password,
        previous_password: user.previous_password.filter(|_| !ends_overlap),
    }
}

fn delete_user(
    records: &mut Records,
    actor: &Actor,
    name: Name,
    cx: &mut DirectoryContext<'_>,
) -> Result<Deed, Halt> {
    let old = Records::user(&name, cx.tables)?.filter(|it| rules::sees(actor, it.tenant.as_ref()));
    let old = old.ok_or_else(|| missing("user", &name))?;
    records.set_user(&name, (Some(&old), None), cx);
    Ok(Deed::of("user", Effect::Deleted, &name, old.tenant, String::new()))
}

fn put_role(
    records: &mut Records,
    actor: &Actor,
    name: Name,
    mut role: Role,
    cx: &mut DirectoryContext<'_>,
) -> Result<Deed, Halt> {
    rules::check_role(records, actor, (&name, &mut role), (0, 0))?;
    let effect = written(records.catalog.roles().contains_key(&name));
    let deed = Deed::of("role", effect, &name, role.tenant.clone(), describe_role(&role));
    records.change(CatalogChange::Role(name, Some(Arc::new(role))), cx);
    Ok(deed)
}

fn delete_role(
    records: &mut Records,
    actor: &Actor,
    name: Name,
    cx: &mut DirectoryContext<'_>,
) -> Result<Deed, Halt> {
    let old =
        records.catalog.roles().get(&name).filter(|it| rules::sees(actor, it.tenant.as_ref()));
    let tenant = old.ok_or_else(|| missing("role", &name))?.tenant.clone();
    let detail = format!("users with it: {}", records.counts.by_role.get(&name).unwrap_or(&0));
    let deed = Deed::of("role", Effect::Deleted, &name, tenant, detail);
    records.change(CatalogChange::Role(name, None), cx);
    Ok(deed)
}

fn edit_tenant(
    records: &mut Records,
    actor: &Actor,
    name: Name,
    detail: String,
    edit: impl FnOnce(&mut Tenant),
    cx: &mut DirectoryContext<'_>,
) -> Result<Deed, Halt> {
    rules::check_operator(actor)?;
    let tenants = records.catalog.tenants();
    let old = tenants.get(&name).copied();
    if old.is_none() {
        rules::check_room(tenants.len(), MAX_TENANTS, "tenants")?;
    }
    let mut tenant = old.unwrap_or_default();
    edit(&mut tenant);
    let deed = Deed::of("tenant", written(old.is_some()), &name, Some(name.clone()), detail);
    records.change(CatalogChange::Tenant(name, Some(tenant)), cx);
    Ok(deed)
}

fn delete_tenant(
    records: &mut Records,
    actor: &Actor,
    name: Name,
    cx: &mut DirectoryContext<'_>,
) -> Result<Deed, Halt> {
    rules::check_operator(actor)?;
    if let Some(count) = records.counts.by_tenant.get(&name) {
        return Err(Conflict.because(format!("the tenant still has users: {count}")).into());
    }
    let roles = records.catalog.roles().iter().filter(|(_, it)| it.tenant.as_ref() == Some(&name));
    let roles = Vec::from_iter(roles.map(|(role, _)| role.clone()));
    if roles.is_empty() && !records.catalog.tenants().contains_key(&name) {
        return Err(missing("tenant", &name));
    }
    let detail = format!("roles deleted with it: {}", roles.len());
    let deed = Deed::of("tenant", Effect::Deleted, &name, Some(name.clone()), detail);
    roles.into_iter().for_each(|role| records.change(CatalogChange::Role(role, None), cx));
    records.change(CatalogChange::Tenant(name, None), cx);
    Ok(deed)
}

fn put_ban(
    records: &mut Records,
    actor: &Actor,
    (kind, value): (BanKind, Name),
    (time, reason): (Option<Duration>, Option<String>),
    cx: &mut DirectoryContext<'_>,
) -> Result<Deed, Halt> {
    rules::check_operator(actor)?;
    let exists = records.catalog.bans(kind).contains_key(&value);
    if !exists {
        rules::check_room(records.catalog.ban_count(), MAX_BANS, "bans")?;
    }
    let term = time.map_or("for good".into(), |time| format!("for {} s", time.as_secs()));
    let detail = reason.iter().fold(term, |term, reason| format!("{term}: {reason}"));
    let deed = Deed::of("ban", written(exists), &format!("{}/{value}", kind.name()), None, detail);
    let until = time.map(|time| cx.now.after(time));
    records.set_ban((kind, value), Some(Ban { until, reason }), cx);
    Ok(deed)
}

fn delete_ban(
    records: &mut Records,
    actor: &Actor,
    (kind, value): (BanKind, Name),
    cx: &mut DirectoryContext<'_>,
) -> Result<Deed, Halt> {
    rules::check_operator(actor)?;
    let target = format!("{}/{value}", kind.name());
    if !records.catalog.bans(kind).contains_key(&value) {
        return Err(missing("ban", &target));
    }
    records.set_ban((kind, value), None, cx);
    Ok(Deed::of("ban", Effect::Deleted, &target, None, String::new()))
}

fn written(existed: bool) -> Effect {
    if existed { Effect::Updated } else { Effect::Created }
}

fn missing(what: &str, name: &str) -> Halt {
    NotFound.because(format!("there is no {what} {name:?}")).into()
}

impl Halt {
    pub(super) fn in_row(self, number: u64) -> Self {
        match self {
            Self::Refused(refusal) => Refusal { row: Some(number), ..refusal }.into(),
            failed => failed,
        }
    }
}

impl From<Refusal> for Halt {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<StoreError> for Halt {
    fn from(error: StoreError) -> Self {
        Self::Failed(error)
    }
}
