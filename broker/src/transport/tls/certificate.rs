//! What a client's certificate says of it.

use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use keelmq_protocol::is_safe_in_property;
use ring::digest::{SHA256, digest};
use tokio_rustls::rustls::pki_types::{CertificateDer, UnixTime};
use webpki::EndEntityCert;
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::{self, Decode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use super::restated::Leaf;
use super::revoked::Serial;
use super::subject;
use super::trust::Trust;
use super::trusted::{Limits, Trusted, TrustedId};
use crate::config::CertificateName;

/// What is kept of a client certificate that has been verified.
///
/// rustls does not say which path it has verified, so this covers every path that the client may
/// have used. At worst a client is disconnected that can connect again at once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Certificate {
    common_name: Option<String>,
    /// The first DNS name, URI or email address.
    alt_name: Option<String>,
    subject: Option<String>,
    /// Its own, and those of the authorities above it.
    pub(super) serials: Box<[Serial]>,
    /// The entries of `client_ca` that it depends on.
    pub(super) vouchers: Box<[TrustedId]>,
    /// The first expiry in its chain.
    not_after: Option<UnixTime>,
    /// Of its DER encoding, as `openssl x509 -fingerprint -sha256` shows it.
    pub sha256: [u8; 32],
}

impl Certificate {
    pub const EXPIRED: &str = "the client's certificate or that of its authority has expired";

    pub fn name(&self, which: CertificateName) -> Option<&str> {
        match which {
            CertificateName::Common => self.common_name.as_deref(),
            CertificateName::Alternative => self.alt_name.as_deref(),
            CertificateName::Subject => self.subject.as_deref(),
        }
    }

    /// How long it remains valid.
    pub fn lifetime(&self) -> Option<Duration> {
        let end = Duration::from_secs(self.not_after?.as_secs() + 1);
        Some(end.saturating_sub(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()))
    }

    /// `trust` has accepted `chain` in a handshake that began at `since`. `None` if it is empty.
    pub(super) fn of(chain: &[CertificateDer<'_>], trust: &Trust, since: UnixTime) -> Option<Self> {
        let restated = Leaf::new(chain.first()?);
        let leaf = EndEntityCert::try_from(&restated.der).ok()?;
        let (chain, tops) = match trust.pinned(leaf.subject(), &chain[0]) {
            Some(pinned) => (&chain[..1], vec![pinned]),
            None => (chain, authorities_over(chain, trust, since)),
        };
        // Of an authority that is listed before and after its renewal, the later expiry counts.
        let mut vouchers = HashMap::default();
        for Trusted { id, limits, .. } in &tops {
            let not_after = vouchers.entry(*id).or_insert(limits.not_after);
            *not_after = limits.not_after.max(*not_after);
        }
        let presented = chain.iter().filter_map(|it| Some(Limits::of(it)?.not_after));
        let not_after = presented.filter(|it| *it >= since).chain(vouchers.values().copied()).min();
        let mut serials = vec![Serial::of(&leaf)];
        serials.extend(chain[1..].iter().filter_map(Serial::unless_self_issued));
        serials.extend(tops.iter().filter_map(|it| it.serial.clone()));
        let (serials, vouchers) = (serials.into(), vouchers.into_keys().collect());
        Some(Self {
            serials,
            vouchers,
            not_after,
            sha256: digest(&SHA256, &chain[0]).as_ref().try_into().ok()?,
            ..Self::parse_names(&chain[0]).unwrap_or_default()
        })
    }

    /// Leaves out a name that MQTT could not carry, or that cannot be decoded.
    fn parse_names(bytes: &[u8]) -> der::Result<Self> {
        let certificate = CertificateInner::<Raw>::from_der(bytes)?;
        let fields = certificate.tbs_certificate();
        let common_name = subject::common_name(fields.subject());
        let alt_names = fields.get_extension::<SubjectAltName>().ok().flatten();
        let mut alt_names = alt_names.into_iter().flat_map(|(_, names)| names.0);
        let alt_name = alt_names.find_map(|name| match name {
            GeneralName::DnsName(name)
            | GeneralName::UniformResourceIdentifier(name)
            | GeneralName::Rfc822Name(name) => Some(name),
            _ => None,
        });
        Ok(Self {
            common_name: common_name.and_then(|name| usable(&name)),
            alt_name: alt_name.and_then(|name| usable(name.as_str())),
            subject: usable(&subject::write(fields.subject())),
            ..Self::default()
        })
    }
}

/// The trusted authorities that have the name of an issuer in `chain`, and had not expired.
fn authorities_over<'a>(
    chain: &[CertificateDer<'_>],
    trust: &'a Trust,
    since: UnixTime,
) -> Vec<&'a Trusted> {
    let named = trust.issuers_of(chain).into_iter();
    named.filter(|it| it.limits.is_authority && it.limits.not_after >= since).collect()
}

fn usable(name: &str) -> Option<String> {
    let fits = (1..=usize::from(u16::MAX)).contains(&name.len());
    (fits && is_safe_in_property(name)).then(|| name.to_owned())
}
