//! `[auth]`: who may connect, and what they may do.

use std::path::PathBuf;
use std::time::Duration;

use hyper::Uri;
use toml::Value;

use super::error::Mistakes;
use super::reader::Section;
use super::value::{self, Count, Period};
use super::{Config, Listener};
use crate::Authenticator;

const LEEWAY: Period = Period(Duration::ZERO, Duration::from_secs(3600));
const HTTP_TIMEOUT: Period = Period(Duration::from_millis(1), Duration::from_secs(3600));
const CACHE_TTL: Period = Period(Duration::ZERO, Duration::from_secs(7 * 86_400));
const CACHE_ENTRIES: Count = Count(1, 100_000_000);

const METHODS: &[(&str, Method)] = &[
    ("password", Method::Password),
    ("scram", Method::Scram),
    ("jwt", Method::Jwt),
    ("http", Method::Http),
];

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Auth {
    /// `None` allows anonymous clients only on a loopback listener that has no way to log in.
    pub allow_anonymous: Option<bool>,
    /// In Mosquitto's format.
    pub password_file: Option<PathBuf>,
    /// In Mosquitto's format. `None` allows every topic.
    pub acl_file: Option<PathBuf>,
    /// Whether SUBACK refuses a filter through which nothing may be read.
    pub check_subscriptions: bool,
    /// Whether a client may take the session of another user by presenting its client id.
    pub allow_takeover_across_users: bool,
    pub jwt: Option<Jwt>,
    pub http: Option<HttpAuth>,
    /// An embedding program's own check, which is asked first unless a certificate names the user.
    pub authenticator: Option<Authenticator>,
}

/// Where one listener differs from [`Auth`]. What is `None` is taken from there.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ListenerAuth {
    pub allow_anonymous: Option<bool>,
    pub password_file: Option<PathBuf>,
    pub acl_file: Option<PathBuf>,
    /// `None` is all that are configured.
    pub methods: Option<Vec<Method>>,
}

/// A way to log in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    Password,
    Scram,
    Jwt,
    Http,
}

/// Accepts a JSON Web Token as the password. At least one of the three files is needed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Jwt {
    /// An HMAC secret.
    pub secret_file: Option<PathBuf>,
    /// An RSA, EC or Ed25519 public key, as PEM.
    pub key_file: Option<PathBuf>,
    pub jwks_file: Option<PathBuf>,
    /// `None` accepts only tokens that name no audience.
    pub audience: Option<String>,
    pub issuer: Option<String>,
    pub user_claim: String,
    pub publish_claim: String,
    pub subscribe_claim: String,
    /// How far the issuer's clock may be from ours.
    pub leeway: Duration,
}

/// Asks a web service whether a name and password are right.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct HttpAuth {
    pub url: String,
    /// Holds a bearer token to send with each request.
    pub token_file: Option<PathBuf>,
    /// `None` trusts the system's certificate authorities.
    pub ca_file: Option<PathBuf>,
    pub timeout: Duration,
    /// How long an acceptance is remembered.
    pub cache_ttl: Duration,
    pub cache_entries: usize,
}

impl Auth {
    pub(super) fn read(section: &Section) -> Self {
        let flag = |key| section.get(key, value::boolean);
        Self {
            allow_anonymous: flag("allow_anonymous"),
            password_file: section.path("password_file"),
            acl_file: section.path("acl_file"),
            check_subscriptions: flag("check_subscriptions").unwrap_or_default(),
            allow_takeover_across_users: flag("allow_takeover_across_users").unwrap_or_default(),
            jwt: Jwt::read(&section.section("jwt")),
            http: HttpAuth::read(&section.section("http")),
            authenticator: None,
        }
    }
}

impl ListenerAuth {
    pub(super) fn read(section: &Section) -> Self {
        Self {
            allow_anonymous: section.get("allow_anonymous", value::boolean),
            password_file: section.path("password_file"),
            acl_file: section.path("acl_file"),
            methods: section.get("methods", methods),
        }
    }
}

impl Default for Jwt {
    fn default() -> Self {
        Self {
            secret_file: None,
            key_file: None,
            jwks_file: None,
            audience: None,
            issuer: None,
            user_claim: "sub".into(),
            publish_claim: "publish".into(),
            subscribe_claim: "subscribe".into(),
            leeway: Duration::from_secs(5),
        }
    }
}

impl Jwt {
    fn read(section: &Section) -> Option<Self> {
        let mut jwt = Self {
            secret_file: section.path("secret_file"),
            key_file: section.path("key_file"),
            jwks_file: section.path("jwks_file"),
            audience: section.get("audience", value::text),
            issuer: section.get("issuer", value::text),
            ..Self::default()
        };
        section.set("user_claim", value::text, &mut jwt.user_claim);
        section.set("publish_claim", value::text, &mut jwt.publish_claim);
        section.set("subscribe_claim", value::text, &mut jwt.subscribe_claim);
        section.set("leeway", LEEWAY.parse(), &mut jwt.leeway);
        section.is_present().then_some(jwt)
    }

    fn check(&self, mistakes: &mut Mistakes) {
        if self.secret_file.is_none() && self.key_file.is_none() && self.jwks_file.is_none() {
            mistakes.add("auth.jwt", "needs secret_file, key_file or jwks_file");
        }
        mistakes.check("auth.jwt.leeway", LEEWAY.check(self.leeway));
    }
}

impl HttpAuth {
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            token_file: None,
            ca_file: None,
            timeout: Duration::from_secs(5),
            cache_ttl: Duration::from_secs(60),
            cache_entries: 10_000,
        }
    }

    /// An error does not quote the URL, which may hold a secret.
    pub(crate) fn uri(&self) -> Result<Uri, String> {
        let is_web = |uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https"));
        let uri = self.url.trim().parse().ok().filter(is_web);
        let uri = uri.ok_or("must be a URL that starts with http:// or https://")?;
        if uri.authority().is_some_and(|authority| authority.as_str().contains('@')) {
            return Err("must not hold a name or password; use token_file".into());
        }
        Ok(uri)
    }

    fn read(section: &Section) -> Option<Self> {
        let mut http = Self::new(section.require("url", value::text).unwrap_or_default());
        (http.token_file, http.ca_file) = (section.path("token_file"), section.path("ca_file"));
        section.set("timeout", HTTP_TIMEOUT.parse(), &mut http.timeout);
        section.set("cache_ttl", CACHE_TTL.parse(), &mut http.cache_ttl);
        section.set("cache_entries", CACHE_ENTRIES.parse(), &mut http.cache_entries);
        section.is_present().then_some(http)
    }

    fn check(&self, mistakes: &mut Mistakes) {
        mistakes.check("auth.http.url", self.uri());
        mistakes.check("auth.http.timeout", HTTP_TIMEOUT.check(self.timeout));
        mistakes.check("auth.http.cache_ttl", CACHE_TTL.check(self.cache_ttl));
        mistakes.check("auth.http.cache_entries", CACHE_ENTRIES.check(self.cache_entries));
    }
}

impl Config {
    /// Whether a client may connect to this listener without credentials.
    pub(crate) fn allows_anonymous(&self, listener: &Listener) -> bool {
        let by_default =
            || !self.has_login(listener) && (listener.is_local() || listener.demands_certificate());
        listener.auth.allow_anonymous.or(self.auth.allow_anonymous).unwrap_or_else(by_default)
    }

    /// Whether the operator has said so, and asks for no certificate either.
    pub(crate) fn is_open_to_anyone(&self, listener: &Listener) -> bool {
        listener.auth.allow_anonymous.or(self.auth.allow_anonymous) == Some(true)
            && !listener.demands_certificate()
    }

    /// Whether `method` is configured, and this listener takes it.
    pub(crate) fn offers(&self, listener: &Listener, method: Method) -> bool {
        let is_configured = match method {
            Method::Password | Method::Scram => self.password_file(listener).is_some(),
            Method::Jwt => self.auth.jwt.is_some(),
            Method::Http => self.auth.http.is_some(),
        };
        is_configured && listener.auth.methods.as_ref().is_none_or(|list| list.contains(&method))
    }

    pub(crate) fn has_login(&self, listener: &Listener) -> bool {
        self.auth.authenticator.is_some() || self.has_method(listener)
    }

    pub(crate) fn has_method(&self, listener: &Listener) -> bool {
        METHODS.iter().any(|&(_, method)| self.offers(listener, method))
    }

    pub(crate) fn password_file<'a>(&'a self, listener: &'a Listener) -> Option<&'a PathBuf> {
        listener.auth.password_file.as_ref().or(self.auth.password_file.as_ref())
    }
}

pub(super) fn check(config: &Config, mistakes: &mut Mistakes) {
    config.auth.jwt.iter().for_each(|jwt| jwt.check(mistakes));
    config.auth.http.iter().for_each(|http| http.check(mistakes));
    for (index, listener) in config.listeners.iter().enumerate() {
        let chosen = listener.auth.methods.as_deref().unwrap_or_default();
        for (name, method) in METHODS {
            if chosen.contains(method) && !config.offers(listener, *method) {
                let needed = match method {
                    Method::Password | Method::Scram => "a password_file",
                    Method::Jwt => "[auth.jwt]",
                    Method::Http => "[auth.http]",
                };
                let key = format!("listeners[{index}].auth.methods");
                mistakes.add(key, format!("{name:?} needs {needed}"));
            }
        }
        let is_decided = listener.auth.allow_anonymous.or(config.auth.allow_anonymous).is_some();
        if !is_decided && !config.allows_anonymous(listener) && !config.has_login(listener) {
            let local = if listener.proxies.is_empty() { "" } else { " with no proxies" };
            let advice = format!(
                "set auth.allow_anonymous = true to let anyone in, set auth.password_file, or \
                 bind to 127.0.0.1{local}"
            );
            let message =
                format!("{} is open to the network without a login; {advice}", listener.bind);
            mistakes.add(format!("listeners[{index}].bind"), message);
        }
    }
}

/// A list, or text with commas, since a variable holds nothing else.
fn methods(value: &Value) -> Result<Vec<Method>, String> {
    let names = match value {
        Value::Array(list) => list.clone(),
        other => value::text(other)?.split_terminator(',').map(Value::from).collect(),
    };
    names.iter().map(|name| value::choice(METHODS)(name)).collect()
}
