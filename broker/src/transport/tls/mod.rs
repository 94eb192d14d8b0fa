//! TLS 1.2 and 1.3, with certificates that are read again when their files change.

mod certificate;
mod client;
mod files;
mod revoked;
mod watched;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::server::NoServerSessionStorage;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{CertificateError, Error, ServerConfig};

pub use self::certificate::Certificate;
pub use self::client::Connector;
pub use self::files::FileError;
pub use self::revoked::Revoked;
use self::watched::Watched;
use super::{Stream, invalid};
use crate::config::Tls;

const WATCH_PERIOD: Duration = Duration::from_secs(1);

/// What encryption adds to a record at most: the nonce and the tag of AES-GCM in TLS 1.2.
const SEAL_BYTES: usize = 8 + 16;

pub struct Server {
    settings: Tls,
    address: SocketAddr,
    credentials: Mutex<Credentials>,
    /// Apart from the credentials, so that no handshake waits for a file.
    config: watch::Sender<Arc<ServerConfig>>,
}

/// Each half is renewed by itself, so that a botched renewal does not hold up a revocation.
struct Credentials {
    own: Watched<Arc<CertifiedKey>>,
    clients: Watched<Arc<dyn ClientCertVerifier>>,
}

impl Server {
    pub fn load(settings: &Tls, address: SocketAddr) -> Result<Self, FileError> {
        let own = [&settings.cert, &settings.key];
        let clients = settings.client_ca.iter().chain(&settings.crl);
        let credentials = Credentials {
            own: Watched::load(own, || files::own_certificate(settings))?,
            clients: Watched::load(clients, || files::client_verifier(settings))?,
        };
        let config = watch::Sender::new(credentials.config(settings));
        Ok(Self { settings: settings.clone(), address, credentials: credentials.into(), config })
    }

    pub async fn accept(&self, tcp: TcpStream) -> io::Result<(Stream, Option<Box<Certificate>>)> {
        let acceptor = TlsAcceptor::from(self.config.borrow().clone());
        let stream = acceptor.accept(tcp).await.map_err(explain)?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(Certificate::of);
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

    fn refresh(&self) {
        let Self { settings, address, .. } = self;
        let mut credentials = self.credentials.lock().unwrap_or_else(PoisonError::into_inner);
        let own = credentials.own.refresh(|| files::own_certificate(settings));
        let clients = credentials.clients.refresh(|| files::client_verifier(settings));
        for (files, news) in [("cert and key", own), ("client_ca and crl", clients)] {
            match news {
                Some(Ok(())) => {
                    self.config.send_replace(credentials.config(settings));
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
    fn config(&self, settings: &Tls) -> Arc<ServerConfig> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("ring has cipher suites for both versions")
            .with_client_cert_verifier(self.clients.value.clone())
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(self.own.value.clone())));
        // rustls counts a record's header, but not what encryption adds.
        config.max_fragment_size = settings.max_record_size.map(|size| size - SEAL_BYTES);
        if settings.client_ca.is_some() {
            // A resumed session would skip the check that its certificate is still valid.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        }
        Arc::new(config)
    }
}

pub fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is quick to build")]
    Arc::new(ring::default_provider())
}

/// Puts the usual failures in an operator's words.
fn explain(error: io::Error) -> io::Error {
    let Some(cause) = error.get_ref().and_then(|cause| cause.downcast_ref()) else { return error };
    let detail = match cause {
        Error::InvalidMessage(_) => "the client does not speak TLS".into(),
        Error::NoCertificatesPresented => "the client has no certificate (tls.client_ca)".into(),
        Error::InvalidCertificate(fault) => format!("the client's certificate {}", describe(fault)),
        Error::AlertReceived(alert) => format!("the client has given up with the alert {alert:?}"),
        Error::PeerIncompatible(why) => {
            format!("the client needs TLS 1.2 or 1.3, with ECDHE and GCM or ChaCha20 ({why:?})")
        }
        other => other.to_string(),
    };
    invalid(format!("TLS: {detail}"))
}

fn describe(fault: &CertificateError) -> String {
    let text = match fault {
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            "is not signed by an authority in tls.client_ca"
        }
        CertificateError::Revoked => "is revoked (tls.crl)",
        CertificateError::UnknownRevocationStatus => "has an issuer without a list in tls.crl",
        CertificateError::Other(other) => match other.0.downcast_ref() {
            Some(webpki::Error::UnsupportedCertVersion) => {
                "is X.509 version 1, and only version 3 is accepted; issue it again with an \
                 extension, such as extendedKeyUsage = clientAuth"
            }
            Some(webpki::Error::CaUsedAsEndEntity) => "is marked as that of an authority (CA:TRUE)",
            _ => return format!("is not valid: {other}"),
        },
        other => return format!("is not valid: {other}"),
    };
    text.into()
}
