//! The revocation lists that count: the newest of each authority, wherever it is in the file.

use std::time::Duration;

use tokio_rustls::rustls::pki_types::CertificateDer;
use webpki::{Cert, CertRevocationList, EndEntityCert, OwnedCertRevocationList};
use x509_cert::certificate::Raw;
use x509_cert::crl::CertificateList;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::{self, Decode};
use x509_cert::ext::pkix::CrlNumber;

use super::restated::{self, Leaf, Restatement};

/// The newest comes first, since webpki consults only the first list that covers a certificate.
#[derive(Debug, Default)]
pub struct Revoked(Vec<List>);

#[derive(Debug)]
pub struct List {
    entries: CertRevocationList<'static>,
    /// Its length and then its bytes, which sorts as the number does.
    number: (usize, Vec<u8>),
    issued_at: Duration,
    restatement: Option<Restatement>,
}

/// How a revocation list names a certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Serial {
    pub issuer: Box<[u8]>,
    number: Box<[u8]>,
}

impl Revoked {
    pub fn new(mut lists: Vec<List>) -> Self {
        lists.sort_by(|a, b| (b.issued_at, &b.number).cmp(&(a.issued_at, &a.number)));
        let mut current: Vec<List> = Vec::new();
        for list in lists {
            if !current.iter().any(|newer| newer.replaces(&list)) {
                current.push(list);
            }
        }
        Self(current)
    }

    pub fn lists(&self) -> impl Iterator<Item = &CertRevocationList<'static>> {
        self.0.iter().map(|list| &list.entries)
    }

    pub fn restatements(&self) -> impl Iterator<Item = &Restatement> {
        self.0.iter().flat_map(|list| &list.restatement)
    }

    pub fn includes(&self, Serial { issuer, number }: &Serial) -> bool {
        let mut lists = self.lists().filter(|list| *list.issuer() == **issuer);
        lists.any(|list| matches!(list.find_serial(number), Ok(Some(_))))
    }
}

impl List {
    pub fn parse(der: &[u8]) -> Result<Self, webpki::Error> {
        let (copy, restatement) = restated::revocation_list(der).unzip();
        let der = copy.as_deref().unwrap_or(der);
        let entries = OwnedCertRevocationList::from_der(der)?.into();
        let (number, issued_at) = number_and_time(der).or(Err(webpki::Error::BadDer))?;
        Ok(Self { entries, number: (number.len(), number), issued_at, restatement })
    }

    /// Where the numbers and the dates disagree on which is newer, or are equal, both lists count.
    fn replaces(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.entries, &other.entries);
        ours.issuer() == theirs.issuer()
            && ours.issuing_distribution_point() == theirs.issuing_distribution_point()
            && self.number >= other.number
            && self.issued_at >= other.issued_at
            && (self.number != other.number || self.issued_at != other.issued_at)
    }
}

impl Serial {
    pub fn of(certificate: &Cert<'_>) -> Self {
        Self { issuer: certificate.issuer().into(), number: certificate.serial().into() }
    }

    /// A root often shares its number with the first certificate that it has issued.
    pub fn unless_self_issued(certificate: &CertificateDer<'_>) -> Option<Self> {
        // This only parses, and so takes an authority's certificate too.
        let restated = Leaf::new(certificate);
        let parsed = EndEntityCert::try_from(&restated.der).ok()?;
        (parsed.subject() != parsed.issuer()).then(|| Self::of(&parsed))
    }
}

fn number_and_time(der: &[u8]) -> der::Result<(Vec<u8>, Duration)> {
    let list = CertificateList::<Raw>::from_der(der)?;
    let mut extensions = list.tbs_cert_list.crl_extensions.iter().flatten();
    let number = match extensions.find(|it| it.extn_id == CrlNumber::OID) {
        Some(found) => CrlNumber::from_der(found.extn_value.as_bytes())?.0.as_bytes().into(),
        None => Vec::new(),
    };
    Ok((number, list.tbs_cert_list.this_update.to_unix_duration()))
}
