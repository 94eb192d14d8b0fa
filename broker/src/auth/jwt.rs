//! JSON Web Tokens, presented as the password.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jsonwebtoken::crypto::{CryptoProvider, rust_crypto};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Header, Validation};
use keelmq_protocol::{Filter, Namespace, Reason, Violation};
use keelmq_storage::identity::{Identity, Scope};
use serde_json::{Map, Value};

use super::fingerprint::{Fingerprint, fingerprint};
use super::keys::{Key, read_hmac_secret, read_key_set, read_public_key};
use crate::config::Jwt;
use crate::error::Error;

/// Three thousand years from now, which a timer can still count to.
const LAST_EXPIRY_SECS: f64 = 1e11;

pub struct Tokens {
    settings: Jwt,
    tenant_claim: Option<String>,
    keys: Vec<Key>,
}

/// What a valid token says.
pub struct Token {
    pub identity: Identity,
    pub signed_by: Arc<Fingerprint>,
    pub lifetime: Duration,
    pub tenant: Option<Arc<str>>,
    /// Its `jti`.
    pub id: Option<Box<str>>,
}

impl Tokens {
    pub fn load(settings: &Jwt, has_stored_users: bool) -> Result<Self, Error> {
        // Many issuers have a claim of this name for a purpose of their own.
        let default = Some("tenant").filter(|_| has_stored_users);
        let tenant_claim = settings.tenant_claim.as_deref().or(default).filter(|it| !it.is_empty());
        // An embedding program may have turned on a second provider, and then none is the default.
        if CryptoProvider::try_get_default().is_none() {
            _ = rust_crypto::DEFAULT_PROVIDER.install_default();
        }
        type Read = fn(&Path) -> io::Result<Vec<Key>>;
        let sources: [(_, _, Read); 3] = [
            ("auth.jwt.secret_file", &settings.secret_file, read_hmac_secret),
            ("auth.jwt.key_file", &settings.key_file, read_public_key),
            ("auth.jwt.jwks_file", &settings.jwks_file, read_key_set),
        ];
        let mut keys = Vec::new();
        for (setting, path, read) in sources {
            let Some(path) = path else { continue };
            keys.extend(read(path).map_err(|cause| Error::file(setting, path, cause))?);
        }
        // A token was accepted under these too, so its client must not outlast a change to them.
        let [audience, issuer, claim] =
            [settings.audience.as_deref(), settings.issuer.as_deref(), tenant_claim]
                .map(|it| it.unwrap_or_default().as_bytes());
        for key in &mut keys {
            key.fingerprint = fingerprint(&[&*key.fingerprint, audience, issuer, claim]).into();
        }
        Ok(Self { settings: settings.clone(), tenant_claim: tenant_claim.map(String::from), keys })
    }

    /// `None` if `password` is not a token at all.
    pub fn header_of(password: &[u8]) -> Option<Header> {
        jsonwebtoken::decode_header(password).ok()
    }

    pub fn verify(&self, header: &Header, password: &[u8]) -> Result<Token, Violation> {
        let validation = self.validation(header.alg);
        for key in self.keys.iter().filter(|key| key.suits(header)) {
            let detail = match jsonwebtoken::decode(password, &key.key, &validation) {
                Ok(token) => return self.read_claims(&token.claims, key),
                Err(error) => match error.kind() {
                    ErrorKind::ExpiredSignature => "the token has expired",
                    ErrorKind::ImmatureSignature => "the token is not valid yet",
                    ErrorKind::InvalidAudience => "the token's aud is not auth.jwt.audience",
                    ErrorKind::InvalidIssuer => "the token's iss is not auth.jwt.issuer",
                    ErrorKind::MissingRequiredClaim(claim) => match &**claim {
                        "aud" => "the token has no aud",
                        "iss" => "the token has no iss",
                        _ => "the token has no exp",
                    },
                    ErrorKind::InvalidClaimFormat(_) | ErrorKind::Json(_) => {
                        "the token is malformed"
                    }
                    _ => continue,
                },
            };
            return Err(refusal(detail));
        }
        Err(refusal("the token is not signed by a key of auth.jwt"))
    }

    pub fn trusts(&self, signed_by: &Fingerprint) -> bool {
        self.keys.iter().any(|key| *key.fingerprint == *signed_by)
    }

    fn validation(&self, algorithm: Algorithm) -> Validation {
        let mut validation = Validation::new(algorithm);
        (validation.leeway, validation.validate_nbf) = (self.settings.leeway.as_secs(), true);
        if let Some(audience) = &self.settings.audience {
            validation.set_audience(&[audience]);
            validation.required_spec_claims.insert("aud".into());
        }
        if let Some(issuer) = &self.settings.issuer {
            validation.set_issuer(&[issuer]);
            validation.required_spec_claims.insert("iss".into());
        }
        validation
    }

    fn read_claims(&self, claims: &Map<String, Value>, key: &Key) -> Result<Token, Violation> {
        let Jwt { user_claim, publish_claim, subscribe_claim, leeway, .. } = &self.settings;
        let user = claims.get(user_claim).and_then(Value::as_str).filter(|user| !user.is_empty());
        let user = user.ok_or(refusal("the token names no user (auth.jwt.user_claim)"))?;
        let scope = match (claims.get(publish_claim), claims.get(subscribe_claim)) {
            (None, None) => None,
            (publish, subscribe) => {
                Some(Scope::Topics { publish: patterns(publish)?, subscribe: patterns(subscribe)? })
            }
        };
        let expiry = claims.get("exp").and_then(Value::as_f64).unwrap_or_default();
        let expiry = Duration::from_secs_f64(expiry.clamp(0.0, LAST_EXPIRY_SECS)) + *leeway;
        let lifetime = expiry.saturating_sub(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        if lifetime.is_zero() {
            return Err(refusal("the token has expired"));
        }
        let identity = Identity { user: Some(user.into()), scope: scope.map(Arc::new) };
        let tenant =
            self.tenant_claim.as_ref().and_then(|it| claims.get(it)).filter(|it| !it.is_null());
        let tenant =
            tenant.map(|name| Namespace::new(name.as_str().unwrap_or_default())).transpose();
        let tenant = tenant
            .or(Err(refusal("the token's tenant is no valid name (auth.jwt.tenant_claim)")))?;
        // Some issuers number their tokens.
        let id =
            claims.get("jti").map(|id| id.as_str().map_or_else(|| id.to_string(), String::from));
        Ok(Token {
            identity,
            signed_by: key.fingerprint.clone(),
            lifetime,
            tenant: tenant.map(|it| it.tenant().into()),
            id: id.map(Box::from),
        })
    }
}

/// A list of topic filters, or one.
fn patterns(claim: Option<&Value>) -> Result<Vec<String>, Violation> {
    let list = claim.and_then(Value::as_array).map_or(Vec::from_iter(claim), Vec::from_iter);
    let pattern = |value: &Value| {
        let filter = Filter::parse(value.as_str()?).ok().filter(|it| it.group.is_none())?;
        Some(filter.pattern.to_owned())
    };
    let patterns: Option<_> = list.into_iter().map(pattern).collect();
    patterns.ok_or(refusal("the token's topics are not a list of topic filters"))
}

fn refusal(detail: &'static str) -> Violation {
    Violation::new(Reason::BadUserNameOrPassword, detail)
}
