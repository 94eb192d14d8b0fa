//! The client's side of TLS, for bridges and for the `keelmq` command.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::{WantsClientCert, verify_server_cert_signed_by_trust_anchor};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::sign::SingleCertAndKey;
use tokio_rustls::rustls::{
    self, CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore,
    SignatureScheme, WantsVerifier,
};

use super::{FileError, files, provider};
use crate::config::{ClientTls, Tls};

pub struct Connector {
    tls: TlsConnector,
    ca_setting: &'static str,
}

impl Connector {
    /// Reads the files. `ca_setting` is what the user knows `ca_file` as.
    pub fn load(settings: &ClientTls, ca_setting: &'static str) -> Result<Self, FileError> {
        let (roots, builder) = (files::server_roots(settings)?, builder(settings.require_tls13));
        let builder = match settings.verify_host {
            true => builder.with_root_certificates(roots),
            false => AnyHost::install(Trust::IssuedBy(roots), builder),
        };
        let mut config = match settings.cert.as_ref().zip(settings.key.as_ref()) {
            Some((cert, key)) => {
                let own = SingleCertAndKey::from(files::own_certificate(&Tls::new(cert, key))?);
                builder.with_client_cert_resolver(Arc::new(own))
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols.extend(settings.alpn.clone().map(String::into_bytes));
        Ok(Self { tls: Arc::new(config).into(), ca_setting })
    }

    /// Trusts only the first certificate in `file`, whoever has issued it and whatever it names.
    pub fn pinned(file: &Path) -> Result<Self, FileError> {
        let trust = Trust::Only(files::first_certificate(file)?);
        let config = AnyHost::install(trust, builder(false)).with_no_client_auth();
        Ok(Self { tls: Arc::new(config).into(), ca_setting: "admin.tls.cert" })
    }

    pub async fn connect(&self, host: &str, tcp: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let explained = |error| io::Error::other(format!("TLS: {}", self.explain(&error)));
        self.tls.connect(name, tcp).await.map_err(explained)
    }

    fn explain(&self, error: &io::Error) -> String {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
                format!("the certificate's issuer is not trusted; name it with {}", self.ca_setting)
            }
            Some(rustls::Error::InvalidCertificate(CertificateError::Other(other)))
                if other.0.downcast_ref() == Some(&webpki::Error::UnsupportedCertVersion) =>
            {
                "the certificate is X.509 version 1, and only version 3 is accepted".into()
            }
            _ => error.to_string(),
        }
    }
}

fn builder(requires_tls13: bool) -> ConfigBuilder<ClientConfig, WantsVerifier> {
    let only_tls13 = [&rustls::version::TLS13];
    ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(if requires_tls13 { &only_tls13 } else { rustls::ALL_VERSIONS })
        .expect("ring has cipher suites for both versions")
}

/// Makes every check but that of the host's name.
#[derive(Debug)]
struct AnyHost {
    trust: Trust,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
enum Trust {
    IssuedBy(RootCertStore),
    Only(CertificateDer<'static>),
}

impl AnyHost {
    fn install(
        trust: Trust,
        builder: ConfigBuilder<ClientConfig, WantsVerifier>,
    ) -> ConfigBuilder<ClientConfig, WantsClientCert> {
        let algorithms = builder.crypto_provider().signature_verification_algorithms;
        builder.dangerous().with_custom_certificate_verifier(Arc::new(Self { trust, algorithms }))
    }
}

impl ServerCertVerifier for AnyHost {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match &self.trust {
            Trust::IssuedBy(roots) => {
                let (leaf, all) = (ParsedCertificate::try_from(leaf)?, self.algorithms.all);
                verify_server_cert_signed_by_trust_anchor(&leaf, roots, intermediates, now, all)?;
            }
            Trust::Only(known) if known == leaf => {}
            Trust::Only(_) => {
                return Err(rustls::Error::General("it is not the configured certificate".into()));
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
