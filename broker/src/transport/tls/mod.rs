//! TLS 1.2 and 1.3, with certificates that are read again when their files change.

mod certificate;
mod chain;
mod client;
mod fault;
mod files;
mod folder;
mod offer;
mod refusal;
mod restated;
mod revoked;
mod subject;
mod trust;
mod trusted;
mod verifier;
mod watched;

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::UnixTime;
use tokio_rustls::rustls::server::NoServerSessionStorage;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ALL_VERSIONS, ServerConfig, SignatureAlgorithm, version};

pub use self::certificate::Certificate;
pub use self::client::{Connector, client_config, explain_distrust};
pub use self::files::{FileError, check_client_ca};
use self::refusal::Ours;
use self::revoked::Revoked;
use self::trust::Trust;
pub use self::verifier::ClientVerifier;
use self::watched::Watched;
use super::stream::{Duplex, Stream};
use crate::config::{Bind, Tls, TlsVersion};

const WATCH_PERIOD: Duration = Duration::from_secs(1);

/// What encryption adds to a record at most: the nonce and the tag of AES-GCM in TLS 1.2.
const SEAL_BYTES: usize = 8 + 16;

pub struct Server {
    settings: Tls,
    address: Bind,
    credentials: Mutex<Credentials>,
    /// Apart from the credentials, so that no handshake waits for a file.
    current: watch::Sender<Current>,
}

#[derive(Clone)]
struct Current {
    config: Arc<ServerConfig>,
    /// The one in `config`. `None` without `client_ca`.
    verifier: Option<Arc<ClientVerifier>>,
    key: SignatureAlgorithm,
}

/// Each is renewed by itself, so that a botched renewal does not hold up a revocation.
struct Credentials {
    own: Watched<Arc<CertifiedKey>>,
    trust: Watched<Arc<Trust>>,
    revoked: Watched<Arc<Revoked>>,
}

impl Server {
    pub fn load(settings: &Tls, address: Bind) -> Result<Self, FileError> {
        let own = [&settings.cert, &settings.key].into_iter().chain(&settings.chain);
        let credentials = Credentials {
            own: Watched::load(own, || files::own_certificate(settings))?,
            trust: Watched::load(&settings.client_ca, || files::announced_client_trust(settings))?,
            revoked: Watched::load(&settings.crl, || files::revoked(settings))?,
        };
        let current = watch::Sender::new(credentials.current(settings));
        Ok(Self { settings: settings.clone(), address, credentials: credentials.into(), current })
    }

    /// `first_bytes` gives what the client has sent first, to explain a failure.
    pub async fn accept(
        &self,
        tcp: impl Duplex + Unpin + 'static,
        first_bytes: impl FnOnce() -> Vec<u8>,
    ) -> io::Result<(Stream, Option<Box<Certificate>>)> {
        let (Current { config, verifier, key }, since) =
            (self.current.borrow().clone(), UnixTime::now());
        let (handshake, settings) = (TlsAcceptor::from(config).accept(tcp), &self.settings);
        let stream = refusal::explained(handshake, Ours { settings, key }, first_bytes).await?;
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
        let only_tls13 = [&version::TLS13];
        let versions = match settings.min_version {
            Some(TlsVersion::V1_3) => &only_tls13[..],
            Some(TlsVersion::V1_2) | None => ALL_VERSIONS,
        };
        let builder = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(versions)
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
        Current { config: config.into(), verifier, key: self.own.value.key.algorithm() }
    }
}

fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is quick to build")]
    Arc::new(ring::default_provider())
}
