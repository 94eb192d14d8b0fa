//! The keys that verify tokens. One that is weak or damaged never gets as far as a token.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use jsonwebtoken::jwk::{
    AlgorithmParameters, EllipticCurve, Jwk, JwkSet, KeyOperations, PublicKeyUse,
};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, DecodingKeyKind, Header};
use rsa::BoxedUint;
use rsa::pkcs1::DecodeRsaPublicKey;
use rsa::traits::PublicKeyParts;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::Decode;
use x509_cert::ext::pkix::KeyUsage;

use super::fingerprint::{Fingerprint, fingerprint};
use crate::config::read_secret;

/// From the least that RFC 7518 allows to the most that the library verifies with.
const RSA_BITS: RangeInclusive<u32> = 2048..=8192;

pub struct Key {
    pub key: DecodingKey,
    pub fingerprint: Arc<Fingerprint>,
    id: Option<String>,
    /// `None` is any of the key's family.
    algorithm: Option<Algorithm>,
}

impl Key {
    /// The key decides the family, or else a public key could be passed off as an HMAC secret.
    pub fn suits(&self, header: &Header) -> bool {
        self.key.family().algorithms().contains(&header.alg)
            && self.algorithm.is_none_or(|algorithm| algorithm == header.alg)
            && self.id.as_ref().zip(header.kid.as_ref()).is_none_or(|(ours, theirs)| ours == theirs)
    }

    fn new(key: DecodingKey, algorithm: Option<Algorithm>) -> Result<Self, String> {
        if let Some(algorithm) = algorithm.filter(|it| !key.family().algorithms().contains(it)) {
            return Err(format!("its alg {algorithm:?} is for another kind of key"));
        }
        let bytes = key.try_get_as_bytes().unwrap_or_default();
        match key.family() {
            AlgorithmFamily::Hmac => check_hmac(bytes, algorithm),
            AlgorithmFamily::Rsa => check_rsa(key.kind()),
            AlgorithmFamily::Ec => check_ec(&key, algorithm),
            AlgorithmFamily::Ed => check_ed25519(bytes),
        }?;
        let fingerprint = Arc::new(match key.kind() {
            DecodingKeyKind::SecretOrDer(bytes) => fingerprint(&[bytes]),
            DecodingKeyKind::RsaModulusExponent { n, e } => fingerprint(&[n, e]),
        });
        Ok(Self { key, fingerprint, id: None, algorithm })
    }

    fn from_jwk(jwk: &Jwk) -> Result<Self, String> {
        let key = DecodingKey::from_jwk(jwk).or(Err("it is empty, or is not in base64url"))?;
        let algorithm = jwk.common.key_algorithm.and_then(|it| it.try_into().ok());
        Ok(Self { id: jwk.common.key_id.clone(), ..Self::new(key, algorithm)? })
    }
}

pub fn read_hmac_secret(path: &Path) -> io::Result<Vec<Key>> {
    let secret = read_secret(path)?;
    // Whoever knows a public key could sign with it as a secret.
    if secret.contains("-----BEGIN") {
        return Err(io::Error::other("this is a PEM key, which belongs in auth.jwt.key_file"));
    }
    if secret.contains("\"kty\"") {
        return Err(io::Error::other(
            "this is a JSON Web Key, which belongs in auth.jwt.jwks_file",
        ));
    }
    let key = DecodingKey::from_secret(secret.as_bytes()).map_err(io::Error::other)?;
    Ok(vec![Key::new(key, None).map_err(io::Error::other)?])
}

pub fn read_public_key(path: &Path) -> io::Result<Vec<Key>> {
    let text = fs::read_to_string(path)?;
    let readers = [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
    let key = readers.iter().find_map(|read| read(text.as_bytes()).ok());
    let key = key.filter(|_| !text.contains("PRIVATE KEY"));
    let problem = "this is not an RSA, EC or Ed25519 public key in PEM form";
    let key = key.ok_or_else(|| io::Error::other(problem))?;
    if certified_usage(&text).is_some_and(|it| !it.digital_signature()) {
        return Err(io::Error::other("the certificate's key usage does not allow signatures"));
    }
    Ok(vec![Key::new(key, None).map_err(io::Error::other)?])
}

/// Providers publish keys for other purposes in the same set, so those are only left out.
pub fn read_key_set(path: &Path) -> io::Result<Vec<Key>> {
    let text = fs::read_to_string(path)?;
    // The parser's own message could quote a secret.
    let set: JwkSet =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
            io::Error::other(format!("line {}: this is not a JSON Web Key Set", error.line()))
        })?;
    let (mut keys, mut left_out) = (Vec::new(), Vec::new());
    for (number, jwk) in (1..).zip(&set.keys) {
        let name = match &jwk.common.key_id {
            Some(id) => format!("the key {id:?}"),
            None => format!("key number {number}"),
        };
        match other_purpose(jwk) {
            Some(why) => left_out.push(format!("{name} is refused: {why}")),
            None => keys.push(
                Key::from_jwk(jwk).map_err(|why| io::Error::other(format!("{name}: {why}")))?,
            ),
        }
    }
    if keys.is_empty() {
        left_out.insert(0, "the set has no key that verifies signatures".into());
        return Err(io::Error::other(left_out.join("; ")));
    }
    for refusal in left_out {
        tracing::warn!(file = ?path, "auth.jwt.jwks_file: {refusal}");
    }
    Ok(keys)
}

/// Why a key is not one for the signatures that we verify.
fn other_purpose(Jwk { common, algorithm }: &Jwk) -> Option<&'static str> {
    use EllipticCurve::{Ed25519, P256, P384};
    let is_supported = match algorithm {
        AlgorithmParameters::RSA(_) | AlgorithmParameters::OctetKey(_) => true,
        AlgorithmParameters::EllipticCurve(key) => matches!(key.curve, P256 | P384),
        AlgorithmParameters::OctetKeyPair(key) => key.curve == Ed25519,
        _ => false,
    };
    if common.public_key_use.as_ref().is_some_and(|it| *it != PublicKeyUse::Signature) {
        Some("its use is not \"sig\"")
    } else if common.key_operations.as_ref().is_some_and(|it| !it.contains(&KeyOperations::Verify))
    {
        Some("its key_ops lack \"verify\"")
    } else if common.key_algorithm.is_some_and(|it| Algorithm::try_from(it).is_err()) {
        Some("its alg is not a supported signature algorithm")
    } else {
        (!is_supported).then_some("it is not a complete RSA, P-256, P-384, Ed25519 or HMAC key")
    }
}

/// `None` unless `pem` is a certificate that limits its key.
fn certified_usage(pem: &str) -> Option<KeyUsage> {
    let der = CertificateDer::from_pem_slice(pem.as_bytes()).ok()?;
    let certificate = CertificateInner::<Raw>::from_der(&der).ok()?;
    certificate.tbs_certificate().get_extension().ok()?.map(|(_, usage)| usage)
}

/// RFC 7518, section 3.2.
fn check_hmac(secret: &[u8], algorithm: Option<Algorithm>) -> Result<(), String> {
    let least = match algorithm {
        Some(Algorithm::HS512) => 64,
        Some(Algorithm::HS384) => 48,
        _ => 32,
    };
    match secret.len() {
        len if len < least => {
            Err(format!("an HMAC secret needs at least {least} bytes, and this has {len}"))
        }
        _ => Ok(()),
    }
}

fn check_rsa(key: &DecodingKeyKind) -> Result<(), String> {
    let key = match key {
        DecodingKeyKind::SecretOrDer(der) => rsa::PublicKey::from_pkcs1_der(der).ok(),
        DecodingKeyKind::RsaModulusExponent { n, e } if n.is_empty() || e.is_empty() => None,
        DecodingKeyKind::RsaModulusExponent { n, e } => {
            let [n, e] = [n, e].map(|number| BoxedUint::from_be_slice_vartime(number));
            rsa::PublicKey::new(n, e).ok()
        }
    };
    let rule = "an RSA key needs 2048 to 8192 bits";
    match key.map(|key| key.n().bit_width_vartime()) {
        Some(bits) if RSA_BITS.contains(&bits) => Ok(()),
        Some(bits) => Err(format!("{rule}, and this has {bits}")),
        None => Err(format!("{rule}, and a valid modulus and exponent")),
    }
}

fn check_ec(key: &DecodingKey, algorithm: Option<Algorithm>) -> Result<(), String> {
    // A wrong signature is `Ok(false)`. The error is for a key that is no point of the curve.
    let is_on_curve = |it: &Algorithm| jsonwebtoken::crypto::verify("", b"", key, *it).is_ok();
    match (key.family().algorithms().iter().copied().find(is_on_curve), algorithm) {
        (None, _) => Err("an EC key must be a point on P-256 or P-384".into()),
        (Some(fits), Some(named)) if fits != named => {
            Err(format!("its alg is {named:?}, but its curve is that of {fits:?}"))
        }
        _ => Ok(()),
    }
}

/// The token library panics on a short key, and takes a weak one, for which anyone can sign.
fn check_ed25519(bytes: &[u8]) -> Result<(), String> {
    let wrong_size = |_| format!("an Ed25519 key has 32 bytes, and this has {}", bytes.len());
    match ed25519_dalek::VerifyingKey::from_bytes(bytes.try_into().map_err(wrong_size)?) {
        Ok(key) if !key.is_weak() => Ok(()),
        _ => Err("this Ed25519 key is damaged, or is one for which anyone can sign".into()),
    }
}
