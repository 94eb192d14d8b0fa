//! Reads PEM files, and says what is wrong with them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_rustls::rustls::RootCertStore;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer,
};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::sign::CertifiedKey;
use webpki::{CertRevocationList, OwnedCertRevocationList};
use x509_cert::der::{self, Decode, Encode};

use super::provider;
use crate::config::{ClientTls, Tls};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("tls.{key}: {}: {cause}", path.display())]
pub struct FileError {
    key: &'static str,
    pub path: PathBuf,
    pub cause: String,
}

/// A file, and the setting that names it.
#[derive(Clone, Copy)]
struct File<'a>(&'static str, &'a Path);

pub fn own_certificate(settings: &Tls) -> Result<Arc<CertifiedKey>, FileError> {
    let (cert, key) = (File("cert", &settings.cert), File("key", &settings.key));
    let chain: Vec<CertificateDer> = cert.sections("certificate")?;
    let signer = provider().key_provider.load_private_key(key.private_key()?).map_err(|_| {
        key.error("the key must be RSA of 2048 to 4096 bits, ECDSA on P-256 or P-384, or Ed25519")
    })?;
    // rustls has this check too, but refuses the version 1 certificates that many servers have.
    let certified = public_key(&chain[0])
        .map_err(|error| cert.error(format!("its first certificate is damaged: {error}")))?;
    if signer.public_key().is_some_and(|own| *own != *certified) {
        let cert = settings.cert.display();
        return Err(key.error(format!("it is not the key of the first certificate in {cert}")));
    }
    Ok(Arc::new(CertifiedKey::new(chain, signer)))
}

pub fn client_verifier(settings: &Tls) -> Result<Arc<dyn ClientCertVerifier>, FileError> {
    let Some(path) = &settings.client_ca else { return Ok(WebPkiClientVerifier::no_client_auth()) };
    let (ca, crl) = (File("client_ca", path), settings.crl.as_deref().map(|it| File("crl", it)));
    let mut roots = RootCertStore::empty();
    for authority in ca.sections("certificate")? {
        roots.add(authority).map_err(|_| ca.error("it holds a damaged certificate"))?;
    }
    let lists = crl.map(|crl| crl.sections("revocation list")).transpose()?.unwrap_or_default();
    let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
    builder.with_crls(lists).build().map_err(|error| {
        revocation_lists(settings).err().unwrap_or_else(|| ca.error(error.to_string()))
    })
}

pub fn first_certificate(file: &Path) -> Result<CertificateDer<'static>, FileError> {
    Ok(File("cert", file).sections("certificate")?.remove(0))
}

/// The authorities that a client trusts.
pub fn server_roots(settings: &ClientTls) -> Result<RootCertStore, FileError> {
    let mut found = Vec::new();
    if let Some(file) = &settings.ca_file {
        found.extend(File("ca_file", file).sections("certificate")?);
    }
    if let Some(folder) = &settings.ca_dir {
        let certs = rustls_native_certs::load_certs_from_paths(None, Some(folder)).certs;
        if certs.is_empty() {
            return Err(File("ca_dir", folder).error("it holds no certificate"));
        }
        found.extend(certs);
    }
    if settings.system_roots || found.is_empty() {
        found.extend(rustls_native_certs::load_native_certs().certs);
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found);
    Ok(roots)
}

pub fn revocation_lists(settings: &Tls) -> Result<Vec<CertRevocationList<'static>>, FileError> {
    let Some(crl) = settings.crl.as_deref().map(|it| File("crl", it)) else { return Ok(vec![]) };
    let parse = |list: CertificateRevocationListDer| match OwnedCertRevocationList::from_der(&list)
    {
        Ok(list) => Ok(list.into()),
        Err(
            webpki::Error::UnsupportedCrlVersion
            | webpki::Error::BadDer
            | webpki::Error::BadDerTime
            | webpki::Error::TrailingData(_),
        ) => Err(crl.error(
            "a list is damaged or not of version 2, which OpenSSL writes if its config sets \
             crlnumber",
        )),
        Err(other) => Err(crl.error(format!("a list cannot be used: {other:?}"))),
    };
    crl.sections("revocation list")?.into_iter().map(parse).collect()
}

fn public_key(certificate: &[u8]) -> der::Result<Vec<u8>> {
    let certificate = x509_cert::Certificate::from_der(certificate)?;
    certificate.tbs_certificate().subject_public_key_info().to_der()
}

impl File<'_> {
    /// All the sections of one kind, of which there must be one at least.
    fn sections<T: PemObject>(self, kind: &str) -> Result<Vec<T>, FileError> {
        match T::pem_slice_iter(&self.read()?).collect::<Result<Vec<_>, _>>() {
            Ok(found) if found.is_empty() => Err(self.not_pem(kind, pem::Error::NoItemsFound)),
            found => found.map_err(|error| self.not_pem(kind, error)),
        }
    }

    fn private_key(self) -> Result<PrivateKeyDer<'static>, FileError> {
        let bytes = self.read()?;
        PrivateKeyDer::from_pem_slice(&bytes).map_err(|error| {
            let text = String::from_utf8_lossy(&bytes);
            if text.contains("BEGIN ENCRYPTED") || text.contains("4,ENCRYPTED") {
                return self.error("the key is encrypted; `openssl pkey` writes it without that");
            }
            self.not_pem("private key", error)
        })
    }

    fn read(self) -> Result<Vec<u8>, FileError> {
        let bytes = fs::read(self.1).map_err(|error| self.error(error.to_string()))?;
        // A byte order mark would hide the first section.
        Ok(bytes.strip_prefix("\u{feff}".as_bytes()).map(Vec::from).unwrap_or(bytes))
    }

    /// The parser's own words are left out, since they can quote a line of a key.
    fn not_pem(self, kind: &str, error: pem::Error) -> FileError {
        self.error(match error {
            pem::Error::NoItemsFound => format!("it holds no {kind} in PEM format"),
            _ => "it is cut short, or is not valid PEM".into(),
        })
    }

    fn error(self, cause: impl Into<String>) -> FileError {
        FileError { key: self.0, path: self.1.to_owned(), cause: cause.into() }
    }
}
