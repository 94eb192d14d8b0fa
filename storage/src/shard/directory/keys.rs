//! The keys of the family `directory`: the shard, a letter, and the rest.
//!
//! | Letter | Rest | Value |
//! |---|---|---|
//! | `h` | | the directory's header |
//! | `u` | name | a user |
//! | `c` | a role, a tenant, a ban or a changed user | its entry in the catalog |
//! | `f` | a class of users | the roles of its changes that the catalog has forgotten |
//! | `n` | what is counted | the count |
//! | `t` | time, what ends then | |
//! | `i` | import, `r` or `u`, name | a role or a user that is staged |
//! | `a` | number, counted down | an audit entry |
//! | `o` | trail, its count at the time | the number of that audit entry |
//! | `b` | tenant | the bytes of its retained and delayed messages. Any shard has these. |

use serde::{Deserialize, Serialize};

use crate::directory::{BanKind, CatalogChange, Class, ImportId, Name, SHARD};
use crate::format::encode;
use crate::ids::ShardId;
use crate::time::Timestamp;

pub(crate) const HEADER: u8 = b'h';
pub(crate) const USER: u8 = b'u';
pub(crate) const CATALOG: u8 = b'c';
pub(crate) const FORGOTTEN: u8 = b'f';
pub(crate) const COUNT: u8 = b'n';
pub(crate) const TIMER: u8 = b't';
pub(crate) const STAGED: u8 = b'i';
pub(crate) const AUDIT: u8 = b'a';
pub(crate) const TRAIL: u8 = b'o';
pub(crate) const TENANT_BYTES: u8 = b'b';

/// The length of the shard and the letter.
pub(crate) const HEAD_LEN: usize = 2;

/// The order of the variants is part of the stored format, here and in [`Ending`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Counted {
    UsersOfTenant(Name),
    UsersWithRole(Name),
    /// All the audit entries that a tenant's token, or the operator, has ever made.
    Trail(Option<Name>),
    /// All audit entries up to the last deletion of a tenant.
    Deletion(Name),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Ending {
    Ban(BanKind, Name),
    /// A user's previous password.
    Overlap(Name),
}

/// The first key with `letter`, and the first past those.
pub(crate) fn range(shard: ShardId, letter: u8) -> (Vec<u8>, Vec<u8>) {
    (vec![shard.0, letter], vec![shard.0, letter + 1])
}

pub(crate) fn header() -> Vec<u8> {
    key(HEADER, &[])
}

pub(crate) fn user(name: &str) -> Vec<u8> {
    key(USER, &[name.as_bytes()])
}

pub(crate) fn catalog(change: &CatalogChange) -> Vec<u8> {
    match change {
        CatalogChange::Role(name, _) => key(CATALOG, &[b"r", name.as_bytes()]),
        CatalogChange::Tenant(name, _) => key(CATALOG, &[b"t", name.as_bytes()]),
        CatalogChange::Ban(kind, value, _) => {
            key(CATALOG, &[b"b", &[*kind as u8], value.as_bytes()])
        }
        CatalogChange::User(name, _) => changed_user(name),
    }
}

pub(super) fn changed_user(name: &str) -> Vec<u8> {
    key(CATALOG, &[b"u", name.as_bytes()])
}

pub(super) fn forgotten(class: &Class) -> Vec<u8> {
    key(FORGOTTEN, &[&encode(class)])
}

pub(crate) fn count(counted: &Counted) -> Vec<u8> {
    key(COUNT, &[&encode(counted)])
}

pub(crate) fn timer(at: Timestamp, ending: &Ending) -> Vec<u8> {
    key(TIMER, &[&at.0.to_be_bytes(), &encode(ending)])
}

/// The first key of an import's rows, and the first past them.
pub(super) fn staged_range(import: ImportId) -> (Vec<u8>, Vec<u8>) {
    (staged(import, b'a', ""), staged(import, b'z', ""))
}

/// Roles sort before users, so they are merged first.
pub(super) fn staged_role(import: ImportId, name: &str) -> Vec<u8> {
    staged(import, b'r', name)
}

pub(super) fn staged_user(import: ImportId, name: &str) -> Vec<u8> {
    staged(import, b'u', name)
}

/// A scan goes from the newest entry to the oldest.
pub(super) fn audit(number: u64) -> Vec<u8> {
    key(AUDIT, &[&(!number).to_be_bytes()])
}

pub(super) fn trail(tenant: Option<&str>, place: u64) -> Vec<u8> {
    key(TRAIL, &[&encode(&tenant), &place.to_be_bytes()])
}

pub(crate) fn tenant_bytes(shard: ShardId, tenant: &str) -> Vec<u8> {
    [&[shard.0, TENANT_BYTES], tenant.as_bytes()].concat()
}

fn staged(import: ImportId, kind: u8, name: &str) -> Vec<u8> {
    key(STAGED, &[&import.0.to_be_bytes(), &[kind], name.as_bytes()])
}

fn key(letter: u8, parts: &[&[u8]]) -> Vec<u8> {
    let mut key = vec![SHARD.0, letter];
    parts.iter().for_each(|part| key.extend_from_slice(part));
    key
}
