//! Asks a web service whether a name and password are right.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use foldhash::HashSet;
use http_body_util::{BodyExt, Limited};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Request, StatusCode, Uri};
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use keelmq_protocol::{Reason, Violation};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::fingerprint::{Fingerprint, fingerprint};
use super::{Credentials, WRONG_PASSWORD};
use crate::config::{HttpAuth, read_secret};
use crate::{Error, transport};

/// More logins wait, so that a reconnecting fleet does not flood the service.
const MAX_REQUESTS: usize = 32;

/// An answer's body means nothing, but reading it lets the connection serve again.
const MAX_BODY_BYTES: usize = 64 << 10;

const UNAVAILABLE: Violation =
    Violation::new(Reason::ServerUnavailable, "the login cannot be checked now (auth.http)");

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct Endpoint {
    settings: HttpAuth,
    uri: Uri,
    headers: HeaderMap,
    client: Client<HttpsConnector<HttpConnector>, String>,
    places: Semaphore,
    cache: Mutex<Cache>,
}

/// The requests that were accepted. All live equally long, so the oldest is the first to go.
#[derive(Default)]
struct Cache {
    accepted: HashSet<Fingerprint>,
    by_age: VecDeque<(Instant, Fingerprint)>,
}

impl Endpoint {
    pub fn load(settings: &HttpAuth) -> Result<Self, Error> {
        let uri = settings.uri().expect("the config has been validated");
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(path) = &settings.token_file {
            let value =
                bearer(path).map_err(|cause| Error::file("auth.http.token_file", path, cause));
            headers.insert(AUTHORIZATION, value?);
        }
        let tls = trust(settings.ca_file.as_deref(), &uri).map_err(|cause| {
            let path = settings.ca_file.as_deref().unwrap_or("the system's certificates".as_ref());
            Error::file("auth.http.ca_file", path, cause)
        })?;
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        let client = Client::builder(TokioExecutor::new()).build(connector.enable_http1().build());
        let (places, cache) = (Semaphore::new(MAX_REQUESTS), Mutex::default());
        Ok(Self { settings: settings.clone(), uri, headers, client, places, cache })
    }

    pub async fn check(&self, credentials: &Credentials) -> Result<(), Violation> {
        let body = describe(credentials);
        let key = fingerprint(&[body.as_bytes()]);
        if self.cache().accepted.contains(&key) {
            return Ok(());
        }
        let cause = match tokio::time::timeout(self.settings.timeout, self.post(body)).await {
            Ok(Ok(StatusCode::OK | StatusCode::NO_CONTENT)) => {
                self.remember(key);
                return Ok(());
            }
            Ok(Ok(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) => return Err(WRONG_PASSWORD),
            Ok(Ok(status)) => format!("it answered {status}"),
            Ok(Err(error)) => {
                let first: &dyn std::error::Error = &*error;
                let chain = std::iter::successors(Some(first), |error| error.source());
                chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
            }
            Err(_) => "no answer has come within auth.http.timeout".into(),
        };
        tracing::warn!(cause, "the service at auth.http.url has failed");
        Err(UNAVAILABLE)
    }

    async fn post(&self, body: String) -> Result<StatusCode, Failure> {
        let _place = self.places.acquire().await?;
        let mut request = Request::post(&self.uri).body(body)?;
        *request.headers_mut() = self.headers.clone();
        let (head, body) = self.client.request(request).await?.into_parts();
        _ = Limited::new(body, MAX_BODY_BYTES).collect().await;
        Ok(head.status)
    }

    fn remember(&self, key: Fingerprint) {
        let mut cache = self.cache();
        if cache.accepted.insert(key) {
            cache.by_age.push_back((Instant::now(), key));
        }
    }

    /// Without the entries that are too old or too many.
    fn cache(&self) -> MutexGuard<'_, Cache> {
        let HttpAuth { cache_ttl, cache_entries, .. } = self.settings;
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        while let Some(&(since, key)) = cache.by_age.front()
            && (since.elapsed() >= cache_ttl || cache.by_age.len() > cache_entries)
        {
            cache.by_age.pop_front();
            cache.accepted.remove(&key);
        }
        cache
    }
}

fn describe(credentials: &Credentials) -> String {
    let Credentials { client_id, username, password, peer, .. } = credentials;
    let mut body = json!({ "client_id": client_id, "username": username, "address": peer.ip() });
    match password.as_deref().map(|bytes| str::from_utf8(bytes).or(Err(bytes))).transpose() {
        Ok(text) => body["password"] = text.into(),
        Err(bytes) => body["password_base64"] = BASE64_STANDARD.encode(bytes).into(),
    }
    body.to_string()
}

fn bearer(path: &Path) -> io::Result<HeaderValue> {
    let value = HeaderValue::try_from(format!("Bearer {}", read_secret(path)?));
    let mut value = value.map_err(|_| io::Error::other("a token is one line of text"))?;
    value.set_sensitive(true);
    Ok(value)
}

fn trust(ca_file: Option<&Path>, uri: &Uri) -> io::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(transport::provider());
    let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    let mut roots = RootCertStore::empty();
    if let Some(path) = ca_file {
        let pem = std::fs::read(path)?;
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&pem).flatten());
        if roots.is_empty() {
            return Err(io::Error::other("there is no PEM certificate in it"));
        }
    } else if uri.scheme_str() == Some("https") {
        return Ok(builder.with_native_roots()?.with_no_client_auth());
    }
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}
