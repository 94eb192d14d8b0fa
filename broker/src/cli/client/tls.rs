//! The TLS flags of `pub` and `sub`, which mean what they do for Mosquitto's clients.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::{WantsClientCert, verify_server_cert_signed_by_trust_anchor};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    self, CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore,
    SignatureScheme, SupportedProtocolVersion, WantsVerifier,
};

use super::Error;

type Versions = &'static [&'static SupportedProtocolVersion];

#[derive(Args, Default, PartialEq)]
#[group(id = "tls")]
#[command(next_help_heading = "TLS, which any of these or port 8883 turns on")]
pub struct Options {
    /// Trust the authorities in this PEM file
    #[arg(long, value_name = "FILE")]
    cafile: Option<PathBuf>,

    /// Trust the authorities in this folder
    #[arg(long, value_name = "DIR")]
    capath: Option<PathBuf>,

    /// Trust the system's authorities, as is done without --cafile and --capath
    #[arg(long)]
    tls_use_os_certs: bool,

    /// Present this certificate
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,

    /// Its private key
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,

    /// Accept a trusted certificate that does not name the host
    #[arg(long)]
    insecure: bool,

    /// The oldest version to accept: tlsv1.2 or tlsv1.3
    #[arg(long, value_name = "VERSION", value_parser = versions)]
    tls_version: Option<Versions>,

    /// Ask for this protocol with ALPN
    #[arg(long, value_name = "PROTOCOL", value_parser = protocol)]
    tls_alpn: Option<String>,
}

impl Options {
    pub fn is_given(&self) -> bool {
        *self != Self::default()
    }

    pub fn connector(&self) -> Result<TlsConnector, Error> {
        let (roots, builder) = (self.roots()?, builder(self.tls_version));
        let builder = if self.insecure {
            AnyHost::install(Trust::IssuedBy(roots), builder)
        } else {
            builder.with_root_certificates(roots)
        };
        let mut config = match self.cert.as_ref().zip(self.key.as_ref()) {
            Some((cert, key)) => builder
                .with_client_auth_cert(read(cert, "certificate")?, private_key(key)?)
                .map_err(|error| unusable(cert, explain(&error)))?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols.extend(self.tls_alpn.clone().map(String::into_bytes));
        Ok(Arc::new(config).into())
    }

    fn roots(&self) -> Result<RootCertStore, Error> {
        let mut found = Vec::new();
        if let Some(file) = &self.cafile {
            found.extend(read(file, "certificate")?);
        }
        if let Some(folder) = &self.capath {
            match rustls_native_certs::load_certs_from_paths(None, Some(folder)).certs {
                none if none.is_empty() => return Err(unusable(folder, "it holds no certificate")),
                some => found.extend(some),
            }
        }
        if self.tls_use_os_certs || found.is_empty() {
            found.extend(rustls_native_certs::load_native_certs().certs);
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(found);
        Ok(roots)
    }
}

/// Trusts only the first certificate in `file`, whoever has issued it and whatever it names.
pub fn pinned(file: &Path) -> Result<TlsConnector, Error> {
    let trust = Trust::Only(read(file, "certificate")?.remove(0));
    Ok(Arc::new(AnyHost::install(trust, builder(None)).with_no_client_auth()).into())
}

fn builder(versions: Option<Versions>) -> ConfigBuilder<ClientConfig, WantsVerifier> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is quick to build")]
    ClientConfig::builder_with_provider(crypto::ring::default_provider().into())
        .with_protocol_versions(versions.unwrap_or(rustls::ALL_VERSIONS))
        .expect("ring has cipher suites for both versions")
}

pub async fn connect(
    tls: TlsConnector,
    host: &str,
    tcp: TcpStream,
) -> io::Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    tls.connect(name, tcp).await.map_err(|error| {
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref()).map(explain);
        io::Error::other(format!("TLS: {}", cause.unwrap_or_else(|| error.to_string())))
    })
}

fn explain(error: &rustls::Error) -> String {
    match error {
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            "the certificate's issuer is not trusted; name it with --cafile".into()
        }
        rustls::Error::InvalidCertificate(CertificateError::Other(other))
            if other.0.downcast_ref() == Some(&webpki::Error::UnsupportedCertVersion) =>
        {
            "the certificate is X.509 version 1, and only version 3 is accepted".into()
        }
        rustls::Error::InconsistentKeys(_) => "--key is not the key of this certificate".into(),
        other => other.to_string(),
    }
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    read(path, "unencrypted private key").map(|mut keys| keys.remove(0))
}

/// One section at least. The parser's own words are left out, since they can quote a key.
fn read<T: PemObject>(path: &Path, kind: &str) -> Result<Vec<T>, Error> {
    let bytes = std::fs::read(path).map_err(|error| unusable(path, error.to_string()))?;
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let sections = T::pem_slice_iter(bytes).collect::<Result<Vec<_>, _>>();
    let sections = sections.ok().filter(|sections| !sections.is_empty());
    sections.ok_or_else(|| unusable(path, format!("it holds no {kind} in PEM format")))
}

fn unusable(path: &Path, cause: impl Into<String>) -> Error {
    Error::File { path: path.to_owned(), cause: cause.into() }
}

fn versions(text: &str) -> Result<Versions, &'static str> {
    static ONLY_TLS13: Versions = &[&rustls::version::TLS13];
    match text {
        "tlsv1.2" => Ok(rustls::ALL_VERSIONS),
        "tlsv1.3" => Ok(ONLY_TLS13),
        _ => Err("must be tlsv1.2 or tlsv1.3"),
    }
}

fn protocol(text: &str) -> Result<String, &'static str> {
    (1..=255).contains(&text.len()).then(|| text.into()).ok_or("must be 1 to 255 bytes")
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
