//! Makes the counts and timers of the directory agree with the records that are left.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::split_tenant;

use super::draft::{CheckpointDraft, decoded};
use crate::directory::{AuditEntry, Ban, CatalogChange, Class, Forgotten, Row, SHARD, User};
use crate::disk::Family;
use crate::error::StoreError;
use crate::format::encode;
use crate::message::Message;
use crate::route::Delay;
use crate::shard::directory_keys::{self as keys, Counted, Ending, HEAD_LEN};
use crate::shard::{DirectoryHeader, Styles, Tables};
use crate::time::Timestamp;

/// What follows from the usable records.
#[derive(Default)]
struct Census {
    users: u64,
    others: u64,
    changed_users: u64,
    unusable: u64,
    last_version: u64,
    last_audit: u64,
    styles: Styles,
    counts: BTreeMap<Vec<u8>, u64>,
    timers: BTreeSet<(Timestamp, Vec<u8>)>,
}

/// Comes after the retained and the delayed messages are repaired.
pub(super) fn repair_directory(
    draft: &mut CheckpointDraft,
    stored: &Tables,
) -> Result<(), StoreError> {
    let (mut census, mut derived, mut has_keys) = (Census::default(), BTreeSet::new(), false);
    stored.scan_all(Family::Directory, |key, value| {
        let (letter, rest) = (key.get(1).copied(), key.get(HEAD_LEN..).unwrap_or_default());
        let is_trail = || matches!(decoded(rest), Some(Counted::Trail(_) | Counted::Deletion(_)));
        has_keys |= letter != Some(keys::TENANT_BYTES) && stored.shard == SHARD;
        let usable = match letter {
            Some(keys::HEADER) => Some(()),
            Some(keys::USER) => census.add_user(rest, value),
            Some(keys::CATALOG) => census.add_entry(key, value),
            Some(keys::FORGOTTEN) => (decoded::<Class>(rest).and(decoded::<Forgotten>(value)))
                .map(|_| census.changed_users += 1),
            Some(keys::AUDIT) => decoded::<AuditEntry>(value)
                .map(|entry| census.last_audit = census.last_audit.max(entry.number)),
            Some(keys::STAGED) => decoded::<Row>(value).map(drop),
            Some(keys::TRAIL) => decoded::<u64>(value).map(drop),
            Some(keys::COUNT) if is_trail() => decoded::<u64>(value).map(drop),
            _ => Some(_ = derived.insert(key.to_vec())),
        };
        if usable.is_none() {
            census.unusable += u64::from(matches!(letter, Some(keys::USER | keys::CATALOG)));
            draft.remove(Family::Directory, key);
        }
        Ok(())
    })?;
    census.add_tenant_bytes(&draft.tables)?;

    let counts = census.counts.iter().map(|(key, count)| (key, encode(count)));
    for (key, right) in counts.chain(census.timers.iter().map(|(_, key)| (key, Vec::new()))) {
        let found = stored.get(Family::Directory, key)?;
        draft.correct(Family::Directory, key.clone(), found.as_deref(), right);
        derived.remove(key);
    }
    derived.iter().for_each(|key| draft.remove(Family::Directory, key));
    if has_keys { repair_header(draft, stored, &census) } else { Ok(()) }
}

fn repair_header(
    draft: &mut CheckpointDraft,
    stored: &Tables,
    census: &Census,
) -> Result<(), StoreError> {
    let found = stored.get(Family::Directory, &keys::header())?;
    let mut header: DirectoryHeader = found.as_deref().and_then(decoded).unwrap_or_default();
    let missing =
        header.users.saturating_sub(census.users) + header.others.saturating_sub(census.others);
    draft.report.directory_lost = missing.max(census.unusable);
    (header.users, header.others) = (census.users, census.others);
    // This correction may be all that shows a lost change, and so puts the catalog in doubt.
    header.changed_users = census.changed_users;
    if header.styles.is_empty() {
        header.styles = census.styles.clone();
    }
    header.last_audit = header.last_audit.max(census.last_audit);
    header.marks.version = header.marks.version.max(census.last_version);
    let first = census.timers.first().map(|(at, _)| *at);
    header.first_timer = header.first_timer.into_iter().chain(first).min();
    draft.correct(Family::Directory, keys::header(), found.as_deref(), encode(&header));
    Ok(())
}

impl Census {
    /// `None` if it is unusable.
    fn add_user(&mut self, name: &[u8], value: &[u8]) -> Option<()> {
        let (name, user) = (str::from_utf8(name).ok()?, decoded::<User>(value)?);
        let roles = user.roles.iter().cloned().map(Counted::UsersWithRole);
        for counted in roles.chain(user.tenant.map(Counted::UsersOfTenant)) {
            *self.counts.entry(keys::count(&counted)).or_default() += 1;
        }
        if let Some((_, until)) = user.previous_password {
            self.timers.insert((until, keys::timer(until, &Ending::Overlap(name.into()))));
        }
        user.password.iter().for_each(|hash| self.styles.count(hash, 1));
        self.users += 1;
        Some(())
    }

    fn add_entry(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        match decoded::<CatalogChange>(value).filter(|entry| keys::catalog(entry) == key)? {
            CatalogChange::User(_, change) => {
                self.last_version = self.last_version.max(change.version);
                self.changed_users += 1;
            }
            CatalogChange::Ban(kind, value, Some(Ban { until: Some(until), .. })) => {
                self.timers.insert((until, keys::timer(until, &Ending::Ban(kind, value))));
                self.others += 1;
            }
            _ => self.others += 1,
        }
        Some(())
    }

    fn add_tenant_bytes(&mut self, repaired: &Tables) -> Result<(), StoreError> {
        let mut add = |message: Option<Message>| {
            if let Some(message) = message
                && let (Some(tenant), _) = split_tenant(message.topic())
            {
                let key = keys::tenant_bytes(repaired.shard, tenant);
                *self.counts.entry(key).or_default() += message.parts().size() as u64;
            }
            Ok(())
        };
        repaired.scan_all(Family::Retained, |_, value| add(Message::from_stored(value)))?;
        repaired.scan_all(Family::Delayed, |_, value| {
            add(decoded::<(Delay, Message)>(value).map(|(_, message)| message))
        })
    }
}
