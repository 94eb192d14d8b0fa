//! The audit trail.
//!
//! The operator's entries are bounded apart from those of each tenant's token. So no tenant can push
//! out any but its own.

use super::keys::{self, Counted};
use crate::directory::{Actor, AuditEntry, Effect, Name, Quotas, Role, TENANT_DELETION, User};
use crate::disk::Family;
use crate::error::StoreError;
use crate::format::encode;
use crate::shard::tables::Tables;
use crate::time::Timestamp;

const OPERATOR_ENTRIES: u64 = 100_000;
const TENANT_ENTRIES: u64 = 10_000;

/// A longer target or detail is cut short.
const MAX_TEXT_BYTES: usize = 1024;

#[derive(Default)]
pub(super) struct Trail {
    /// The number of the newest entry.
    pub(super) last: u64,
}

/// What an order has done.
pub(super) struct Deed {
    pub(super) effect: Effect,
    pub(super) tenant: Option<Name>,
    pub(super) action: String,
    pub(super) target: String,
    pub(super) detail: String,
}

impl Trail {
    pub(super) fn record(
        &mut self,
        actor: Actor,
        date: Timestamp,
        Deed { effect, tenant, action, target, detail }: Deed,
        tables: &mut Tables,
    ) -> Result<Effect, StoreError> {
        self.last += 1;
        let (number, own) = (self.last, actor.tenant.as_deref());
        let count_key = keys::count(&Counted::Trail(actor.tenant.clone()));
        let count = tables.load::<u64>(Family::Directory, &count_key)?.unwrap_or(0);
        tables.put(Family::Directory, count_key, encode(&(count + 1)));

        let capacity = if own.is_some() { TENANT_ENTRIES } else { OPERATOR_ENTRIES };
        let place = keys::trail(own, count % capacity);
        if let Some(oldest) = tables.load(Family::Directory, &place)? {
            tables.delete(Family::Directory, keys::audit(oldest));
        }
        tables.put(Family::Directory, place, encode(&number));

        if let Some(deleted) = tenant.clone().filter(|_| action == TENANT_DELETION) {
            tables.put(
                Family::Directory,
                keys::count(&Counted::Deletion(deleted)),
                encode(&number),
            );
        }
        let [target, detail] = [target, detail].map(shortened);
        let actor = Actor { token: None, ..actor };
        let entry = AuditEntry { number, date, actor, tenant, action, target, detail };
        tables.put(Family::Directory, keys::audit(number), encode(&entry));
        Ok(effect)
    }
}

impl Deed {
    pub(super) fn of(
        what: &str,
        effect: Effect,
        target: &str,
        tenant: Option<Name>,
        detail: String,
    ) -> Self {
        let verb = match effect {
            Effect::Created => "create",
            Effect::Updated => "update",
            Effect::Deleted => "delete",
        };
        Self { effect, tenant, action: format!("{what}.{verb}"), target: target.into(), detail }
    }
}

/// Names what differs, and of a password only that it does.
pub(super) fn describe_user(old: Option<&User>, new: &User, now: Timestamp) -> String {
    let (old, mut parts) = (old.cloned().unwrap_or_default(), Vec::new());
    let or_none = |name: &Option<Name>| name.as_deref().unwrap_or("none").to_owned();
    if old.tenant != new.tenant {
        parts.push(format!("tenant: {}", or_none(&new.tenant)));
    }
    if old.roles != new.roles {
        parts.push(format!("roles: {:?}", new.roles));
    }
    if old.client_id != new.client_id {
        parts.push(format!("client id: {}", or_none(&new.client_id)));
    }
    if old.is_disabled != new.is_disabled {
        parts.push(if new.is_disabled { "disabled" } else { "enabled" }.into());
    }
    if old.password != new.password {
        parts.push("a new password".into());
    }
    if old.previous_password != new.previous_password {
        parts.push(match &new.previous_password {
            Some((_, until)) => format!("the old one counts for {} s", until.since(now).as_secs()),
            None => "the overlap has ended".into(),
        });
    }
    parts.join("; ")
}

pub(super) fn describe_role(Role { publish, subscribe, deny, .. }: &Role) -> String {
    format!("deny: {deny:?}; publish: {publish:?}; subscribe: {subscribe:?}")
}

pub(super) fn describe_quotas(quotas: Quotas) -> String {
    let set = Vec::from_iter(quotas.set().map(|(name, max)| format!("{name}: {max}")));
    if set.is_empty() { "no quotas".into() } else { set.join("; ") }
}

fn shortened(mut text: String) -> String {
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.push('…');
    }
    text
}
