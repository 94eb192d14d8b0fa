//! What may be written to the directory, and by whom.
//!
//! The names of users and roles belong to the whole cluster. So a tenant's token can make only those
//! that end in `@TENANT`, and learns nothing from trying any other.

use std::sync::Arc;

use super::records::Records;
use crate::directory::RefusalKind::{Conflict, Forbidden, Invalid};
use crate::directory::{Actor, Name, Refusal, Role, User};

/// Every node keeps all roles, tenants and bans in memory.
pub(super) const MAX_ROLES: usize = 100_000;
const MAX_ROLE_BYTES: usize = 64 << 20;
pub(super) const MAX_TENANTS: usize = 100_000;
pub(super) const MAX_BANS: usize = 100_000;

/// What a tenant's own token may make. A client's subscription is compared with all of its rules.
const MAX_TENANT_ROLES: usize = 100;
const MAX_TENANT_ROLE_BYTES: usize = 256 << 10;

/// A request may have been on its way for long.
pub(super) fn check_token(records: &Records, actor: &Actor) -> Result<(), Refusal> {
    let known = || records.catalog.tenants().get(actor.tenant.as_ref()?)?.token;
    let holds = actor.token.is_none() || actor.token == known();
    holds.then_some(()).ok_or_else(|| Forbidden.because("the token has been revoked"))
}

/// Whether `actor` may know of a user or a role that is in `tenant`.
pub(super) fn sees(actor: &Actor, tenant: Option<&Name>) -> bool {
    actor.tenant.is_none() || actor.tenant.as_ref() == tenant
}

pub(super) fn check_operator(actor: &Actor) -> Result<(), Refusal> {
    let refusal = || Forbidden.because("a tenant's token cannot do this");
    actor.tenant.is_none().then_some(()).ok_or_else(refusal)
}

pub(super) fn check_room(count: usize, max: usize, what: &str) -> Result<(), Refusal> {
    let refusal = || Conflict.because(format!("there can be no more than {max} {what}"));
    (count < max).then_some(()).ok_or_else(refusal)
}

/// Checks that `actor` may write the record `name`. `owner` is the tenant of the one that exists.
pub(super) fn check_name(
    actor: &Actor,
    name: &str,
    owner: Option<Option<&Name>>,
) -> Result<(), Refusal> {
    let Some(own) = &actor.tenant else { return Ok(()) };
    let is_own_name = name.rsplit_once('@').is_some_and(|(_, tenant)| tenant == &**own);
    match owner {
        Some(owner) if owner == Some(own) => Ok(()),
        None if is_own_name => Ok(()),
        Some(_) if is_own_name => Err(Conflict.because(format!("{name:?} is taken"))),
        _ => Err(Forbidden.because(format!("a name that this token makes must end in @{own}"))),
    }
}

/// Puts a record of a tenant's token into that tenant.
pub(super) fn confine(actor: &Actor, tenant: &mut Option<Name>) -> Result<(), Refusal> {
    let Some(own) = &actor.tenant else { return Ok(()) };
    let refusal = || Forbidden.because(format!("this token is only for the tenant {own}"));
    (tenant.get_or_insert_with(|| own.clone()) == own).then_some(()).ok_or_else(refusal)
}

/// Checks a role that is about to be written. `pending` more will be added before it, and
/// `pending_bytes` of rules.
pub(super) fn check_role(
    records: &Records,
    actor: &Actor,
    (name, role): (&str, &mut Role),
    (pending, pending_bytes): (usize, usize),
) -> Result<(), Refusal> {
    let roles = records.catalog.roles();
    let old = roles.get(name);
    check_name(actor, name, old.map(|it| it.tenant.as_ref()))?;
    role.tenant = role.tenant.take().or_else(|| old?.tenant.clone());
    confine(actor, &mut role.tenant)?;
    let growth = role.weight().saturating_sub(old.map_or(0, |it| it.weight()));
    let check = |(count, bytes): (usize, usize), (max, max_bytes): (usize, usize), what: &str| {
        if growth > 0 && bytes + pending_bytes + growth > max_bytes {
            let kib = max_bytes >> 10;
            return Err(Conflict.because(format!("the rules of all {what} would exceed {kib} KiB")));
        }
        if old.is_some() { Ok(()) } else { check_room(count + pending, max, what) }
    };
    if actor.tenant.is_some() {
        let own = roles.values().filter(|it| it.tenant == actor.tenant);
        let own = own.fold((0, 0), |(count, bytes), it| (count + 1, bytes + it.weight()));
        check(own, (MAX_TENANT_ROLES, MAX_TENANT_ROLE_BYTES), "roles in a tenant")?;
    }
    check((roles.len(), records.role_bytes), (MAX_ROLES, MAX_ROLE_BYTES), "roles")
}

/// Checks that a tenant's token may add a user, after `pending` others.
pub(super) fn check_user_quota(
    records: &Records,
    actor: &Actor,
    pending: u64,
) -> Result<(), Refusal> {
    let Some(tenant) = &actor.tenant else { return Ok(()) };
    let count = records.counts.by_tenant.get(tenant).unwrap_or(&0) + pending;
    match records.catalog.tenants().get(tenant).and_then(|it| it.quotas.max_users) {
        Some(max) if count >= max => {
            Err(Conflict.because(format!("the tenant may have {max} users (max_users)")))
        }
        _ => Ok(()),
    }
}

/// The roles that `new` has and `old` has not. All count as given if the tenant changes.
pub(super) fn given_roles<'a>(
    old: Option<&'a User>,
    new: &'a User,
) -> impl Iterator<Item = &'a Name> {
    let kept = old.filter(|old| old.tenant == new.tenant).map_or(&[][..], |old| &old.roles);
    new.roles.iter().filter(move |role| !kept.contains(role))
}

/// Checks that `actor` may give the role `name` to `user`.
pub(super) fn check_given(
    actor: &Actor,
    user: &User,
    (name, role): (&str, Option<&Role>),
) -> Result<(), Refusal> {
    match role.filter(|role| sees(actor, role.tenant.as_ref())) {
        None => Err(Invalid.because(format!("there is no role {name:?}"))),
        Some(role) if role.suits(user.tenant.as_deref()) => Ok(()),
        Some(_) => Err(Invalid.because(format!("the role {name:?} is for another tenant's users"))),
    }
}

/// Without repeats, which would be counted twice.
pub(super) fn distinct(roles: &[Name]) -> Arc<[Name]> {
    let firsts = roles.iter().enumerate().filter(|(at, role)| !roles[..*at].contains(role));
    firsts.map(|(_, role)| role.clone()).collect()
}
