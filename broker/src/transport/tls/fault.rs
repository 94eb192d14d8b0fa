//! Why a peer's certificate is not trusted, in an operator's words.

use std::sync::Arc;

use tokio_rustls::rustls::{self, CertificateError, OtherError};
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::oid::db::DB;
use x509_cert::der::{Decode, SliceReader};

/// Each text follows the words "the certificate".
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("has expired")]
    Expired,
    #[error("is not valid yet")]
    NotValidYet,
    #[error("has an extendedKeyUsage that does not allow it on this side of TLS")]
    WrongPurpose,
    #[error("comes from an authority whose own certificate {0}")]
    OfAuthority(Box<Fault>),
    #[error("is signed by a certificate that may not sign others (CA:FALSE, or no keyCertSign)")]
    IssuerIsNoAuthority,
    #[error("has CA:TRUE, but its keyUsage lacks keyCertSign")]
    CannotSign,
    #[error("has more intermediates than its authority's path length allows")]
    PathTooLong,
    #[error("is marked as that of an authority (CA:TRUE), and its keyUsage lacks digitalSignature")]
    IsAuthority,
    #[error(
        "has a key that is {0}, and only RSA of 2048 to 8192 bits, ECDSA on P-256 or P-384, and \
         Ed25519 are supported"
    )]
    UnsupportedKey(String),
    #[error("depends on a signature by {0}, which is not supported; have that made with SHA-256")]
    UnsupportedSignature(String),
    #[error("has a critical extension that is not supported")]
    UnsupportedExtension,
    #[error("has a name that its authority's name constraints forbid")]
    ForbiddenName,
    #[error("is not for the key that the handshake is signed with")]
    WrongKey,
    #[error("has an issuer whose keyUsage lacks cRLSign, so its list in tls.crl does not count")]
    IssuerCannotRevoke,
    #[error("has an issuer whose newest list in tls.crl cannot be verified with its key")]
    BadRevocationList,
    #[error("is not signed by a trusted authority")]
    UnknownIssuer,
    #[error("is revoked (tls.crl)")]
    Revoked,
    #[error("has an issuer without a list in tls.crl")]
    NoRevocationList,
    #[error("is not valid: {0}")]
    Other(String),
}

impl Fault {
    /// What a failed handshake says of the certificate.
    pub fn describe(error: &CertificateError) -> String {
        let fault = match error {
            CertificateError::Expired => Self::Expired,
            CertificateError::NotValidYet => Self::NotValidYet,
            CertificateError::UnknownIssuer => Self::UnknownIssuer,
            CertificateError::Revoked => Self::Revoked,
            CertificateError::BadSignature => Self::WrongKey,
            CertificateError::Other(OtherError(other)) => {
                match other.downcast_ref::<webpki::Error>() {
                    Some(error) => error.clone().into(),
                    None => return other.to_string(),
                }
            }
            other => Self::Other(other.to_string()),
        };
        fault.to_string()
    }

    /// `algorithm` is an object identifier, and then its parameters.
    fn unsupported_signature(algorithm: &[u8]) -> Self {
        let oid = SliceReader::new(algorithm).and_then(|mut it| ObjectIdentifier::decode(&mut it));
        Self::UnsupportedSignature(oid.map_or_else(|_| "an unknown algorithm".into(), name_of))
    }
}

/// The name of an algorithm or a curve, or else its number.
pub fn name_of(oid: ObjectIdentifier) -> String {
    DB.by_oid(&oid).map_or_else(|| oid.to_string(), Into::into)
}

impl From<webpki::Error> for Fault {
    fn from(error: webpki::Error) -> Self {
        use webpki::Error;
        match error {
            Error::CertExpired { .. } => Self::Expired,
            Error::CertNotValidYet { .. } => Self::NotValidYet,
            Error::RequiredEkuNotFoundContext(_) => Self::WrongPurpose,
            Error::EndEntityUsedAsCa => Self::IssuerIsNoAuthority,
            Error::PathLenConstraintViolated => Self::PathTooLong,
            Error::CaUsedAsEndEntity => Self::IsAuthority,
            Error::UnsupportedSignatureAlgorithmContext(it)
            | Error::UnsupportedCrlSignatureAlgorithmContext(it) => {
                Self::unsupported_signature(&it.signature_algorithm_id)
            }
            // The key is at fault, and `Trust` says how.
            Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => Self::UnknownIssuer,
            Error::UnsupportedCriticalExtension => Self::UnsupportedExtension,
            Error::NameConstraintViolation => Self::ForbiddenName,
            Error::IssuerNotCrlSigner => Self::IssuerCannotRevoke,
            Error::InvalidCrlSignatureForPublicKey => Self::BadRevocationList,
            Error::UnknownIssuer | Error::InvalidSignatureForPublicKey => Self::UnknownIssuer,
            Error::CertRevoked => Self::Revoked,
            Error::UnknownRevocationStatus => Self::NoRevocationList,
            other => Self::Other(other.to_string()),
        }
    }
}

/// The variant decides which alert the peer is sent.
impl From<Fault> for rustls::Error {
    fn from(fault: Fault) -> Self {
        Self::InvalidCertificate(match fault {
            Fault::Expired => CertificateError::Expired,
            Fault::NotValidYet => CertificateError::NotValidYet,
            Fault::UnknownIssuer => CertificateError::UnknownIssuer,
            Fault::Revoked => CertificateError::Revoked,
            other => CertificateError::Other(OtherError(Arc::new(other))),
        })
    }
}
