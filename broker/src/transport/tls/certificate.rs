//! What a client's certificate says of it.

use tokio_rustls::rustls::pki_types::CertificateDer;
use x509_cert::der::{self, Decode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use super::revoked::Serial;
use crate::config::CertificateName;

/// What is kept of a client certificate that has been verified.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Certificate {
    common_name: Option<String>,
    /// The first DNS name, URI or email address.
    alt_name: Option<String>,
    /// Its own, and those of the intermediates that came with it.
    pub(super) serials: Box<[Serial]>,
}

impl Certificate {
    pub fn name(&self, which: CertificateName) -> Option<&str> {
        match which {
            CertificateName::Common => self.common_name.as_deref(),
            CertificateName::Alternative => self.alt_name.as_deref(),
        }
    }

    /// `None` for an empty chain.
    pub(super) fn of(chain: &[CertificateDer<'_>]) -> Option<Self> {
        let serials = chain.iter().filter_map(Serial::of).collect();
        Some(Self { serials, ..Self::parse_names(chain.first()?).unwrap_or_default() })
    }

    /// Leaves out a name that MQTT could not carry, or that cannot be decoded.
    fn parse_names(bytes: &[u8]) -> der::Result<Self> {
        let certificate = x509_cert::Certificate::from_der(bytes)?;
        let fields = certificate.tbs_certificate();
        let common_name = fields.subject().common_name().ok().flatten();
        let alt_names = fields.get_extension::<SubjectAltName>().ok().flatten();
        let mut alt_names = alt_names.into_iter().flat_map(|(_, names)| names.0);
        let alt_name = alt_names.find_map(|name| match name {
            GeneralName::DnsName(name)
            | GeneralName::UniformResourceIdentifier(name)
            | GeneralName::Rfc822Name(name) => Some(name),
            _ => None,
        });
        Ok(Self {
            common_name: common_name.and_then(|name| usable(&name.value())),
            alt_name: alt_name.and_then(|name| usable(name.as_str())),
            serials: Box::default(),
        })
    }
}

fn usable(name: &str) -> Option<String> {
    let fits = (1..=usize::from(u16::MAX)).contains(&name.len());
    (fits && !name.contains(char::is_control)).then(|| name.to_owned())
}
