//! Questions to the directory's leader, and its answers. Each does a bounded amount of work.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{AuditEntry, ImportId, Name, OrderId, Outcome, User};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    User(Name),
    Users(UserQuery),
    Counts,
    /// The newest entries before a number. With a tenant, only those that concern it.
    Audit {
        before: u64,
        tenant: Option<Name>,
        limit: usize,
    },
    /// The number of the audit entry of a tenant's last deletion, even if that entry is gone.
    LastDeletion(Name),
    Outcome(OrderId),
    /// Whether it is still being staged, merged or discarded.
    IsImporting(ImportId),
}

/// The answer to the [`Question`] of the same name.
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    User(Lookup),
    Users(UserPage),
    Counts(Counts),
    /// With the number before which the search goes on. There may be one even for an empty page.
    Audit(Vec<AuditEntry>, Option<u64>),
    LastDeletion(Option<u64>),
    /// `None` if it is too long ago.
    Outcome(Option<Outcome>),
    IsImporting(bool),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lookup {
    pub user: Option<User>,
    /// The version of the catalog at which that was so.
    pub as_of: u64,
    /// If there is no such user or it has no password, a made-up hash in each style that users have.
    /// A login takes as long over one of these as it would over a real one.
    pub samples: Box<[Box<str>]>,
}

/// Finds users in the order of their names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UserQuery {
    pub after: Option<Name>,
    /// What the name starts with.
    pub prefix: String,
    pub tenant: Option<Name>,
    pub role: Option<Name>,
    pub limit: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct UserPage {
    pub users: Vec<(Name, User)>,
    /// The name after which the search goes on. There may be one even for an empty page.
    pub rest: Option<Name>,
}

/// How many users there are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub users: u64,
    pub by_tenant: BTreeMap<Name, u64>,
    pub by_role: BTreeMap<Name, u64>,
}
