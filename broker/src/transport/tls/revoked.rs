//! Finds a connected client in revocation lists, without verifying its certificate again.

use tokio_rustls::rustls::pki_types::CertificateDer;
use webpki::{CertRevocationList, EndEntityCert};

use super::{Certificate, files};
use crate::config::Tls;
use crate::error::{Cause, Error};

/// A listener's revocation lists.
pub struct Revoked(Vec<CertRevocationList<'static>>);

/// How a revocation list names a certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Serial {
    issuer: Box<[u8]>,
    number: Box<[u8]>,
}

impl Revoked {
    /// `index` is the listener's place in the config.
    pub fn load(index: usize, settings: &Tls) -> Result<Self, Error> {
        let lists = files::revocation_lists(settings);
        lists.map(Self).map_err(|cause| Error::new(Cause::Tls { index, cause }))
    }

    pub fn includes(&self, certificate: &Certificate) -> bool {
        certificate.serials.iter().any(|Serial { issuer, number }| {
            let mut lists = self.0.iter().filter(|list| *list.issuer() == **issuer);
            lists.any(|list| matches!(list.find_serial(number), Ok(Some(_))))
        })
    }
}

impl Serial {
    pub(super) fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        // This only parses, and so takes an authority's certificate too.
        let parsed = EndEntityCert::try_from(certificate).ok()?;
        Some(Self { issuer: parsed.issuer().into(), number: parsed.serial().into() })
    }
}
