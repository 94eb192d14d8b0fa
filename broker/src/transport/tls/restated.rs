//! Certificates and revocation lists that OpenSSL takes, restated in the form that webpki takes.
//!
//! webpki reads the copy, and checks all that it checks of any other. Only the signature is verified
//! against the original, since those are the bytes that the authority has signed.

use tokio_rustls::rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm,
};
use x509_cert::der::asn1::{Any, OctetString};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::{self, Decode, Encode, Tag, TagNumber, Tagged};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::{BasicConstraints, CrlNumber, KeyUsage};

const CERTIFICATE_VERSION: Tag = explicit(0);
const CERTIFICATE_EXTENSIONS: Tag = explicit(3);
const LIST_EXTENSIONS: Tag = explicit(0);

/// A serial number, an algorithm, an issuer, two dates, a subject and a key.
const VERSION_1_FIELDS: usize = 6;

/// The signed part of a certificate or a list, before and after.
#[derive(Debug)]
pub struct Restatement {
    original: Vec<u8>,
    copy: Vec<u8>,
}

/// A peer's own certificate.
pub struct Leaf<'a> {
    /// It has the names, the dates and the key of the original.
    pub der: CertificateDer<'a>,
    pub restatement: Option<Restatement>,
}

/// Verifies the signature of each of `restatements` against its original.
#[derive(Debug)]
pub struct AsSigned<'a> {
    pub algorithm: &'static dyn SignatureVerificationAlgorithm,
    pub restatements: &'a [&'a Restatement],
}

impl<'a> Leaf<'a> {
    /// Version 1, which `openssl x509 -req` has long made, says the same as version 3 without
    /// extensions. `CA:TRUE`, which `openssl req -x509` adds, gives a key a further use.
    pub fn new(original: &'a CertificateDer<'_>) -> Self {
        let edit = |fields: &mut Vec<Any>| match &mut fields[..] {
            [.., last] if last.tag() == CERTIFICATE_EXTENSIONS => drop_authority(last),
            all @ [_, ..] if all.len() == VERSION_1_FIELDS && all[0].tag() == Tag::Integer => {
                fields.insert(0, Any::new(CERTIFICATE_VERSION, 2u8.to_der()?)?);
                Ok(true)
            }
            _ => Ok(false),
        };
        match restate(original, edit) {
            Ok(Some((der, it))) => Self { der: der.into(), restatement: Some(it) },
            // If it is damaged, webpki says so.
            Ok(None) | Err(_) => Self { der: original.as_ref().into(), restatement: None },
        }
    }
}

impl SignatureVerificationAlgorithm for AsSigned<'_> {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let restated = self.restatements.iter().find(|it| it.copy == message);
        let message = restated.map_or(message, |it| &it.original);
        self.algorithm.verify_signature(public_key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}

/// A list without extensions becomes one of version 2 with the number 0. `openssl ca` writes such a
/// list unless its config sets `crlnumber`.
pub fn revocation_list(original: &[u8]) -> Option<(Vec<u8>, Restatement)> {
    let edit = |fields: &mut Vec<Any>| {
        if fields.last().is_none_or(|last| last.tag() == LIST_EXTENSIONS) {
            return Ok(false);
        }
        if fields[0].tag() != Tag::Integer {
            fields.insert(0, Any::encode_from(&1u8)?);
        }
        let extn_value = OctetString::new(0u8.to_der()?)?;
        let number = Extension { extn_id: CrlNumber::OID, critical: false, extn_value };
        fields.push(Any::new(LIST_EXTENSIONS, vec![number].to_der()?)?);
        Ok(true)
    };
    restate(original, edit).ok()?
}

/// `edit` gets the fields of the signed part, and returns whether it has changed them.
fn restate(
    whole: &[u8],
    edit: impl FnOnce(&mut Vec<Any>) -> der::Result<bool>,
) -> der::Result<Option<(Vec<u8>, Restatement)>> {
    let mut parts = Vec::<Any>::from_der(whole)?;
    let Some(signed) = parts.first_mut() else { return Ok(None) };
    let mut fields = signed.decode_as()?;
    if !edit(&mut fields)? {
        return Ok(None);
    }
    let restatement = Restatement { original: signed.to_der()?, copy: fields.to_der()? };
    *signed = Any::from_der(&restatement.copy)?;
    Ok(Some((parts.to_der()?, restatement)))
}

/// Takes `CA:TRUE` out, unless the key may only sign certificates and lists.
fn drop_authority(field: &mut Any) -> der::Result<bool> {
    let mut extensions = Vec::<Extension>::from_der(field.value())?;
    let find = |oid| extensions.iter().position(|it| it.extn_id == oid);
    let value = |at: usize| extensions[at].extn_value.as_bytes();
    let Some(constraints) = find(BasicConstraints::OID) else { return Ok(false) };
    let usage = find(KeyUsage::OID).map(|at| KeyUsage::from_der(value(at))).transpose()?;
    if !BasicConstraints::from_der(value(constraints))?.ca
        || usage.is_some_and(|it| !it.digital_signature())
    {
        return Ok(false);
    }
    extensions.remove(constraints);
    *field = Any::new(CERTIFICATE_EXTENSIONS, extensions.to_der()?)?;
    Ok(true)
}

const fn explicit(number: u32) -> Tag {
    Tag::ContextSpecific { constructed: true, number: TagNumber(number) }
}
