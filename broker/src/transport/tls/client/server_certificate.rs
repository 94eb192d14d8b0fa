//! What a trusted certificate has to say of a server: that it is one, and which. These are
//! Mosquitto's rules, so a certificate that was made for it keeps working.

use tokio_rustls::rustls::client::verify_server_name;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{self, CertificateError};
use x509_cert::certificate::{CertificateInner, Raw, TbsCertificateInner};
use x509_cert::der::asn1::BitStringRef;
use x509_cert::der::oid::{AssociatedOid, ObjectIdentifier};
use x509_cert::der::{self, Decode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{KeyUsage, NameConstraints, SubjectAltName};

use crate::transport::tls::fault::Fault;
use crate::transport::tls::restated::Leaf;
use crate::transport::tls::trust::Trust;

const NETSCAPE_TYPE: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.113730.1.1");
const NETSCAPE_SERVER: u8 = 0x40;

type Fields = TbsCertificateInner<Raw>;

/// webpki looks only at the extended key usage.
pub fn check_usage(leaf: &CertificateDer<'_>) -> Result<(), Fault> {
    let fields = parse(leaf).map_err(damaged)?;
    if let Some((_, usage)) = fields.get_extension::<KeyUsage>().map_err(damaged)?
        && !(usage.digital_signature() || usage.key_encipherment() || usage.key_agreement())
    {
        return Err(Fault::Other("its keyUsage does not allow TLS".into()));
    }
    let Some(kinds) = extension(&fields, NETSCAPE_TYPE) else { return Ok(()) };
    let kinds = BitStringRef::from_der(kinds).map_err(damaged)?;
    if kinds.raw_bytes().first().is_none_or(|bits| bits & NETSCAPE_SERVER == 0) {
        return Err(Fault::Other("its nsCertType does not include server".into()));
    }
    Ok(())
}

/// Beyond what webpki takes, the host may be the common name of a certificate that has no DNS names.
/// In one that has no IP addresses, an address may be written as a DNS name.
pub fn check_host(
    host: &ServerName<'_>,
    (leaf, intermediates): (&CertificateDer<'_>, &[CertificateDer<'_>]),
    trust: &Trust,
) -> Result<(), rustls::Error> {
    let restated = Leaf::new(leaf);
    let Err(mut error) = verify_server_name(&ParsedCertificate::try_from(&restated.der)?, host)
    else {
        return Ok(());
    };
    let fields = parse(leaf).map_err(damaged)?;
    let alternatives = fields.get_extension::<SubjectAltName>().map_err(damaged)?;
    let alternatives = alternatives.map(|(_, names)| names.0).unwrap_or_default();
    let has_addresses = alternatives.iter().any(|it| matches!(it, GeneralName::IpAddress(_)));
    if has_addresses && matches!(host, ServerName::IpAddress(_)) {
        return Err(error);
    }
    let mut names = Vec::from_iter(alternatives.into_iter().filter_map(dns_name));
    if names.is_empty() {
        names.extend(fields.subject().common_name().ok().flatten().map(|it| it.value().into()));
        if let rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext {
            presented,
            ..
        }) = &mut error
        {
            presented.extend(names.iter().map(|name| format!("CommonName({name:?})")));
        }
    }
    if !names.iter().any(|name| covers(name, host)) {
        return Err(error);
    }
    // webpki has not held this name to the constraints.
    if has_name_constraints(leaf, intermediates, trust) {
        let why = "its authority has name constraints, so the host must be in its subjectAltName";
        return Err(Fault::Other(why.into()).into());
    }
    Ok(())
}

/// A wildcard stands for one whole label of a host name, in front of at least two others.
fn covers(name: &str, host: &ServerName<'_>) -> bool {
    let text = host.to_str();
    match (name.strip_prefix("*."), host) {
        (Some(domain), ServerName::DnsName(_)) if domain.contains('.') => {
            text.split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(domain))
        }
        _ => name.eq_ignore_ascii_case(&text),
    }
}

fn dns_name(name: GeneralName) -> Option<String> {
    let GeneralName::DnsName(name) = name else { return None };
    Some(name.to_string())
}

/// On any path that webpki may have taken.
fn has_name_constraints<'a>(
    leaf: &CertificateDer<'a>,
    intermediates: &[CertificateDer<'a>],
    trust: &Trust,
) -> bool {
    let is_constrained = |der: &CertificateDer<'_>| {
        parse(der).ok().is_none_or(|it| extension(&it, NameConstraints::OID).is_some())
    };
    let trusted = trust.issuers_of(&[std::slice::from_ref(leaf), intermediates].concat());
    intermediates.iter().any(is_constrained) || trusted.iter().any(|it| is_constrained(&it.der))
}

fn extension(fields: &Fields, id: ObjectIdentifier) -> Option<&[u8]> {
    Some(fields.extensions()?.iter().find(|it| it.extn_id == id)?.extn_value.as_bytes())
}

fn parse(der: &[u8]) -> der::Result<Fields> {
    Ok(CertificateInner::<Raw>::from_der(der)?.tbs_certificate().clone())
}

fn damaged(error: der::Error) -> Fault {
    Fault::Other(error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_covers_one_label_and_no_address() {
        for (name, host, is_covered) in [
            ("*.site.lan", "Hub.site.LAN", true),
            ("*.site.lan", "a.hub.site.lan", false),
            ("*.site.lan", "site.lan", false),
            ("*.com", "example.com", false),
            ("h*.site.lan", "hub.site.lan", false),
            ("*", "hub", false),
            ("*.0.0.1", "127.0.0.1", false),
            ("hub\0.other.lan", "hub", false),
            ("::1", "::1", true),
        ] {
            assert_eq!(covers(name, &host.try_into().unwrap()), is_covered, "{name} {host}");
        }
    }
}
