//! Reads PEM files, and says what is wrong with them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer, UnixTime,
};
use tokio_rustls::rustls::sign::CertifiedKey;
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::{self, Decode, Encode};

use super::revoked::{List, Revoked};
use super::trust::Trust;
use super::trusted::{Limits, Role, Trusted};
use super::{chain, folder, provider};
use crate::config::{ClientTls, Tls};

/// Why a certificate, key or revocation list cannot be used.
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

/// A certificate in a file or a folder.
struct Entry {
    der: CertificateDer<'static>,
    /// How a message finds it, such as "certificate number 2".
    place: String,
}

pub fn own_certificate(settings: &Tls) -> Result<Arc<CertifiedKey>, FileError> {
    let (cert, key) = (File("cert", &settings.cert), File("key", &settings.key));
    let mut chain: Vec<CertificateDer> = cert.sections("certificate")?;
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
    if let Some(path) = &settings.chain {
        let offered = File("chain", path).entries()?.into_iter().map(|entry| entry.der);
        chain.extend(chain::missing(&chain, &Vec::from_iter(offered)));
    }
    Ok(Arc::new(CertifiedKey::new(chain, signer)))
}

/// What a listener trusts, which is nothing without `client_ca`.
pub fn client_trust(settings: &Tls) -> Result<Arc<Trust>, FileError> {
    let Some(path) = &settings.client_ca else { return Ok(Trust::new([]).into()) };
    let ca = File("client_ca", path);
    let parse = |Entry { der, place }| {
        Trusted::parse(der).ok_or_else(|| ca.error(format!("{place} is damaged")))
    };
    let trusted = ca.authorities()?.into_iter().map(parse);
    Ok(Trust::new(trusted.collect::<Result<Vec<_>, _>>()?).into())
}

/// Like [`client_trust`], and warns of each entry that lets no client in.
pub fn announced_client_trust(settings: &Tls) -> Result<Arc<Trust>, FileError> {
    let trust = client_trust(settings)?;
    let Some(ca) = settings.client_ca.as_deref().map(|it| File("client_ca", it)) else {
        return Ok(trust);
    };
    for cause in ca.verdicts()?.into_iter().filter_map(Result::err) {
        tracing::warn!("{}", ca.error(format!("{cause}, so it vouches for no client")));
    }
    Ok(trust)
}

/// Fails if `client_ca` lets no client in. That stops no broker, whose other listeners still serve.
pub fn check_client_ca(settings: &Tls) -> Result<(), FileError> {
    let Some(ca) = settings.client_ca.as_deref().map(|it| File("client_ca", it)) else {
        return Ok(());
    };
    let causes: Option<Vec<_>> = ca.verdicts()?.into_iter().map(Result::err).collect();
    causes.map_or(Ok(()), |it| Err(ca.error(format!("it admits nobody: {}", it.join("; ")))))
}

pub fn first_certificate(file: &Path) -> Result<CertificateDer<'static>, FileError> {
    Ok(File("cert", file).sections("certificate")?.remove(0))
}

/// What a client trusts.
pub fn server_trust(settings: &ClientTls) -> Result<Trust, FileError> {
    let mut found = Vec::new();
    if let Some(file) = &settings.ca_file {
        found.extend(File("ca_file", file).trusted()?);
    }
    if let Some(folder) = &settings.ca_dir {
        let entries = File("ca_dir", folder).authorities()?;
        found.extend(entries.into_iter().filter_map(|entry| Trusted::parse(entry.der)));
    }
    if settings.system_roots || (settings.ca_file.is_none() && settings.ca_dir.is_none()) {
        let certs = rustls_native_certs::load_native_certs().certs;
        found.extend(certs.into_iter().filter_map(Trusted::parse));
    }
    Ok(Trust::new(found))
}

pub fn revoked(settings: &Tls) -> Result<Arc<Revoked>, FileError> {
    let Some(crl) = settings.crl.as_deref().map(|it| File("crl", it)) else {
        return Ok(Arc::default());
    };
    let parse = |list: CertificateRevocationListDer| match List::parse(&list) {
        Ok(list) => Ok(list),
        Err(
            webpki::Error::UnsupportedCrlVersion
            | webpki::Error::BadDer
            | webpki::Error::BadDerTime
            | webpki::Error::TrailingData(_),
        ) => Err(crl.error("a list is damaged, or has no date for its next update")),
        Err(other) => Err(crl.error(format!("a list cannot be used: {other:?}"))),
    };
    let lists = crl.sections("revocation list")?.into_iter().map(parse);
    Ok(Revoked::new(lists.collect::<Result<_, _>>()?).into())
}

fn public_key(certificate: &[u8]) -> der::Result<Vec<u8>> {
    let certificate = CertificateInner::<Raw>::from_der(certificate)?;
    certificate.tbs_certificate().subject_public_key_info().to_der()
}

fn subject(certificate: &[u8]) -> Option<String> {
    let certificate = CertificateInner::<Raw>::from_der(certificate).ok()?;
    Some(certificate.tbs_certificate().subject().to_string())
}

impl File<'_> {
    /// All the sections of one kind, of which there must be one at least.
    fn sections<T: PemObject>(self, kind: &str) -> Result<Vec<T>, FileError> {
        match T::pem_slice_iter(&self.read()?).collect::<Result<Vec<_>, _>>() {
            Ok(found) if found.is_empty() => Err(self.not_pem(kind, pem::Error::NoItemsFound)),
            found => found.map_err(|error| self.not_pem(kind, error)),
        }
    }

    /// The certificates of a file, which must have one, or of a folder.
    fn entries(self) -> Result<Vec<Entry>, FileError> {
        let numbered = |found: Vec<_>, within: String| {
            let place = move |number| format!("certificate number {number}{within}");
            (1..).zip(found).map(move |(number, der): (u32, _)| Entry { der, place: place(number) })
        };
        if !self.1.is_dir() {
            return Ok(numbered(self.sections("certificate")?, String::new()).collect());
        }
        let mut entries = Vec::new();
        for path in folder::members(self.1).map_err(|error| self.error(error.to_string()))? {
            // A file may hold a key or a revocation list instead.
            let (file, name) = (File(self.0, &path), path.file_name().unwrap_or_default());
            let found = CertificateDer::pem_slice_iter(&file.read()?).collect::<Result<_, _>>();
            let found = found.map_err(|error| file.not_pem("certificate", error))?;
            entries.extend(numbered(found, format!(" of {}", name.display())));
        }
        Ok(entries)
    }

    /// Like [`Self::entries`], and a folder must have one too.
    fn authorities(self) -> Result<Vec<Entry>, FileError> {
        let entries = self.entries()?;
        if entries.is_empty() {
            return Err(self.error(
                "the folder holds no certificate under a name from `openssl rehash` or, if it has \
                 no such names, in a .pem, .crt or .cer file",
            ));
        }
        Ok(entries)
    }

    /// A public bundle may hold a few that cannot be parsed, and those are trusted for nothing.
    fn trusted(self) -> Result<Vec<Trusted>, FileError> {
        let all = self.sections("certificate")?;
        let usable = Vec::from_iter(all.into_iter().filter_map(Trusted::parse));
        if usable.is_empty() {
            return Err(self.error("it holds only damaged certificates"));
        }
        Ok(usable)
    }

    /// For each certificate, whether it can vouch for a client today, or else why not.
    fn verdicts(self) -> Result<Vec<Result<(), String>>, FileError> {
        let judge = |Entry { der, place }| {
            let damaged = || format!("{place} is damaged");
            let (limits, name) = Limits::of(&der).zip(subject(&der)).ok_or_else(damaged)?;
            let verdict = limits.check_as_entry(Role::Client, UnixTime::now());
            verdict.map_err(|fault| format!("{place} ({name}) {fault}"))
        };
        Ok(self.authorities()?.into_iter().map(judge).collect())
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
