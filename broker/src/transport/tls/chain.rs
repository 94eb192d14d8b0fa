//! Picks the intermediates that a listener's certificate lacks.

use tokio_rustls::rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer, UnixTime};
use webpki::{Error, RawPublicKeyEntity};
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::asn1::AnyRef;
use x509_cert::der::{Decode, Encode};

use super::provider;

struct Link<'a> {
    der: &'a CertificateDer<'static>,
    parsed: CertificateInner<Raw>,
}

/// The certificates of `offered` that lead from the first of `own` to a root, unless `own` has them.
/// The root is left out, since a client has to have that already.
pub fn missing(
    own: &[CertificateDer<'static>],
    offered: &[CertificateDer<'static>],
) -> Vec<CertificateDer<'static>> {
    let mut links = own.iter().chain(offered).filter_map(Link::parse);
    let Some(mut last) = links.next() else { return Vec::new() };
    let (mut unused, mut missing, now) = (Vec::from_iter(links), Vec::new(), UnixTime::now());
    while !last.is_root() {
        // An authority may be there before and after a renewal, or also as signed by an older root.
        let rank = |it: &Link| (own.contains(it.der), it.is_valid_at(now), it.is_root());
        let issuers = unused.iter().enumerate().filter(|(_, it)| it.has_issued(&last));
        let Some((best, _)) = issuers.max_by_key(|(_, it)| rank(it)) else { break };
        last = unused.swap_remove(best);
        if !last.is_root() && !own.contains(last.der) && !missing.contains(last.der) {
            missing.push(last.der.clone());
        }
    }
    missing
}

impl<'a> Link<'a> {
    fn parse(der: &'a CertificateDer<'static>) -> Option<Self> {
        Some(Self { der, parsed: CertificateInner::from_der(der).ok()? })
    }

    fn is_root(&self) -> bool {
        self.has_issued(self)
    }

    fn is_valid_at(&self, now: UnixTime) -> bool {
        let validity = self.parsed.tbs_certificate().validity();
        let [from, until] = [validity.not_before, validity.not_after];
        (from.to_unix_duration().as_secs()..=until.to_unix_duration().as_secs())
            .contains(&now.as_secs())
    }

    /// The name alone counts for a signature that cannot be verified here. A client may be able to.
    fn has_issued(&self, other: &Self) -> bool {
        self.parsed.tbs_certificate().subject() == other.parsed.tbs_certificate().issuer()
            && self.has_signed(other).unwrap_or(true)
    }

    /// `None` if the algorithm is not supported.
    fn has_signed(&self, other: &Self) -> Option<bool> {
        let key = self.parsed.tbs_certificate().subject_public_key_info().to_der().ok()?;
        let key = SubjectPublicKeyInfoDer::from(key);
        let key = RawPublicKeyEntity::try_from(&key).ok()?;
        let [signed, algorithm, _] = Vec::<AnyRef>::from_der(other.der).ok()?.try_into().ok()?;
        let (signed, signature) = (signed.to_der().ok()?, other.parsed.signature().raw_bytes());
        let supported = provider().signature_verification_algorithms.all.iter();
        let mut fitting =
            supported.filter(|it| it.signature_alg_id().as_ref() == algorithm.value());
        fitting.find_map(|it| match key.verify_signature(*it, &signed, signature) {
            Err(Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_)) => None,
            verdict => Some(verdict.is_ok()),
        })
    }
}
