//! One certificate from a file of trusted ones, with the limits that it states for itself.
//!
//! webpki keeps only the name and the key of a trust anchor. It would let a device's certificate
//! sign others, and an authority outlive its own expiry.

use ring::digest::{SHA256, digest};
use tokio_rustls::rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use x509_cert::Version;
use x509_cert::certificate::{CertificateInner, Raw, TbsCertificateInner};
use x509_cert::der::Decode;
use x509_cert::der::asn1::UintRef;
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::oid::db::{rfc5912, rfc8410};
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage};
use x509_cert::spki::SubjectPublicKeyInfoOwned;

use super::fault::{Fault, name_of};
use super::revoked::Serial;

#[derive(Debug)]
pub struct Trusted {
    pub der: CertificateDer<'static>,
    pub anchor: TrustAnchor<'static>,
    pub id: TrustedId,
    pub limits: Limits,
    /// `None` if it has issued itself, and so nobody can revoke it.
    pub serial: Option<Serial>,
}

/// An authority keeps it when it is renewed with the same name and key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TrustedId([u8; 32]);

/// What a certificate may be used for, and when.
#[derive(Debug)]
pub struct Limits {
    pub is_authority: bool,
    /// It has `CA:TRUE`, whatever its key usage allows.
    claims_authority: bool,
    pub not_after: UnixTime,
    not_before: UnixTime,
    max_intermediates: Option<u8>,
    /// `None` is any.
    purposes: Option<Vec<ObjectIdentifier>>,
    /// The kind of its key, if no signature by that can be verified.
    unsupported_key: Option<String>,
}

/// The side of a connection that a certificate is presented by.
#[derive(Clone, Copy)]
pub enum Role {
    Client,
    Server,
}

impl Trusted {
    /// `None` if it is damaged.
    pub fn parse(der: CertificateDer<'static>) -> Option<Self> {
        let limits = Limits::of(&der)?;
        let anchor = webpki::anchor_from_trusted_cert(&der).ok()?.to_owned();
        let name_and_key = [&*anchor.subject, &*anchor.subject_public_key_info].concat();
        let id = digest(&SHA256, if limits.is_authority { &name_and_key } else { &der });
        let id = TrustedId(id.as_ref().try_into().ok()?);
        Some(Self { serial: Serial::unless_self_issued(&der), der, anchor, id, limits })
    }

    /// The issuer in the certificates that it vouches for.
    pub fn issuer_of_peers(&self) -> &[u8] {
        match &self.serial {
            Some(serial) if !self.limits.is_authority => &serial.issuer,
            _ => &self.anchor.subject,
        }
    }
}

impl Limits {
    /// `None` if the certificate is damaged.
    pub fn of(der: &[u8]) -> Option<Self> {
        // `Raw` also takes a serial number of more than 20 bytes, as webpki and OpenSSL do.
        let certificate = CertificateInner::<Raw>::from_der(der).ok()?;
        let fields = certificate.tbs_certificate();
        let constraints = fields.get_extension::<BasicConstraints>().ok()?.map(|(_, it)| it);
        let usage = fields.get_extension::<KeyUsage>().ok()?.map(|(_, it)| it);
        let purposes = fields.get_extension::<ExtendedKeyUsage>().ok()?.map(|(_, it)| it.0);
        let [not_before, not_after] = [fields.validity().not_before, fields.validity().not_after]
            .map(|time| UnixTime::since_unix_epoch(time.to_unix_duration()));
        let is_authority = is_authority(fields, constraints.as_ref(), usage);
        let claims_authority = constraints.as_ref().is_some_and(|it| it.ca);
        let max_intermediates = constraints.and_then(|it| it.path_len_constraint);
        Some(Self {
            is_authority,
            claims_authority,
            not_after,
            not_before,
            max_intermediates,
            purposes,
            unsupported_key: unsupported(fields.subject_public_key_info()),
        })
    }

    /// For a certificate that is trusted by itself, and presented as it is.
    pub fn check_as_pinned(&self, role: Role, now: UnixTime) -> Result<(), Fault> {
        if now < self.not_before {
            return Err(Fault::NotValidYet);
        }
        if now > self.not_after {
            return Err(Fault::Expired);
        }
        self.serves(role).then_some(()).ok_or(Fault::WrongPurpose)
    }

    /// For the top of a chain that has `intermediates` between it and the peer's certificate.
    pub fn check_as_authority(
        &self,
        role: Role,
        now: UnixTime,
        intermediates: usize,
    ) -> Result<(), Fault> {
        if !self.is_authority {
            return Err(Fault::IssuerIsNoAuthority);
        }
        if self.max_intermediates.is_some_and(|max| intermediates > max.into()) {
            return Err(Fault::PathTooLong);
        }
        self.check_as_pinned(role, now).map_err(|fault| Fault::OfAuthority(fault.into()))
    }

    /// Whether it is of any use in a file of trusted certificates.
    pub fn check_as_entry(&self, role: Role, now: UnixTime) -> Result<(), Fault> {
        if self.claims_authority && !self.is_authority {
            return Err(Fault::CannotSign);
        }
        self.check_key().and(self.check_as_pinned(role, now))
    }

    pub fn check_key(&self) -> Result<(), Fault> {
        self.unsupported_key.clone().map_or(Ok(()), |kind| Err(Fault::UnsupportedKey(kind)))
    }

    fn serves(&self, role: Role) -> bool {
        const ANY: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.29.37.0");
        const SERVER: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.1");
        const CLIENT: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.2");
        let needed = match role {
            Role::Client => CLIENT,
            Role::Server => SERVER,
        };
        self.purposes.as_ref().is_none_or(|it| it.contains(&needed) || it.contains(&ANY))
    }
}

fn unsupported(key: &SubjectPublicKeyInfoOwned) -> Option<String> {
    match key.algorithm.oid {
        rfc5912::RSA_ENCRYPTION => {
            let numbers = Vec::<UintRef>::from_der(key.subject_public_key.raw_bytes()).ok()?;
            let bits = numbers.first()?.as_bytes().len() * 8;
            (!(2048..=8192).contains(&bits)).then(|| format!("RSA of {bits} bits"))
        }
        rfc5912::ID_EC_PUBLIC_KEY => match key.algorithm.parameters.as_ref()?.decode_as() {
            Ok(rfc5912::SECP_256_R_1 | rfc5912::SECP_384_R_1) => None,
            Ok(curve) => Some(format!("ECDSA on {}", name_of(curve))),
            Err(_) => Some("ECDSA on a curve without a name".into()),
        },
        rfc8410::ID_ED_25519 => None,
        other => Some(name_of(other)),
    }
}

/// Old roots have no basic constraints. OpenSSL takes the same ones as authorities.
fn is_authority(
    fields: &TbsCertificateInner<Raw>,
    constraints: Option<&BasicConstraints>,
    usage: Option<KeyUsage>,
) -> bool {
    match (constraints, usage) {
        (Some(constraints), usage) => constraints.ca && usage.is_none_or(|it| it.key_cert_sign()),
        (None, _) if fields.subject() != fields.issuer() => false,
        (None, Some(usage)) => usage.key_cert_sign(),
        (None, None) => fields.version() == Version::V1,
    }
}
