//! Checks the bearer token of each request, and logs the requests that ask for a change.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use tokio::sync::watch;

use super::error::ApiError;
use crate::config::{Config, read_secret};
use crate::error::Error;

const FULL_KEY: &str = "admin.token_file";
const READ_ONLY_KEY: &str = "admin.read_only_token_file";

pub struct Tokens {
    full: String,
    read_only: String,
}

/// Which token a request has come with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Full,
    ReadOnly,
}

pub async fn authorize(
    State(tokens): State<watch::Receiver<Tokens>>,
    Extension(peer): Extension<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Response {
    let Some(role) = tokens.borrow().role(request.headers()) else {
        let cause = "this needs `Authorization: Bearer TOKEN`, with a token of this node";
        let refusal = ApiError::new(StatusCode::UNAUTHORIZED, cause);
        return ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response();
    };
    request.extensions_mut().insert(role);
    if request.method().is_safe() {
        return next.run(request).await;
    }
    // In a task of its own, a change is finished and logged even if the caller hangs up.
    let change = tokio::spawn(async move {
        let (method, uri) = (request.method().to_string(), request.uri().to_string());
        let response = match role {
            Role::Full => next.run(request).await,
            Role::ReadOnly => {
                ApiError::new(StatusCode::FORBIDDEN, "this token is read-only").into_response()
            }
        };
        tracing::info!(%peer, method, uri, status = response.status().as_u16(), "admin request");
        response
    });
    change.await.unwrap_or_else(|error| ApiError::unavailable(error).into_response())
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

    /// `None` unless the request has one of the tokens.
    pub fn role(&self, headers: &HeaderMap) -> Option<Role> {
        let header = headers.get(header::AUTHORIZATION)?.as_bytes();
        let (scheme, token) = header.split_at_checked("bearer ".len())?;
        let is = |known: &str| bool::from(token.trim_ascii().ct_eq(known.as_bytes()));
        let role = is(&self.full).then_some(Role::Full);
        let role = role.or(is(&self.read_only).then_some(Role::ReadOnly));
        role.filter(|_| scheme.eq_ignore_ascii_case(b"bearer "))
    }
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
    let mut random = [0_u8; 24];
    getrandom::fill(&mut random).map_err(|error| io::Error::other(error.to_string()))?;
    let token: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
    // A crash must not leave an empty file under the real name.
    let temporary = path.with_extension("draft");
    let mut file =
        OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
    writeln!(file, "{token}")?;
    file.sync_all()?;
    fs::rename(temporary, path)?;
    Ok(token)
}
