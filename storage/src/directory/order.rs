//! The changes that an operator can ask for, and how they end.
//!
//! The log holds these, so the order of fields and variants is part of the stored format. The caller
//! checks that names, filters and hashes are well-formed. The shard checks all that depends on what is
//! stored, and what a tenant may do.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Actor, BanKind, Name, Quotas, Role, User};
use crate::time::Timestamp;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub id: OrderId,
    pub actor: Actor,
    /// In milliseconds since 1970, for the audit trail.
    pub date: Timestamp,
    pub change: Change,
}

/// A random number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OrderId(pub u64);

/// A random number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ImportId(pub u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    PutUser(Name, Expect, UserEdit),
    DeleteUser(Name),
    PutRole(Name, Role),
    /// Its users keep the name, and get nothing from it.
    DeleteRole(Name),
    PutTenant(Name, Quotas),
    /// With the SHA-256 of the new token.
    SetTenantToken(Name, Option<[u8; 32]>),
    /// Removes its quotas, its token and its roles. It is refused while the tenant has users.
    DeleteTenant(Name),
    /// For how long, and why.
    PutBan(BanKind, Name, Option<Duration>, Option<String>),
    DeleteBan(BanKind, Name),
    Import(ImportId, ImportStep),
    /// Only adds to the audit trail, for a change outside the directory.
    Record {
        tenant: Option<Name>,
        action: String,
        target: String,
        detail: String,
    },
}

/// What a change needs to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expect {
    Anything,
    Nothing,
    Existing,
}

/// What is `None` stays as it is, or as in [`User::default`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UserEdit {
    pub password: Option<NewPassword>,
    /// The previous password stops counting now.
    pub ends_overlap: bool,
    pub tenant: Option<Option<Name>>,
    pub roles: Option<Vec<Name>>,
    pub client_id: Option<Option<Name>>,
    pub is_disabled: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewPassword {
    /// If the user has this one already, nothing changes.
    pub hash: Box<str>,
    /// How long the password that it replaces still counts.
    pub overlap: Duration,
}

/// An import stages its rows where nothing sees them. A step that is refused aborts it, and so does
/// a minute without a step, or another change to one of its users or roles.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ImportStep {
    /// Unless it `replaces`, a row is refused if its user or its role exists. A row without a
    /// password leaves the one that its user has, and a row without a tenant leaves that.
    Begin {
        replaces: bool,
    },
    /// Each row comes with a number for refusals, such as its line. A role goes before its users.
    Stage(Vec<(u64, Row)>),
    /// With the number of all rows. From here on the import finishes by itself, a slice at a time,
    /// which [`Question::IsImporting`](super::Question::IsImporting) tells.
    Commit(u64),
    Abort,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Row {
    Role(Name, Role),
    User(Name, User),
}

pub type Outcome = Result<Effect, Refusal>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    Created,
    Updated,
    Deleted,
}

/// Nothing has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub kind: RefusalKind,
    pub cause: String,
    /// The number of an import's row, if one is at fault.
    pub row: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RefusalKind {
    NotFound,
    Invalid,
    Conflict,
    Forbidden,
}

impl RefusalKind {
    pub(crate) fn because(self, cause: impl Into<String>) -> Refusal {
        Refusal { kind: self, cause: cause.into(), row: None }
    }
}

impl Change {
    /// Roughly the memory that it takes.
    pub(crate) fn weight(&self) -> usize {
        const RECORD_BYTES: usize = 256;
        let of_row = |(_, row): &(u64, Row)| {
            RECORD_BYTES + if let Row::Role(_, role) = row { role.weight() } else { 0 }
        };
        match self {
            Self::PutRole(_, role) => RECORD_BYTES + role.weight(),
            Self::Import(_, ImportStep::Stage(rows)) => rows.iter().map(of_row).sum(),
            _ => RECORD_BYTES,
        }
    }
}
