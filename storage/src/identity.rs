//! Who owns a session. The store keeps this and compares users. The host decides what it permits.

use std::path::{self, Path};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// All that decides a session's rights, beside its client id. The default is anonymous.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub user: Option<Arc<str>>,
    /// `None` if the broker's own ACL applies.
    pub scope: Option<Arc<Scope>>,
}

/// The order of the variants is part of the stored format.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// The path of its listener's ACL file.
    AclFile(String),
    /// The valid patterns that its token has granted.
    Topics { publish: Vec<String>, subscribe: Vec<String> },
    /// The session is imported, and its owner is unknown. It belongs to whoever resumes it first,
    /// and that client's ACL decides which of its messages are delivered.
    Unclaimed,
    /// The valid patterns that the login service has named. A denial goes before the others.
    Rules { publish: Vec<String>, subscribe: Vec<String>, deny: Vec<String> },
    /// The roles that a stored user had at this version of the [catalog](crate::directory::Catalog).
    Roles { as_of: u64, roles: Arc<[Arc<str>]> },
}

impl Identity {
    pub fn is_unclaimed(&self) -> bool {
        self.scope.as_deref() == Some(&Scope::Unclaimed)
    }

    /// Whether both are the same user with the same rights, whenever each has logged in.
    pub fn is_like(&self, other: &Self) -> bool {
        self.user == other.user
            && match (self.scope.as_deref(), other.scope.as_deref()) {
                (Some(Scope::Roles { roles: a, .. }), Some(Scope::Roles { roles: b, .. })) => {
                    a == b
                }
                (a, b) => a == b,
            }
    }
}

impl Scope {
    pub fn acl_file(path: &Path) -> Self {
        let path = path::absolute(path).unwrap_or_else(|_| path.into());
        Self::AclFile(path.to_string_lossy().into())
    }
}

/// Someone who publishes or receives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Principal {
    pub client_id: Arc<str>,
    pub identity: Identity,
}
