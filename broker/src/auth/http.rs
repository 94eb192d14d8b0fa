//! Asks a web service whether a name and password are right.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use foldhash::HashMap;
use http_body_util::{BodyExt, Limited};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Request, StatusCode, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use keelmq_protocol::{Reason, Violation};
use serde_json::json;
use tokio::time::timeout;

use super::answer::{Answer, Terms};
use super::checks::{Checks, unless_gone};
use super::failures::Source;
use super::fingerprint::{Fingerprint, fingerprint};
use super::line::Check;
use super::refusal::WRONG_PASSWORD;
use crate::config::{ClientTls, Credentials, HttpAuth, read_secret};
use crate::error::Error;
use crate::transport::{self, FileError};

/// More logins wait, so that a reconnecting fleet does not flood the service.
const MAX_REQUESTS: u32 = 32;

/// No yes is longer.
const MAX_BODY_BYTES: usize = 64 << 10;

const UNAVAILABLE: Violation =
    Violation::new(Reason::ServerUnavailable, "the login cannot be checked now (auth.http)");

const TOO_SLOW: &str = "no answer has come within auth.http.timeout";

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct LoginService {
    settings: HttpAuth,
    uri: Uri,
    headers: HeaderMap,
    client: Client<HttpsConnector<HttpConnector>, String>,
    /// The work of each is the body of its request.
    checks: Checks<String, Terms>,
    cache: Mutex<Cache>,
}

/// The requests that were accepted. All live equally long, so the oldest is the first to go.
#[derive(Default)]
struct Cache {
    accepted: HashMap<Fingerprint, Terms>,
    by_age: VecDeque<(Instant, Fingerprint)>,
}

impl LoginService {
    pub fn load(settings: &HttpAuth) -> Result<Self, Error> {
        let uri = settings.uri().expect("the config has been validated");
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(path) = &settings.token_file {
            let value =
                bearer(path).map_err(|cause| Error::file("auth.http.token_file", path, cause));
            headers.insert(AUTHORIZATION, value?);
        }
        let mut tls = ClientTls::default();
        tls.ca_file.clone_from(&settings.ca_file);
        let tls = transport::client_config(&tls).map_err(|FileError { path, cause, .. }| {
            Error::file("auth.http.ca_file", &path, io::Error::other(cause))
        })?;
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        let client = Client::builder(TokioExecutor::new()).build(connector.enable_http1().build());
        let (checks, cache) = (Checks::new(MAX_REQUESTS), Mutex::default());
        Ok(Self { settings: settings.clone(), uri, headers, client, checks, cache })
    }

    pub async fn check(
        self: &Arc<Self>,
        source: Source,
        credentials: &Credentials,
    ) -> Result<Terms, Violation> {
        let body = describe(credentials);
        let key = fingerprint(&[body.as_bytes()]);
        if let Some(terms) = self.cache().accepted.get(&key) {
            return Ok(terms.clone());
        }
        unless_gone().await;
        let outcome = self.checks.ask(Check { credentials: key, source, work: body }, || {
            tokio::spawn(self.clone().run());
            true
        });
        let outcome = timeout(self.settings.timeout, outcome).await;
        outcome.map_err(|_| unavailable(TOO_SLOW))?.when_due().await
    }

    /// A task of its own, so that a yes is remembered even if its client has given up.
    async fn run(self: Arc<Self>) {
        while let Some(mut turn) = self.checks.next_turn() {
            let (body, started) = (std::mem::take(&mut turn.check.work), Instant::now());
            let verdict = self.ask(turn.check.credentials, body).await;
            self.checks.finish(turn, verdict, started.elapsed());
        }
    }

    async fn ask(&self, key: Fingerprint, body: String) -> Result<Terms, Violation> {
        let cause = match timeout(self.settings.timeout, self.post(body)).await {
            Ok(Ok(Answer::Yes(terms))) => {
                self.remember(key, terms.clone());
                return Ok(terms);
            }
            Ok(Ok(Answer::No)) => return Err(WRONG_PASSWORD),
            Ok(Ok(Answer::Unclear(why))) => why,
            Ok(Err(error)) => {
                let first: &(dyn std::error::Error + 'static) = &*error;
                let chain = std::iter::successors(Some(first), |error| error.source());
                let explain = |error| {
                    transport::explain_distrust(error, "auth.http.ca_file")
                        .unwrap_or_else(|| error.to_string())
                };
                chain.map(explain).collect::<Vec<_>>().join(": ")
            }
            Err(_) => TOO_SLOW.into(),
        };
        Err(unavailable(&cause))
    }

    async fn post(&self, body: String) -> Result<Answer, Failure> {
        let mut request = Request::post(&self.uri).body(body)?;
        *request.headers_mut() = self.headers.clone();
        let (head, body) = self.client.request(request).await?.into_parts();
        // Whatever the status, reading the body lets the connection serve again.
        let body = Limited::new(body, MAX_BODY_BYTES).collect().await;
        Ok(match head.status {
            StatusCode::OK => Answer::read(&body?.to_bytes()),
            StatusCode::NO_CONTENT => Answer::Yes(Terms::default()),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Answer::No,
            status => Answer::Unclear(format!("it answered {status}")),
        })
    }

    fn remember(&self, key: Fingerprint, terms: Terms) {
        let mut cache = self.cache();
        if cache.accepted.insert(key, terms).is_none() {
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

fn unavailable(cause: &str) -> Violation {
    tracing::warn!(cause, "the service at auth.http.url has failed");
    UNAVAILABLE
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
