//! The entries of the audit trail. The order of fields is part of the stored format.

use serde::{Deserialize, Serialize};

use super::Name;
use crate::time::Timestamp;

/// The action after which a tenant of the same name is another.
pub const TENANT_DELETION: &str = "tenant.delete";

/// Who asks for a change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    /// The tenant whose token it has, and to which it is confined. `None` for the operator.
    pub tenant: Option<Name>,
    /// The SHA-256 of that token, if the order counts only while the tenant still has it. The audit
    /// trail does not keep it.
    pub token: Option<[u8; 32]>,
    /// What the caller says that its name is.
    pub name: Option<String>,
    /// `None` if no request has asked for it, as for a reload on a signal.
    pub address: Option<String>,
    /// The node that has taken the request.
    pub node: String,
}

/// It is made from the change itself, and never from a password, a hash or a token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditEntry {
    /// Counts from 1.
    pub number: u64,
    /// In milliseconds since 1970.
    pub date: Timestamp,
    pub actor: Actor,
    /// The tenant that it concerns, whose token may read it.
    pub tenant: Option<Name>,
    /// Such as `user.update`.
    pub action: String,
    pub target: String,
    pub detail: String,
}
