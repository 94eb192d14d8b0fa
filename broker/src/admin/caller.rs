//! Who has sent a request: the operator, or a tenant with its own token.

use std::net::SocketAddr;

use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use keelmq_protocol::Namespace;
use keelmq_storage::directory::{Actor, Name};

use super::error::ApiError;
use super::scope::Scope;
use crate::node::Node;

/// Names the person behind a token, for the audit trail. Its value is percent-encoded.
const ACTOR_HEADER: &str = "keelmq-actor";

const MAX_ACTOR_CHARS: usize = 64;

/// Which token a request has come with.
#[derive(Clone, PartialEq, Eq)]
pub enum Bearer {
    Operator,
    ReadOnly,
    /// With the digest of its token.
    Tenant(Namespace, [u8; 32]),
}

/// Any handler behind the tokens can take it as an argument.
#[derive(Clone)]
pub struct Caller {
    pub bearer: Bearer,
    pub actor: Actor,
}

impl Bearer {
    /// Whether it is a tenant whose token has been revoked or replaced since the request came.
    pub fn is_revoked(&self, node: &Node) -> bool {
        let Self::Tenant(namespace, digest) = self else { return false };
        let catalog = node.shared.catalog.read();
        catalog.tenants().get(namespace.tenant()).and_then(|it| it.token) != Some(*digest)
    }
}

impl Caller {
    pub fn new(bearer: Bearer, headers: &HeaderMap, peer: SocketAddr, node: &str) -> Self {
        let name = headers.get(ACTOR_HEADER).map(|it| {
            let name = percent_encoding::percent_decode(it.as_bytes()).decode_utf8_lossy();
            name.chars().filter(|it| !it.is_control()).take(MAX_ACTOR_CHARS).collect()
        });
        let (tenant, token) = match &bearer {
            Bearer::Tenant(namespace, digest) => (Some(namespace.tenant().into()), Some(*digest)),
            Bearer::Operator | Bearer::ReadOnly => (None, None),
        };
        let address = Some(peer.ip().to_canonical().to_string());
        Self { bearer, actor: Actor { tenant, token, name, address, node: node.into() } }
    }

    /// The tenant that it is confined to.
    pub fn tenant(&self) -> Option<&Name> {
        self.actor.tenant.as_ref()
    }

    pub fn scope(&self) -> Scope {
        match &self.bearer {
            Bearer::Tenant(namespace, _) => Scope::of(namespace.clone()),
            Bearer::Operator | Bearer::ReadOnly => Scope::ALL,
        }
    }

    /// Whether it may know of something that is in `tenant`, or in none.
    pub fn sees(&self, tenant: Option<&Name>) -> bool {
        self.tenant().is_none() || self.tenant() == tenant
    }

    pub fn check_operator(&self) -> Result<(), ApiError> {
        let refusal = || ApiError::new(StatusCode::FORBIDDEN, "a tenant's token cannot do this");
        self.tenant().is_none().then_some(()).ok_or_else(refusal)
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let unknown = || ApiError::new(StatusCode::UNAUTHORIZED, "this needs a token");
        parts.extensions.get().cloned().ok_or_else(unknown)
    }
}

/// For the routes whose handlers know nothing of tenants.
pub async fn refuse_tenants(
    caller: Caller,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    caller.check_operator()?;
    Ok(next.run(request).await)
}
