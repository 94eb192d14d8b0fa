//! A certificate's subject or issuer as text.
//!
//! Mosquitto's `use_subject_as_username` has OpenSSL write it, and ACL files hold the result. So this
//! keeps to OpenSSL's reading of RFC 2253, where `x509_cert` has other short names and escapes.

use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::der::asn1::Any;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Encode, Tag, Tagged};
use x509_cert::name::Name;

/// Any other attribute is written as its number, with its value in hexadecimal.
const SHORT_NAMES: &[(&str, &str)] = &[
    ("2.5.4.3", "CN"),
    ("2.5.4.4", "SN"),
    ("2.5.4.5", "serialNumber"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "street"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("2.5.4.12", "title"),
    ("2.5.4.13", "description"),
    ("2.5.4.15", "businessCategory"),
    ("2.5.4.16", "postalAddress"),
    ("2.5.4.17", "postalCode"),
    ("2.5.4.18", "postOfficeBox"),
    ("2.5.4.19", "physicalDeliveryOfficeName"),
    ("2.5.4.20", "telephoneNumber"),
    ("2.5.4.41", "name"),
    ("2.5.4.42", "GN"),
    ("2.5.4.43", "initials"),
    ("2.5.4.44", "generationQualifier"),
    ("2.5.4.45", "x500UniqueIdentifier"),
    ("2.5.4.46", "dnQualifier"),
    ("2.5.4.51", "houseIdentifier"),
    ("2.5.4.54", "dmdName"),
    ("2.5.4.65", "pseudonym"),
    ("2.5.4.72", "role"),
    ("2.5.4.97", "organizationIdentifier"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.3", "mail"),
    ("0.9.2342.19200300.100.1.6", "roomNumber"),
    ("0.9.2342.19200300.100.1.9", "host"),
    ("0.9.2342.19200300.100.1.25", "DC"),
    ("0.9.2342.19200300.100.1.44", "uid"),
    ("0.9.2342.19200300.100.1.48", "buildingName"),
    ("1.2.840.113549.1.9.1", "emailAddress"),
    ("1.2.840.113549.1.9.2", "unstructuredName"),
    ("1.2.840.113549.1.9.7", "challengePassword"),
    ("1.2.840.113549.1.9.8", "unstructuredAddress"),
    ("1.3.6.1.4.1.311.60.2.1.1", "jurisdictionL"),
    ("1.3.6.1.4.1.311.60.2.1.2", "jurisdictionST"),
    ("1.3.6.1.4.1.311.60.2.1.3", "jurisdictionC"),
];

/// Printable ASCII, with the last attribute first: `CN=K\C3\BCche,O=Acme\, Inc.`
pub fn write(name: &Name) -> String {
    let mut parts = Vec::new();
    for part in name.iter_rdn() {
        let mut attributes = Vec::from_iter(part.iter().map(attribute));
        attributes.reverse();
        parts.push(attributes.join("+"));
    }
    parts.reverse();
    parts.join(",")
}

/// Old tools put UTF-8, or characters such as `_`, into kinds of text that do not allow them.
/// Mosquitto takes the bytes as they are.
pub fn common_name(name: &Name) -> Option<String> {
    let value = &name.iter().find(|it| it.oid == COMMON_NAME)?.value;
    let bytes = if value.tag() == Tag::BmpString { utf8(value)? } else { value.value().into() };
    String::from_utf8(bytes).ok()
}

fn attribute(AttributeTypeAndValue { oid, value }: &AttributeTypeAndValue) -> String {
    let number = oid.to_string();
    let name = SHORT_NAMES.iter().find(|(known, _)| *known == number).map(|(_, name)| *name);
    let text = match name.and_then(|_| utf8(value)) {
        Some(text) => escape(&text),
        None => {
            let bytes = value.to_der().unwrap_or_default();
            format!("#{}", String::from_iter(bytes.iter().map(|byte| format!("{byte:02X}"))))
        }
    };
    format!("{}={text}", name.unwrap_or(&number))
}

/// `None` if it is not text.
fn utf8(value: &Any) -> Option<Vec<u8>> {
    let bytes = value.value();
    let text = match value.tag() {
        Tag::Utf8String => return Some(bytes.into()),
        Tag::BmpString => {
            let (units, []) = bytes.as_chunks() else { return None };
            String::from_utf16(&Vec::from_iter(units.iter().copied().map(u16::from_be_bytes)))
                .ok()?
        }
        Tag::PrintableString
        | Tag::Ia5String
        | Tag::TeletexString
        | Tag::NumericString
        | Tag::VisibleString => bytes.iter().copied().map(char::from).collect(),
        _ => return None,
    };
    Some(text.into())
}

fn escape(text: &[u8]) -> String {
    let escape = |(at, &byte): (usize, &u8)| {
        // OpenSSL takes the only character of a value as its last, and not as its first.
        let is_last = at + 1 == text.len();
        match char::from(byte) {
            special @ (',' | '+' | '"' | '\\' | '<' | '>' | ';') => format!("\\{special}"),
            '#' if at == 0 && !is_last => "\\#".into(),
            ' ' if at == 0 || is_last => "\\ ".into(),
            plain @ ' '..='~' => plain.into(),
            _ => format!("\\{byte:02X}"),
        }
    };
    text.iter().enumerate().map(escape).collect()
}
