//! TLS 1.2 and 1.3, with certificates that are read again when their files change.

mod certificate;
mod client;
mod fault;
mod files;
mod revoked;
mod trust;
mod trusted;
mod verifier;
mod watched;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::UnixTime;
use tokio_rustls::rustls::server::NoServerSessionStorage;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{CertificateError, Error, ServerConfig};

pub use self::certificate::Certificate;
pub use self::client::{Connector, client_config, explain_distrust};
use self::fault::Fault;
pub use self::files::{FileError, check_client_ca};
use self::revoked::Revoked;
use self::trust::Trust;
pub use self::verifier::ClientVerifier;
use self::watched::Watched;
use super::stream::{Duplex, Stream, invalid};
use crate::config::Tls;

const WATCH_PERIOD: Duration = Duration::from_secs(1);

/// What encryption adds to a record at most: the nonce and the tag of AES-GCM in TLS 1.2.
const SEAL_BYTES: usize = 8 + 16;

pub struct Server {
    settings: Tls,
    address: SocketAddr,
    credentials: Mutex<Credentials>,
    /// Apart from the credentials, so that no handshake waits for a file.
    current: watch::Sender<Current>,
}

#[derive(Clone)]
struct Current {
    config: Arc<ServerConfig>,
    /// The one in `config`. `None` without `client_ca`.
    verifier: Option<Arc<ClientVerifier>>,
}

/// Each is renewed by itself, so that a botched renewal does not hold up a revocation.
struct Credentials {
    own: Watched<Arc<CertifiedKey>>,
    trust: Watched<Arc<Trust>>,
    revoked: Watched<Arc<Revoked>>,
}

impl Server {
    pub fn load(settings: &Tls, address: SocketAddr) -> Result<Self, FileError> {
        let own = [&settings.cert, &settings.key];
        let credentials = Credentials {
            own: Watched::load(own, || files::own_certificate(settings))?,
            trust: Watched::load(&settings.client_ca, || files::announced_client_trust(settings))?,
            revoked: Watched::load(&settings.crl, || files::revoked(settings))?,
        };
        let current = watch::Sender::new(credentials.current(settings));
        Ok(Self { settings: settings.clone(), address, credentials: credentials.into(), current })
    }

    pub async fn accept(
        &self,
        tcp: impl Duplex + Unpin + 'static,
    ) -> io::Result<(Stream, Option<Box<Certificate>>)> {
        let (Current { config, verifier }, since) =
            (self.current.borrow().clone(), UnixTime::now());
        let stream = TlsAcceptor::from(config).accept(tcp).await.map_err(explain)?;
        let presented = stream.get_ref().1.peer_certificates().zip(verifier);
        let certificate =
            presented.and_then(|(chain, it)| Certificate::of(chain, &it.trust, since));
        Ok((Box::pin(stream), certificate.map(Box::new)))
    }

    /// Polls, since that also sees a swapped symlink anywhere in a path, and network file systems.
    pub async fn watch_files(self: &Arc<Self>) {
        loop {
            tokio::time::sleep(WATCH_PERIOD).await;
            let server = self.clone();
            _ = tokio::task::spawn_blocking(move || server.refresh()).await;
        }
    }

    /// Shows `report` the verifier that is in use, and each later one.
    pub async fn report_verifiers(&self, report: impl Fn(Arc<ClientVerifier>)) {
        let mut current = self.current.subscribe();
        current.mark_changed();
        while current.changed().await.is_ok() {
            let verifier = current.borrow_and_update().verifier.clone();
            verifier.into_iter().for_each(&report);
        }
    }

    fn refresh(&self) {
        let Self { settings, address, .. } = self;
        let mut credentials = self.credentials.lock().unwrap_or_else(PoisonError::into_inner);
        let own = credentials.own.refresh(|| files::own_certificate(settings));
        let trust = credentials.trust.refresh(|| files::announced_client_trust(settings));
        let revoked = credentials.revoked.refresh(|| files::revoked(settings));
        for (files, news) in [("cert and key", own), ("client_ca", trust), ("crl", revoked)] {
            match news {
                Some(Ok(())) => {
                    self.current.send_replace(credentials.current(settings));
                    tracing::info!(%address, files, "reloaded TLS files");
                }
                Some(Err(error)) => {
                    tracing::warn!(%address, files, "keeping the old TLS files: {error}");
                }
                None => {}
            }
        }
    }
}

impl Credentials {
    fn current(&self, settings: &Tls) -> Current {
        let (trust, revoked) = (self.trust.value.clone(), self.revoked.value.clone());
        let verifier = settings
            .client_ca
            .is_some()
            .then(|| Arc::new(ClientVerifier::new(settings, trust, revoked)));
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("ring has cipher suites for both versions");
        let builder = match &verifier {
            Some(verifier) => builder.with_client_cert_verifier(verifier.clone()),
            None => builder.with_no_client_auth(),
        };
        let mut config =
            builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(self.own.value.clone())));
        // rustls counts a record's header, but not what encryption adds.
        config.max_fragment_size = settings.max_record_size.map(|size| size - SEAL_BYTES);
        if verifier.is_some() {
            // A resumed session would skip the check that its certificate is still valid.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        }
        Current { config: config.into(), verifier }
    }
}

fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is quick to build")]
    Arc::new(ring::default_provider())
}

/// Puts the usual failures in an operator's words.
fn explain(error: io::Error) -> io::Error {
    let Some(cause) = error.get_ref().and_then(|cause| cause.downcast_ref()) else { return error };
    let detail = match cause {
        Error::InvalidMessage(_) => "the client does not speak TLS".into(),
        Error::NoCertificatesPresented => "the client has no certificate (tls.client_ca)".into(),
        Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            "the client's certificate is not signed by an authority in tls.client_ca".into()
        }
        Error::InvalidCertificate(fault) => {
            format!("the client's certificate {}", Fault::describe(fault))
        }
        Error::AlertReceived(alert) => format!("the client has given up with the alert {alert:?}"),
        Error::PeerIncompatible(why) => {
            format!("the client needs TLS 1.2 or 1.3, with ECDHE and GCM or ChaCha20 ({why:?})")
        }
        other => other.to_string(),
    };
    invalid(format!("TLS: {detail}"))
}
