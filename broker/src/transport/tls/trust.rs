//! Whether a peer's certificate is trusted, for listeners and for outgoing connections alike.

use std::cell::Cell;

use foldhash::{HashMap, HashSet};
use tokio_rustls::rustls::crypto::WebPkiSupportedAlgorithms;
use tokio_rustls::rustls::pki_types::{
    CertificateDer, SignatureVerificationAlgorithm, TrustAnchor, UnixTime,
};
use webpki::{
    EndEntityCert, KeyUsage, RevocationCheckDepth, RevocationOptionsBuilder, VerifiedPath,
};

use super::fault::Fault;
use super::provider;
use super::restated::{AsSigned, Leaf};
use super::revoked::{Revoked, Serial};
use super::trusted::{Limits, Role, Trusted, TrustedId};

/// An authority vouches for what it has issued. Any other certificate vouches only for itself.
#[derive(Debug)]
pub struct Trust {
    pub algorithms: WebPkiSupportedAlgorithms,
    by_subject: HashMap<Box<[u8]>, Vec<Trusted>>,
    anchors: Vec<TrustAnchor<'static>>,
    ids: HashSet<TrustedId>,
}

impl Trust {
    pub fn new(certificates: impl IntoIterator<Item = Trusted>) -> Self {
        let (by_subject, anchors, ids) = Default::default();
        let algorithms = provider().signature_verification_algorithms;
        let mut trust = Self { algorithms, by_subject, anchors, ids };
        for trusted in certificates {
            // Those that are no authority too, so that a refusal can say what is wrong.
            trust.anchors.push(trusted.anchor.clone());
            trust.ids.insert(trusted.id);
            trust.by_subject.entry((*trusted.anchor.subject).into()).or_default().push(trusted);
        }
        trust
    }

    pub fn verify(
        &self,
        (leaf, intermediates): (&CertificateDer<'_>, &[CertificateDer<'_>]),
        role: Role,
        revoked: &Revoked,
        now: UnixTime,
    ) -> Result<(), Fault> {
        let restated = Leaf::new(leaf);
        let parsed = EndEntityCert::try_from(&restated.der)?;
        if revoked.includes(&Serial::of(&parsed)) {
            return Err(Fault::Revoked);
        }
        Limits::of(leaf).map_or(Ok(()), |it| it.check_key())?;
        if let Some(pinned) = self.pinned(parsed.subject(), leaf) {
            return pinned.limits.check_as_pinned(role, now);
        }
        let restatements = Vec::from_iter(revoked.restatements().chain(&restated.restatement));
        let as_signed = |&algorithm| AsSigned { algorithm, restatements: &restatements };
        let algorithms = Vec::from_iter(self.algorithms.all.iter().map(as_signed));
        let algorithms = Vec::from_iter(algorithms.iter().map(|it| it as _));
        match self.find_path((&parsed, intermediates), &algorithms, role, revoked, now) {
            Err(Fault::UnknownIssuer) => {
                self.check_keys_above(leaf, intermediates).and(Err(Fault::UnknownIssuer))
            }
            verdict => verdict,
        }
    }

    pub fn contains(&self, id: TrustedId) -> bool {
        self.ids.contains(&id)
    }

    /// The entry that is this very certificate, unless that is an authority.
    pub fn pinned(&self, subject: &[u8], der: &CertificateDer<'_>) -> Option<&Trusted> {
        self.named(subject).find(|it| !it.limits.is_authority && it.der == *der)
    }

    /// The entries that have the name of an issuer in `chain`.
    pub fn issuers_of(&self, chain: &[CertificateDer<'_>]) -> Vec<&Trusted> {
        let named = |der| {
            let restated = Leaf::new(der);
            Some(self.named(EndEntityCert::try_from(&restated.der).ok()?.issuer()))
        };
        chain.iter().filter_map(named).flatten().collect()
    }

    pub fn named(&self, subject: &[u8]) -> impl Iterator<Item = &Trusted> + use<'_> {
        self.by_subject.get(subject).into_iter().flatten()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Trusted> {
        self.by_subject.values().flatten()
    }

    fn find_path(
        &self,
        (leaf, intermediates): (&EndEntityCert<'_>, &[CertificateDer<'_>]),
        algorithms: &[&dyn SignatureVerificationAlgorithm],
        role: Role,
        revoked: &Revoked,
        now: UnixTime,
    ) -> Result<(), Fault> {
        let usage = match role {
            Role::Client => KeyUsage::client_auth(),
            Role::Server => KeyUsage::server_auth(),
        };
        // Only the leaf's issuer must have a list. `check_path` applies any others that there are.
        let lists = Vec::from_iter(revoked.lists());
        let revocation = RevocationOptionsBuilder::new(&lists).ok();
        let revocation =
            revocation.map(|it| it.with_depth(RevocationCheckDepth::EndEntity).build());
        // The callback can return only webpki's errors. After one, webpki tries other paths.
        let own_fault = Cell::new(None);
        let check = |path: &VerifiedPath<'_>| {
            self.check_path(path, role, revoked, now).map_err(|fault| {
                own_fault.set(Some(fault));
                webpki::Error::UnknownIssuer
            })
        };
        let anchors = &self.anchors;
        leaf.verify_for_usage(
            algorithms,
            anchors,
            intermediates,
            now,
            usage,
            revocation,
            Some(&check),
        )
        .map(drop)
        .map_err(|error| own_fault.take().unwrap_or_else(|| error.into()))
    }

    /// webpki cannot tell a signature by a key that is too short from a false one.
    fn check_keys_above<'a>(
        &self,
        leaf: &CertificateDer<'a>,
        intermediates: &[CertificateDer<'a>],
    ) -> Result<(), Fault> {
        let presented = intermediates.iter().filter_map(|it| Some(Limits::of(it)?.check_key()));
        let trusted = self.issuers_of(&[std::slice::from_ref(leaf), intermediates].concat());
        let mut verdicts = trusted.iter().map(|it| it.limits.check_key()).chain(presented);
        verdicts.try_for_each(|verdict| verdict.map_err(|fault| Fault::OfAuthority(fault.into())))
    }

    /// What webpki leaves unchecked in a path whose signatures are right.
    fn check_path(
        &self,
        path: &VerifiedPath<'_>,
        role: Role,
        revoked: &Revoked,
        now: UnixTime,
    ) -> Result<(), Fault> {
        let mut intermediates = 0;
        for intermediate in path.intermediate_certificates() {
            if !Limits::of(&intermediate.der()).is_some_and(|it| it.is_authority) {
                return Err(Fault::IssuerIsNoAuthority);
            }
            if revoked.includes(&Serial::of(intermediate)) {
                return Err(Fault::OfAuthority(Fault::Revoked.into()));
            }
            // One that only rolls a key over does not count (RFC 5280, section 4.2.1.9).
            intermediates += usize::from(intermediate.subject() != intermediate.issuer());
        }
        let check = |top: &Trusted| {
            if top.serial.as_ref().is_some_and(|it| revoked.includes(it)) {
                return Err(Fault::OfAuthority(Fault::Revoked.into()));
            }
            top.limits.check_as_authority(role, now, intermediates)
        };
        // A file may hold an authority both before and after its renewal.
        let tops = self.named(&path.anchor().subject).filter(|it| it.anchor == *path.anchor());
        tops.map(check).reduce(Result::or).unwrap_or(Err(Fault::UnknownIssuer))
    }
}
