//! The client's side of TLS, for bridges, the login service and the `keelmq` command.

mod server_certificate;

use std::error::Error;
use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::{Resumption, WantsClientCert};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::sign::SingleCertAndKey;
use tokio_rustls::rustls::{
    self, CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, SignatureScheme,
};

use super::fault::Fault;
use super::restated::Leaf;
use super::revoked::Revoked;
use super::trust::Trust;
use super::trusted::Role;
use super::{FileError, files, provider};
use crate::config::{ClientTls, Tls};

/// Opens TLS connections to servers.
pub struct Connector {
    tls: TlsConnector,
    ca_setting: &'static str,
}

impl Connector {
    /// Reads the files that `settings` name. If a server is not trusted, the error tells the user
    /// to set `ca_setting`, which is the flag or key that `ca_file` comes from.
    pub fn load(settings: &ClientTls, ca_setting: &'static str) -> Result<Self, FileError> {
        Ok(Self { tls: Arc::new(client_config(settings)?).into(), ca_setting })
    }

    /// Trusts only the first certificate in `file`, whoever has issued it and whatever it names.
    pub fn pinned(file: &Path) -> Result<Self, FileError> {
        let expected = Expected::Only(files::first_certificate(file)?);
        let config = builder(expected, false).with_no_client_auth();
        Ok(Self { tls: Arc::new(config).into(), ca_setting: "admin.tls.cert" })
    }

    /// Runs the handshake over `tcp`. `host` is the name or IP address of the server.
    pub async fn connect(&self, host: &str, tcp: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        self.tls.connect(name, tcp).await.map_err(|error| {
            let detail = explain_distrust(&error, self.ca_setting);
            io::Error::other(format!("TLS: {}", detail.unwrap_or_else(|| error.to_string())))
        })
    }
}

/// Why a server's certificate was refused, if that is what `error` is about.
pub fn explain_distrust(error: &(dyn Error + 'static), ca_setting: &str) -> Option<String> {
    if let Some(wrapper) = error.downcast_ref::<io::Error>() {
        return explain_distrust(wrapper.get_ref()?, ca_setting);
    }
    match error.downcast_ref()? {
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            Some(format!("the certificate's issuer is not trusted; name it with {ca_setting}"))
        }
        rustls::Error::InvalidCertificate(fault) => {
            Some(format!("the certificate {}", Fault::describe(fault)))
        }
        _ => None,
    }
}

/// Reads the files that `settings` name.
pub fn client_config(settings: &ClientTls) -> Result<ClientConfig, FileError> {
    let (trust, verify_host) = (files::server_trust(settings)?, settings.verify_host);
    let builder = builder(Expected::TrustedBy { trust, verify_host }, settings.require_tls13);
    let mut config = match settings.cert.as_ref().zip(settings.key.as_ref()) {
        Some((cert, key)) => {
            let own = SingleCertAndKey::from(files::own_certificate(&Tls::new(cert, key))?);
            builder.with_client_cert_resolver(Arc::new(own))
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols.extend(settings.alpn.clone().map(String::into_bytes));
    // A resumed session would skip the check that the server's certificate is still valid.
    config.resumption = Resumption::disabled();
    Ok(config)
}

fn builder(
    expected: Expected,
    requires_tls13: bool,
) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let (provider, only_tls13) = (provider(), [&rustls::version::TLS13]);
    let verifier =
        ServerVerifier { expected, algorithms: provider.signature_verification_algorithms };
    ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(if requires_tls13 { &only_tls13 } else { rustls::ALL_VERSIONS })
        .expect("ring has cipher suites for both versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
}

#[derive(Debug)]
struct ServerVerifier {
    expected: Expected,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
enum Expected {
    TrustedBy { trust: Trust, verify_host: bool },
    Only(CertificateDer<'static>),
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match &self.expected {
            Expected::TrustedBy { trust, verify_host } => {
                trust.verify((leaf, intermediates), Role::Server, &Revoked::default(), now)?;
                server_certificate::check_usage(leaf)?;
                if *verify_host {
                    server_certificate::check_host(host, (leaf, intermediates), trust)?;
                }
            }
            Expected::Only(known) if known == leaf => {}
            Expected::Only(_) => {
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
        crypto::verify_tls12_signature(message, &Leaf::new(leaf).der, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, &Leaf::new(leaf).der, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
