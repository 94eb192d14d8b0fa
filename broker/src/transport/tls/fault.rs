//! Why a peer's certificate is not trusted, in an operator's words.

use std::sync::Arc;

use tokio_rustls::rustls::{self, CertificateError, OtherError};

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
    #[error("is marked as that of an authority (CA:TRUE)")]
    IsAuthority,
    #[error(
        "is X.509 version 1, and only version 3 is accepted; issue it again with an extension, \
         such as extendedKeyUsage"
    )]
    Version1,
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
            Error::UnsupportedCertVersion => Self::Version1,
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
