//! JSON Web Tokens, presented as the password.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use jsonwebtoken::crypto::{CryptoProvider, rust_crypto};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{JwkSet, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind, Header, Validation};
use keelmq_protocol::{Filter, Reason, Violation};
use keelmq_storage::{Identity, Scope};
use serde_json::{Map, Value};

use super::fingerprint::{Fingerprint, fingerprint};
use crate::Error;
use crate::config::{Jwt, read_secret};

/// RFC 7518, section 3.2.
const MIN_SECRET_BYTES: usize = 32;

/// Three thousand years from now, which a timer can still count to.
const LAST_EXPIRY_SECS: f64 = 1e11;

pub struct Tokens {
    settings: Jwt,
    keys: Vec<Key>,
}

struct Key {
    key: DecodingKey,
    id: Option<String>,
    /// `None` is any of the key's family.
    algorithm: Option<Algorithm>,
    fingerprint: Arc<Fingerprint>,
}

/// What a valid token says.
pub struct Token {
    pub identity: Identity,
    pub signed_by: Arc<Fingerprint>,
    pub lifetime: Duration,
}

impl Tokens {
    pub fn load(settings: &Jwt) -> Result<Self, Error> {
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
        Ok(Self { settings: settings.clone(), keys })
    }

    /// `None` if `password` is not a token at all.
    pub fn verify(&self, password: &[u8]) -> Option<Result<Token, Violation>> {
        let header = jsonwebtoken::decode_header(password).ok()?;
        let validation = self.validation(header.alg);
        for key in self.keys.iter().filter(|key| key.suits(&header)) {
            let detail = match jsonwebtoken::decode(password, &key.key, &validation) {
                Ok(token) => return Some(self.read_claims(&token.claims, key)),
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
            return Some(Err(refusal(detail)));
        }
        Some(Err(refusal("the token is not signed by a key of auth.jwt")))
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
        Ok(Token { identity, signed_by: key.fingerprint.clone(), lifetime })
    }
}

impl Key {
    fn new(key: DecodingKey) -> Self {
        let fingerprint = Arc::new(match key.kind() {
            DecodingKeyKind::SecretOrDer(bytes) => fingerprint(&[bytes]),
            DecodingKeyKind::RsaModulusExponent { n, e } => fingerprint(&[n, e]),
        });
        Self { key, id: None, algorithm: None, fingerprint }
    }

    /// The key decides the family, or else a public key could be passed off as an HMAC secret.
    fn suits(&self, header: &Header) -> bool {
        self.key.family().algorithms().contains(&header.alg)
            && self.algorithm.is_none_or(|algorithm| algorithm == header.alg)
            && self.id.as_ref().zip(header.kid.as_ref()).is_none_or(|(ours, theirs)| ours == theirs)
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

fn read_hmac_secret(path: &Path) -> io::Result<Vec<Key>> {
    let secret = read_secret(path)?;
    if secret.starts_with("-----BEGIN") {
        return Err(io::Error::other("this is a PEM key, which belongs in auth.jwt.key_file"));
    }
    if secret.len() < MIN_SECRET_BYTES {
        return Err(io::Error::other("an HMAC secret needs at least 32 bytes"));
    }
    Ok(vec![Key::new(DecodingKey::from_secret(secret.as_bytes()).map_err(io::Error::other)?)])
}

fn read_public_key(path: &Path) -> io::Result<Vec<Key>> {
    let text = fs::read_to_string(path)?;
    let readers = [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
    let key = readers.iter().find_map(|read| read(text.as_bytes()).ok());
    let key = key.filter(|_| !text.contains("PRIVATE KEY"));
    let problem = "this is not an RSA, EC or Ed25519 public key in PEM form";
    Ok(vec![Key::new(key.ok_or_else(|| io::Error::other(problem))?)])
}

/// Providers publish keys for other purposes in the same set, and those are passed over.
fn read_key_set(path: &Path) -> io::Result<Vec<Key>> {
    let text = fs::read_to_string(path)?;
    // The parser's own message could quote a secret.
    let set: JwkSet =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
            io::Error::other(format!("line {}: this is not a JSON Web Key Set", error.line()))
        })?;
    let usable = set.keys.iter().filter_map(|jwk| {
        if jwk.common.public_key_use.as_ref().is_some_and(|it| *it != PublicKeyUse::Signature) {
            return None;
        }
        let algorithm =
            jwk.common.key_algorithm.map(|it| it.to_string().parse()).transpose().ok()?;
        let key = Key::new(DecodingKey::from_jwk(jwk).ok()?);
        Some(Key { id: jwk.common.key_id.clone(), algorithm, ..key })
    });
    let keys = Some(Vec::from_iter(usable)).filter(|keys| !keys.is_empty());
    keys.ok_or_else(|| io::Error::other("the set has no key that verifies signatures"))
}

fn refusal(detail: &'static str) -> Violation {
    Violation::new(Reason::BadUserNameOrPassword, detail)
}
