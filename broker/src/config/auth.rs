//! `[auth]`: who may connect, and what they may do.

use std::path::PathBuf;
use std::time::Duration;

use hyper::Uri;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::authenticator::Authenticator;
use super::error::Mistakes;
use super::listener::Listener;
use super::root::Config;
use super::value::{DAY, FilePath, HOUR, Period};

/// Who may connect, and what they may do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Auth {
    /// Whether clients may connect without logging in. Default: only on a listener that has no way
    /// to log in, and either is on loopback without proxies or requires client certificates.
    pub allow_anonymous: Option<bool>,
    /// Whether the users that are stored in the broker may log in.
    pub users: bool,
    /// Users and their password hashes, in Mosquitto's format.
    #[serde(with = "FilePath")]
    pub password_file: Option<PathBuf>,
    /// Who may use which topics, in Mosquitto's format. Default: every topic is allowed.
    #[serde(with = "FilePath")]
    pub acl_file: Option<PathBuf>,
    /// Whether SUBACK refuses a filter that matches no topic that the client may read.
    pub check_subscriptions: bool,
    /// Whether a client may take the session of another user by presenting its client id.
    pub allow_takeover_across_users: bool,
    /// Whether a client's user name replaces its client id. A client without a name is refused.
    pub client_id_from_user: bool,
    /// If there are any, a client is refused unless its client id starts with one of them.
    pub client_id_prefixes: Vec<String>,
    /// Whether a client may leave its client id empty, and be given one.
    pub allow_empty_client_id: bool,
    pub jwt: Option<Jwt>,
    pub http: Option<HttpAuth>,
    /// An embedding program's own check. It is asked first, unless a certificate names the user.
    #[serde(skip)]
    pub authenticator: Option<Authenticator>,
}

/// Login settings for one listener. A key that is not set is taken from `[auth]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ListenerAuth {
    /// Whether clients may connect without logging in.
    pub allow_anonymous: Option<bool>,
    /// Whether the users that are stored in the broker may log in.
    pub users: Option<bool>,
    /// Users and their password hashes, in Mosquitto's format.
    #[serde(with = "FilePath")]
    pub password_file: Option<PathBuf>,
    /// Who may use which topics, in Mosquitto's format.
    #[serde(with = "FilePath")]
    pub acl_file: Option<PathBuf>,
    /// The ways to log in that this listener accepts. Default: all that are configured.
    pub methods: Option<Vec<Method>>,
    /// Whether a client's user name replaces its client id. A client without a name is refused.
    pub client_id_from_user: Option<bool>,
    /// Whether a client may leave its client id empty, and be given one.
    pub allow_empty_client_id: Option<bool>,
}

/// A way to log in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    Password,
    Scram,
    Jwt,
    Http,
}

/// Accepts a JSON Web Token as the password. At least one of the three files is needed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Jwt {
    /// Holds an HMAC secret of at least 32 bytes.
    #[serde(with = "FilePath")]
    pub secret_file: Option<PathBuf>,
    /// Holds an RSA, EC or Ed25519 public key, as PEM.
    #[serde(with = "FilePath")]
    pub key_file: Option<PathBuf>,
    /// Holds a JSON Web Key Set.
    #[serde(with = "FilePath")]
    pub jwks_file: Option<PathBuf>,
    /// What `aud` must be or contain. Default: a token that has `aud` is refused.
    pub audience: Option<String>,
    /// What `iss` must be. Default: any issuer.
    pub issuer: Option<String>,
    /// The claim that holds the user name.
    pub user_claim: String,
    /// The claim that lists the filters that the client may publish to.
    pub publish_claim: String,
    /// The claim that lists the filters that the client may read.
    pub subscribe_claim: String,
    /// The claim that names the client's tenant. An empty name turns that off. Default: `tenant` if a
    /// listener takes stored users, and else none.
    pub tenant_claim: Option<String>,
    /// How far the issuer's clock may differ from the broker's.
    #[serde(with = "Period::<0, HOUR>")]
    pub leeway: Duration,
}

/// Asks a web service whether a name and password are right.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default = "HttpAuth::blank", deny_unknown_fields)]
#[schemars(extend("required" = ["url"]))]
#[non_exhaustive]
pub struct HttpAuth {
    /// Where to POST, over `http` or `https`.
    pub url: String,
    /// Holds a bearer token to send with each request.
    #[serde(with = "FilePath")]
    pub token_file: Option<PathBuf>,
    /// The certificate authorities to trust. Default: the system's.
    #[serde(with = "FilePath")]
    pub ca_file: Option<PathBuf>,
    /// How long one check may take, including its wait behind other checks.
    #[serde(with = "Period::<1, HOUR>")]
    pub timeout: Duration,
    /// How long an accepted login is remembered.
    #[serde(with = "Period::<0, { 7 * DAY }>")]
    pub cache_ttl: Duration,
    /// How many accepted logins are remembered.
    #[schemars(range(min = 1, max = 100_000_000))]
    pub cache_entries: usize,
}

impl Default for Auth {
    fn default() -> Self {
        Self {
            allow_anonymous: None,
            users: false,
            password_file: None,
            acl_file: None,
            check_subscriptions: false,
            allow_takeover_across_users: false,
            client_id_from_user: false,
            client_id_prefixes: Vec::new(),
            allow_empty_client_id: true,
            jwt: None,
            http: None,
            authenticator: None,
        }
    }
}

impl Config {
    /// Whether the user names of this listener's clients are checked. If not, all are anonymous.
    pub fn checks_user_names(&self, listener: &Listener) -> bool {
        self.has_login(listener) || listener.user_from().is_some()
    }
}

impl Auth {
    pub(super) fn check(&self, mistakes: &mut Mistakes) {
        if let Some(Jwt { secret_file: None, key_file: None, jwks_file: None, .. }) = self.jwt {
            mistakes.add("auth.jwt", "needs secret_file, key_file or jwks_file");
        }
        if self.client_id_prefixes.iter().any(String::is_empty) {
            mistakes.add("auth.client_id_prefixes", "has an empty prefix, which any client id has");
        }
        if let Some(http) = &self.http {
            mistakes.check("auth.http.url", http.uri());
        }
    }
}

impl Method {
    pub(super) const ALL: [Self; 4] = [Self::Password, Self::Scram, Self::Jwt, Self::Http];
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
            tenant_claim: None,
            leeway: Duration::from_secs(5),
        }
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

    /// The defaults for serde. The required keys get placeholders, which a file has to replace.
    fn blank() -> Self {
        Self::new("")
    }
}
