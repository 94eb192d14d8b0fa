//! Holds clients to a listener's `client_ca` and `crl`, in the handshake and for as long as they stay.

use std::sync::Arc;
use std::time::Instant;

use tokio_rustls::rustls::client::danger::HandshakeSignatureValid;
use tokio_rustls::rustls::pki_types::{CertificateDer, UnixTime};
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::{
    self, DigitallySignedStruct, DistinguishedName, SignatureScheme, crypto,
};

use super::restated::Leaf;
use super::revoked::Revoked;
use super::trust::Trust;
use super::trusted::Role;
use super::{Certificate, FileError, files, refusal};
use crate::config::Tls;

/// A long file of devices' own certificates would not fit a handshake. No hint means any issuer.
const MAX_HINT_BYTES: usize = 16 << 10;

/// What the two files said at one time.
#[derive(Debug)]
pub struct ClientVerifier {
    /// Those of the listener that has read the files.
    pub settings: Tls,
    pub(super) trust: Arc<Trust>,
    revoked: Arc<Revoked>,
    /// The issuers by which a client picks one of its certificates.
    hints: Vec<DistinguishedName>,
    made_at: Instant,
}

impl ClientVerifier {
    pub fn load(settings: &Tls) -> Result<Self, FileError> {
        Ok(Self::new(settings, files::client_trust(settings)?, files::revoked(settings)?))
    }

    pub(super) fn new(settings: &Tls, trust: Arc<Trust>, revoked: Arc<Revoked>) -> Self {
        let mut issuers = Vec::from_iter(trust.iter().map(|it| it.issuer_of_peers()));
        issuers.sort_unstable();
        issuers.dedup();
        let mut hints = Vec::from_iter(issuers.iter().map(|it| DistinguishedName::in_sequence(it)));
        if hints.iter().map(|it| it.as_ref().len() + 2).sum::<usize>() > MAX_HINT_BYTES {
            hints.clear();
        }
        Self { settings: settings.clone(), trust, revoked, hints, made_at: Instant::now() }
    }

    pub fn is_newer_than(&self, other: &Self) -> bool {
        self.made_at > other.made_at
    }

    /// Whether a client whose handshake is over may stay. This verifies no signature again.
    pub fn review(&self, certificate: &Certificate) -> Result<(), &'static str> {
        if certificate.serials.iter().any(|serial| self.revoked.includes(serial)) {
            return Err("the client's certificate is revoked (tls.crl)");
        }
        if certificate.lifetime().is_some_and(|it| it.is_zero()) {
            return Err(Certificate::EXPIRED);
        }
        if !certificate.vouchers.iter().all(|id| self.trust.contains(*id)) {
            return Err("the client's certificate or its authority has left tls.client_ca");
        }
        Ok(())
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        let verdict = self.trust.verify((leaf, intermediates), Role::Client, &self.revoked, now);
        verdict.inspect_err(|_| refusal::blame(leaf))?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(
            message,
            &Leaf::new(leaf).der,
            signature,
            &self.trust.algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(
            message,
            &Leaf::new(leaf).der,
            signature,
            &self.trust.algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.trust.algorithms.supported_schemes()
    }
}
