//! The directives that become a listener's `tls`.

use std::fs;

use super::directive::{Directive, take, take_if_true};
use super::draft::{DisableReason, Keys, Notes};
use super::error::Error;

/// Takes the lines that it converts. Returns a reason to disable the listener, if there is one.
pub fn convert(
    lines: &mut Vec<&Directive>,
    keys: &mut Keys,
    notes: &mut Notes,
) -> Result<Option<DisableReason>, Error> {
    let (cert, key) = match (take(lines, "certfile"), take(lines, "keyfile")) {
        (Some(cert), Some(key)) => (cert, key),
        (Some(half), None) | (None, Some(half)) => {
            return Err(half.error("certfile and keyfile must both be given"));
        }
        (None, None) => return Ok(None),
    };
    keys.set("tls.cert", cert.path()?);
    keys.set("tls.key", key.path()?);
    take(lines, "tls_version").map_or(Ok(()), |line| min_version(line, keys, notes))?;
    // OpenSSL also completes the listener's own certificate from these.
    let authorities = authorities(lines, notes)?;
    authorities.iter().for_each(|path| keys.set("tls.chain", &**path));

    let Some(required) = take_if_true(lines, "require_certificate")? else { return Ok(None) };
    let Some(authorities) = authorities else {
        let why = "Mosquitto has no authority to check certificates with; set tls.client_ca";
        return Ok(Some(notes.disable(required, why)));
    };
    keys.set("tls.client_ca", authorities);
    if let Some(crl) = take(lines, "crlfile") {
        keys.set("tls.crl", crl.path()?);
    }
    // If both are on, the second counts.
    for (name, part) in [("use_subject_as_username", "subject"), ("use_identity_as_username", "cn")]
    {
        take_if_true(lines, name)?.into_iter().for_each(|_| keys.set("tls.user_from", part));
    }
    Ok(None)
}

fn min_version(line: &Directive, keys: &mut Keys, notes: &mut Notes) -> Result<(), Error> {
    match line.word() {
        "tlsv1.3" => keys.set("tls.min_version", "1.3"),
        "tlsv1.2" => {}
        "tlsv1.1" | "tlsv1" => notes.differs(
            line,
            "TLS 1.2 is the oldest version; docs/transports.md shows a proxy for older devices",
        ),
        _ => return Err(line.error("must be tlsv1.2 or tlsv1.3")),
    }
    Ok(())
}

/// The file or the folder with the authorities that Mosquitto trusts, if it trusts any.
fn authorities(lines: &mut Vec<&Directive>, notes: &mut Notes) -> Result<Option<String>, Error> {
    match (take(lines, "cafile"), take(lines, "capath")) {
        (Some(file), folder) => {
            let why = "only the cafile is used; add the folder's authorities to that file";
            folder.into_iter().for_each(|folder| notes.left_out(folder, why));
            file.path().map(Some)
        }
        (None, Some(folder)) if has_hashed_names(&folder.path()?) => folder.path().map(Some),
        (None, Some(folder)) => {
            let why = "the folder cannot be read, or has no names from `openssl rehash`";
            notes.left_out(folder, why);
            Ok(None)
        }
        (None, None) => Ok(None),
    }
}

/// OpenSSL finds an authority only under a name such as `5ed36f99.0`. KeelMQ would trust any
/// certificate in a folder that has no such name.
fn has_hashed_names(folder: &str) -> bool {
    let is_hash = |name: &str| name.len() == 8 && name.bytes().all(|it| it.is_ascii_hexdigit());
    let mut names = fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.file_name());
    names.any(|name| name.to_str().and_then(|it| it.strip_suffix(".0")).is_some_and(is_hash))
}
