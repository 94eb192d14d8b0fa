//! Why a client's handshake has failed, in an operator's words.

use std::cell::Cell;
use std::io;

use tokio_rustls::rustls::{
    AlertDescription, CertificateError, Error, PeerIncompatible, SignatureAlgorithm,
};
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::Decode;

use super::fault::Fault;
use super::offer::{Offer, TLS_1_2, TLS_1_3};
use super::{provider, subject};
use crate::config::{Tls, TlsVersion};
use crate::transport::stream::invalid;

const REMEDY: &str = "A proxy can serve it: see \"Old devices\" in docs/transports.md";

tokio::task_local! {
    /// Whose certificate this handshake has refused. The errors that decide which alert the client
    /// gets have no room for that.
    static REFUSED: Cell<String>;
}

/// What a listener has, to compare with what a client has offered.
pub struct Ours<'a> {
    pub settings: &'a Tls,
    pub key: SignatureAlgorithm,
}

/// Runs `handshake`, and explains its error. `first_bytes` gives what the client has sent first.
pub async fn explained<T>(
    handshake: impl Future<Output = io::Result<T>>,
    ours: Ours<'_>,
    first_bytes: impl FnOnce() -> Vec<u8>,
) -> io::Result<T> {
    let explain = |error: io::Error| match error.get_ref().and_then(|it| it.downcast_ref()) {
        Some(cause) => invalid(format!("TLS: {}", explain(cause, &ours, &first_bytes()))),
        None => error,
    };
    REFUSED.scope(Cell::default(), async { handshake.await.map_err(explain) }).await
}

/// Notes the certificate that the current handshake fails on.
pub fn blame(certificate: &[u8]) {
    let Ok(certificate) = CertificateInner::<Raw>::from_der(certificate) else { return };
    let fields = certificate.tbs_certificate();
    let [subject, issuer] = [fields.subject(), fields.issuer()].map(subject::write);
    let names = format!("; its subject is {subject:.200} and its issuer is {issuer:.200}");
    _ = REFUSED.try_with(|it| it.set(names));
}

fn explain(cause: &Error, ours: &Ours, first_bytes: &[u8]) -> String {
    let names = REFUSED.try_with(Cell::take).unwrap_or_default();
    match (cause, Offer::parse(first_bytes)) {
        (Error::PeerIncompatible(why), Some(offer)) => mismatch(why, &offer, ours),
        (Error::InvalidMessage(_), None) => "the client does not speak TLS".into(),
        (Error::InvalidMessage(_), Some(offer)) if first_bytes.first() >= Some(&0x80) => {
            format!("the client's hello has the format of SSL 2. It offers {offer}. {REMEDY}")
        }
        (Error::InvalidMessage(_), Some(offer)) if offer.newest_version < TLS_1_2 => {
            mismatch(&PeerIncompatible::Tls12NotOffered, &offer, ours)
        }
        (Error::InvalidMessage(why), _) => {
            format!("the client has sent a damaged message ({why:?})")
        }
        (Error::NoCertificatesPresented, _) => "the client has no certificate (tls.client_ca), or \
            none with a key that is RSA, ECDSA on P-256 or P-384, or Ed25519"
            .into(),
        (Error::InvalidCertificate(CertificateError::UnknownIssuer), _) => {
            format!(
                "the client's certificate is not signed by an authority in tls.client_ca{names}"
            )
        }
        (Error::InvalidCertificate(fault), _) => {
            format!("the client's certificate {}{names}", Fault::describe(fault))
        }
        (Error::AlertReceived(alert), _) => {
            format!("the client has given up with the alert {alert:?}{}", meaning(*alert))
        }
        (other, _) => other.to_string(),
    }
}

fn mismatch(why: &PeerIncompatible, offer: &Offer, Ours { settings, key }: &Ours) -> String {
    use PeerIncompatible::*;
    let version = offer.version_name();
    if settings.min_version == Some(TlsVersion::V1_3) && offer.newest_version < TLS_1_3 {
        return format!("the client offers {version} at most, and tls.min_version is 1.3");
    }
    let is_offered = provider().cipher_suites.iter().any(|it| offer.ciphers.contains(&it.suite()));
    let cause = match why {
        _ if offer.newest_version < TLS_1_2 => {
            format!("the client offers {version} at most, and the broker needs TLS 1.2 or 1.3")
        }
        _ if !is_offered => "the client offers no cipher with ECDHE and GCM or ChaCha20".into(),
        NoCipherSuitesInCommon | NoSignatureSchemesInCommon => format!(
            "the client's ciphers or signature algorithms do not fit the {key:?} key of tls.cert"
        ),
        SignatureAlgorithmsExtensionRequired => "the client takes only SHA-1 signatures".into(),
        NoKxGroupsInCommon | NamedGroupsExtensionRequired => {
            "the client offers none of the curves X25519, P-256 and P-384".into()
        }
        other => format!("the client lacks a part of TLS that the broker needs ({other:?})"),
    };
    format!("{cause}. It offers {offer}. {REMEDY}")
}

fn meaning(alert: AlertDescription) -> &'static str {
    use AlertDescription::*;
    match alert {
        UnknownCA => {
            ": it does not trust the authority of tls.cert, or an intermediate is missing (tls.chain)"
        }
        CertificateExpired => ": tls.cert has expired, or the client's clock is wrong",
        BadCertificate | CertificateUnknown | UnsupportedCertificate => {
            ": it does not accept tls.cert, which may lack the host name that it connects to"
        }
        RecordOverflow => ": a record is too large for it (tls.max_record_size)",
        _ => "",
    }
}
