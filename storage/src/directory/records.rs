//! What the directory stores. The order of fields and variants is part of the stored format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Name;
use crate::time::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub tenant: Option<Name>,
    pub roles: Arc<[Name]>,
    /// The only client id that it may connect with.
    pub client_id: Option<Name>,
    pub is_disabled: bool,
    /// A hash, as a password file has it. Without one, only a certificate can log the user in.
    pub password: Option<Box<str>>,
    /// The hash before that, and until when it still counts.
    pub previous_password: Option<(Box<str>, Timestamp)>,
}

/// All of a [`User`] that decides whether its connections may stay, and what they may do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub tenant: Option<Name>,
    pub roles: Arc<[Name]>,
    pub client_id: Option<Name>,
    pub is_disabled: bool,
    pub passwords: [Option<PasswordId>; 2],
}

/// Tells a user's hashes apart, and is of no use for guessing a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PasswordId(u64);

/// Its rules are topic filters, in which `%c` and `%u` stand for the client id and the user name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    /// If set, that tenant's token may change it. So it counts only for users of that tenant.
    pub tenant: Option<Name>,
    pub publish: Vec<String>,
    pub subscribe: Vec<String>,
    pub deny: Vec<String>,
}

/// A tenant needs no record until it has a quota or a token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenant {
    pub quotas: Quotas,
    /// The SHA-256 of its admin token.
    pub token: Option<[u8; 32]>,
}

/// Each is for the whole cluster, and `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quotas {
    pub max_connections: Option<u64>,
    /// The persistent ones.
    pub max_sessions: Option<u64>,
    pub max_stored_bytes: Option<u64>,
    /// Publishes in a second.
    pub max_message_rate: Option<u64>,
    /// The tenant's own token adds no user beyond this.
    pub max_users: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ban {
    /// `None` if it is for good.
    pub until: Option<Timestamp>,
    pub reason: Option<String>,
}

/// What the value of a ban is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum BanKind {
    /// A plain name applies in all tenants, and a qualified one in its own.
    User,
    /// The same.
    ClientId,
    /// A range as [`ipnet::IpNet`] writes it, without host bits. One address is a range too.
    Address,
    /// A token's `jti`.
    TokenId,
    /// The SHA-256 of a client's own certificate, in lowercase hex.
    Certificate,
}

impl User {
    /// The hashes that log it in, the newest first.
    pub fn passwords(&self) -> [Option<&str>; 2] {
        [self.password.as_deref(), self.previous_password.as_ref().map(|(hash, _)| &**hash)]
    }

    pub fn standing(&self) -> Standing {
        Standing {
            tenant: self.tenant.clone(),
            roles: self.roles.clone(),
            client_id: self.client_id.clone(),
            is_disabled: self.is_disabled,
            passwords: self.passwords().map(|hash| hash.map(PasswordId::of)),
        }
    }
}

impl Quotas {
    /// Those that are set, by name.
    pub fn set(self) -> impl Iterator<Item = (&'static str, u64)> {
        let all = [
            ("max_connections", self.max_connections),
            ("max_sessions", self.max_sessions),
            ("max_stored_bytes", self.max_stored_bytes),
            ("max_message_rate", self.max_message_rate),
            ("max_users", self.max_users),
        ];
        all.into_iter().filter_map(|(name, max)| Some((name, max?)))
    }
}

impl PasswordId {
    pub fn of(hash: &str) -> Self {
        Self(xxh3_64(hash.as_bytes()))
    }
}

impl Role {
    /// Roughly the memory that a node needs for its rules.
    pub(crate) fn weight(&self) -> usize {
        const RULE_BYTES: usize = 128;
        let rules = self.publish.iter().chain(&self.subscribe).chain(&self.deny);
        rules.map(|filter| RULE_BYTES + filter.len()).sum()
    }

    /// Whether it counts for a user in `tenant`.
    pub fn suits(&self, tenant: Option<&str>) -> bool {
        self.tenant.is_none() || self.tenant.as_deref() == tenant
    }
}

impl BanKind {
    pub const ALL: [Self; 5] =
        [Self::User, Self::ClientId, Self::Address, Self::TokenId, Self::Certificate];

    pub fn name(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::ClientId => "client_id",
            Self::Address => "address",
            Self::TokenId => "token_id",
            Self::Certificate => "certificate",
        }
    }
}
