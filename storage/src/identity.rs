//! Who owns a session. The store keeps this and compares users. The host decides what it permits.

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
}

/// Someone who publishes or receives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Principal {
    pub client_id: Arc<str>,
    pub identity: Identity,
}
