//! Users, roles, tenants, bans and the audit trail.

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

/// A PUT sets all that it leaves out to its default, except for the password and the tenant, which
/// stay. A PATCH leaves all as it is that it does not name.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UserSettings {
    /// Give at most one of `password`, `password_hash` and `generate_password`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
    /// Stores `password` so that it serves SCRAM-SHA-256 too. That is quicker to guess against.
    pub scram: bool,
    /// As a password file has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password_hash: Option<String>,
    /// Makes a long random password, which only this answer shows.
    pub generate_password: bool,
    /// How long the password that is replaced still counts. Without a new password, 0 ends an overlap.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overlap_seconds: Option<u64>,
    /// `null` takes the user out of its tenant.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub tenant: Option<Option<String>>,
    /// Without any, it may do nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub roles: Option<Vec<String>>,
    /// The only client id that it may connect with. `null` lets it use any.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub client_id: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disabled: Option<bool>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct User {
    pub name: String,
    pub tenant: Option<String>,
    pub roles: Vec<String>,
    pub client_id: Option<String>,
    pub disabled: bool,
    /// How its password is stored: `argon2id`, `scram`, `pbkdf2` or `sha512`. `null` if it has none.
    pub scheme: Option<String>,
    /// How much longer its previous password counts.
    pub overlap_seconds: Option<f64>,
    /// Only in the answer to `generate_password`. It cannot be read again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generated_password: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct UserPage {
    /// In the order of their names. A search may give fewer than its limit, and still have a `next`.
    pub users: Vec<User>,
    pub next: Option<String>,
    /// All that the token can see, whatever the search.
    pub total: u64,
}

/// Each rule is a topic filter, in which `%c` and `%u` stand for the client id and the user name.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RoleSettings {
    pub publish: Vec<String>,
    /// The topics that its users may receive.
    pub subscribe: Vec<String>,
    /// It goes before all that any of a user's roles grants, for publishing and receiving.
    pub deny: Vec<String>,
    /// Only this tenant's users can have the role, and its token may change it. Once set, it stays.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Role {
    pub name: String,
    pub tenant: Option<String>,
    pub publish: Vec<String>,
    pub subscribe: Vec<String>,
    pub deny: Vec<String>,
    /// How many have it.
    pub users: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RolePage {
    pub roles: Vec<Role>,
    pub next: Option<String>,
}

/// Whether a user may publish to a topic or receive it, and why.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Decision {
    pub allowed: bool,
    /// In a sentence.
    pub reason: String,
    /// The role of the rule that decides, if it has one.
    pub role: Option<String>,
    /// The filter of that rule, as it was written.
    pub rule: Option<String>,
}

/// Each is for the whole cluster. What is left out has no limit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Quotas {
    pub max_connections: Option<u64>,
    /// The persistent ones.
    pub max_sessions: Option<u64>,
    /// Of its queued, retained and delayed messages, and its dead letters.
    pub max_stored_bytes: Option<u64>,
    /// Publishes in a second. Faster clients are slowed down.
    pub max_message_rate: Option<u64>,
    /// The tenant's own token adds no user beyond this.
    pub max_users: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Tenant {
    pub name: String,
    pub max_connections: Option<u64>,
    pub max_sessions: Option<u64>,
    pub max_stored_bytes: Option<u64>,
    pub max_message_rate: Option<u64>,
    pub max_users: Option<u64>,
    /// Whether it has an admin token.
    pub has_token: bool,
    pub usage: TenantUsage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TenantUsage {
    pub connections: u64,
    /// The persistent ones.
    pub sessions: u64,
    pub stored_bytes: u64,
    /// Its clients' publishes, since each node started.
    pub messages: u64,
    pub users: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TenantPage {
    /// Those that have a record, a user, a connection or stored data.
    pub tenants: Vec<Tenant>,
    pub next: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct TenantToken {
    /// It cannot be read again.
    pub token: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BanSettings {
    /// Default: for good.
    pub seconds: Option<u64>,
    /// For operators. The client is not told.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Ban {
    /// `user`, `client_id`, `address`, `token_id` or `certificate`.
    pub kind: String,
    pub value: String,
    /// `null` if it is for good.
    pub expires_in_seconds: Option<f64>,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BanPage {
    pub bans: Vec<Ban>,
    pub next: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub number: u64,
    /// In RFC 3339, by the clock of the node that took the request.
    pub time: String,
    /// `operator`, or `tenant NAME` for that tenant's token.
    pub who: String,
    /// What the caller has said that its name is, in the header `KeelMQ-Actor`.
    pub actor: Option<String>,
    /// The caller's. A tenant's token is not shown the operator's.
    pub address: Option<String>,
    pub node: Option<String>,
    /// The tenant that it concerns.
    pub tenant: Option<String>,
    /// Such as `user.update`.
    pub action: String,
    pub target: String,
    pub detail: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AuditPage {
    /// The newest first.
    pub entries: Vec<AuditEntry>,
    pub next: Option<String>,
}

/// Tells `null` from a field that is left out.
fn present<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(field).map(Some)
}
