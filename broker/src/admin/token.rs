//! Checks the bearer token of each request, and logs the requests that ask for a change.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use keelmq_protocol::Namespace;
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;
use tokio::sync::watch;

use super::caller::{Bearer, Caller};
use super::error::ApiError;
use super::tenant_body;
use crate::config::{Config, read_secret};
use crate::error::Error;
use crate::node::Node;

const FULL_KEY: &str = "admin.token_file";
const READ_ONLY_KEY: &str = "admin.read_only_token_file";

/// A tenant's token starts with its name, which cannot have this.
const TENANT_SEPARATOR: char = '~';

pub struct Tokens {
    full: String,
    read_only: String,
}

/// Tells which token a request has: one of the node's files, or a tenant's from the catalog.
#[derive(Clone)]
pub struct Gate {
    pub tokens: watch::Receiver<Tokens>,
    pub node: Arc<Node>,
}

pub async fn authorize(
    State(gate): State<Gate>,
    Extension(peer): Extension<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Response {
    let Some(bearer) = gate.bearer(request.headers()) else {
        let cause = match request.headers().contains_key(header::AUTHORIZATION) {
            true => "the bearer token is not one of this node's, or has been revoked",
            false => "this needs `Authorization: Bearer TOKEN`, with a token of this node",
        };
        let refusal = ApiError::new(StatusCode::UNAUTHORIZED, cause);
        return ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response();
    };
    // The token may have been revoked since this node last heard of its cluster.
    if matches!(bearer, Bearer::Tenant(..)) && !gate.node.is_leased() {
        return ApiError::unavailable("this node is not in touch with its cluster").into_response();
    }
    let caller = Caller::new(bearer, request.headers(), peer, &gate.node.name);
    if caller.tenant().is_some() {
        request = request.map(|body| tenant_body::guard(body, caller.clone(), gate.node.clone()));
    }
    request.extensions_mut().insert(caller.clone());
    if request.method().is_safe() {
        return next.run(request).await;
    }
    // In a task of its own, a change is finished and logged even if the caller hangs up.
    let change = tokio::spawn(async move {
        let (method, uri) = (request.method().to_string(), request.uri().to_string());
        let response = match caller.bearer {
            Bearer::Operator | Bearer::Tenant(..) => next.run(request).await,
            Bearer::ReadOnly => {
                ApiError::new(StatusCode::FORBIDDEN, "this token is read-only").into_response()
            }
        };
        let (tenant, status) = (caller.actor.tenant.as_deref(), response.status().as_u16());
        tracing::info!(%peer, tenant, method, uri, status, "admin request");
        response
    });
    change.await.unwrap_or_else(|error| ApiError::unavailable(error).into_response())
}

/// Returns a new token, and what the directory stores of it.
pub fn make_for_tenant(tenant: &str) -> io::Result<(String, [u8; 32])> {
    let token = format!("{tenant}{TENANT_SEPARATOR}{}", random_token()?);
    let digest = digest_of(&token);
    Ok((token, digest))
}

impl Gate {
    /// `None` unless the request has one of the tokens.
    pub fn bearer(&self, headers: &HeaderMap) -> Option<Bearer> {
        let header = headers.get(header::AUTHORIZATION)?.as_bytes();
        let (scheme, token) = header.split_at_checked("bearer ".len())?;
        let token = Some(token.trim_ascii()).filter(|_| scheme.eq_ignore_ascii_case(b"bearer "))?;
        let is = |known: &str| bool::from(token.ct_eq(known.as_bytes()));
        let own = self.tokens.borrow();
        let bearer = is(&own.full).then_some(Bearer::Operator);
        let bearer = bearer.or(is(&own.read_only).then_some(Bearer::ReadOnly));
        bearer.or_else(|| self.tenant_of(str::from_utf8(token).ok()?))
    }

    fn tenant_of(&self, token: &str) -> Option<Bearer> {
        let ((tenant, _), digest) = (token.split_once(TENANT_SEPARATOR)?, digest_of(token));
        let known = self.node.shared.catalog.read().tenants().get(tenant)?.token?;
        let namespace = Namespace::new(tenant).ok().filter(|_| known.ct_eq(&digest).into())?;
        Some(Bearer::Tenant(namespace, digest))
    }
}

impl Tokens {
    /// Reads the configured files, or else those in the data folder, which are made if need be.
    pub fn load(Config { admin, node, .. }: &Config) -> Result<Self, Error> {
        let load = |key, named: &Option<PathBuf>, default| {
            let path = named.clone().unwrap_or_else(|| node.data_dir.join(default));
            let token = if named.is_some() { read_secret(&path) } else { read_or_create(&path) };
            token.map(|token| (token, path.clone())).map_err(|it| Error::file(key, &path, it))
        };
        let (full, _) = load(FULL_KEY, &admin.token_file, "admin.token")?;
        let (read_only, path) =
            load(READ_ONLY_KEY, &admin.read_only_token_file, "read-only.token")?;
        if read_only == full {
            let cause = io::Error::other("it holds the same token as admin.token_file");
            return Err(Error::file(READ_ONLY_KEY, &path, cause));
        }
        Ok(Self { full, read_only })
    }

    /// Tries the files that are configured.
    pub fn check(config @ Config { admin, .. }: &Config) -> Result<(), Error> {
        let (key, path) = match (&admin.token_file, &admin.read_only_token_file) {
            (Some(_), Some(_)) => return Self::load(config).map(drop),
            (Some(path), None) => (FULL_KEY, path),
            (None, Some(path)) => (READ_ONLY_KEY, path),
            (None, None) => return Ok(()),
        };
        read_secret(path).map(drop).map_err(|cause| Error::file(key, path, cause))
    }
}

fn digest_of(token: &str) -> [u8; 32] {
    digest(&SHA256, token.as_bytes()).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn random_token() -> io::Result<String> {
    let mut random = [0_u8; 24];
    getrandom::fill(&mut random)?;
    Ok(hex::encode(random))
}

/// For a file that the broker has made. One that is damaged would lock the operator out.
fn read_or_create(path: &Path) -> io::Result<String> {
    match read_secret(path) {
        Ok(token) if !token.contains(char::is_control) => return Ok(token),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) if error.raw_os_error().is_some() => return Err(error),
        Ok(_) | Err(_) => tracing::warn!("{} is damaged, and gets a new token", path.display()),
    }
    create(path)
}

fn create(path: &Path) -> io::Result<String> {
    let token = random_token()?;
    // A crash must not leave an empty file under the real name.
    let temporary = path.with_extension("draft");
    let mut file =
        OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
    writeln!(file, "{token}")?;
    file.sync_all()?;
    fs::rename(temporary, path)?;
    Ok(token)
}
