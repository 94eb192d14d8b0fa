//! Makes and checks what the directory stores of a password.

use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::digest::{SHA512, digest};

use super::hash::{self, Hash};
use super::password_file::PasswordScheme;
use super::scram_credential::ScramCredential;

/// A tenant's token can store a hash, and all logins share the threads that check it. These are several
/// times what any tool writes, and take about a second.
const MAX_ITERATIONS: u32 = 2_000_000;
const MAX_ARGON2_KIB_PASSES: u64 = 1 << 20;

const MAX_HASH_BYTES: usize = 512;

/// Slow on purpose.
pub fn hash_password(password: &[u8], scheme: PasswordScheme) -> io::Result<String> {
    match scheme {
        PasswordScheme::Argon2id => hash::argon2id(password),
        PasswordScheme::Scram => Ok(ScramCredential::generate(password)?.to_string()),
    }
}

/// Returns a password and its hash. Nobody can guess 160 random bits, so one SHA-512 is enough. It
/// starts with letters, so that neither a spreadsheet nor a command takes it for anything but text.
pub fn generate_password() -> io::Result<(String, String)> {
    let mut random = [0; 32];
    getrandom::fill(&mut random)?;
    let (secret, salt) = random.split_at(20);
    let password = format!("kmq_{}", hex::encode(secret));
    let hash = digest(&SHA512, &[password.as_bytes(), salt].concat());
    let [salt, hash] = [salt, hash.as_ref()].map(|bytes| BASE64_STANDARD.encode(bytes));
    Ok((password, format!("$6${salt}${hash}")))
}

/// Checks a hash that comes from outside. An error does not quote it, since it may be a password.
pub fn check_hash(text: &str) -> Result<(), &'static str> {
    if text.len() > MAX_HASH_BYTES {
        return Err("the hash is longer than 512 bytes");
    }
    let is_bearable = fits(&Hash::parse(text)?, 1);
    is_bearable.then_some(()).ok_or("the hash would take too long to check")
}

/// Whether anyone may have the broker check a hash like this, by giving a name that does not exist.
pub(super) fn suits_decoy(hash: &Hash) -> bool {
    fits(hash, 8)
}

/// Whether it can be checked so many `times` within the limits.
fn fits(hash: &Hash, times: u32) -> bool {
    match hash {
        Hash::Sha512 { .. } => true,
        Hash::Pbkdf2 { iterations, .. } => iterations.get() <= MAX_ITERATIONS / times,
        Hash::Scram(credential) => credential.iterations.get() <= MAX_ITERATIONS / times,
        Hash::Argon2id { params, .. } => {
            u64::from(params.m_cost()) * u64::from(params.t_cost())
                <= MAX_ARGON2_KIB_PASSES / u64::from(times)
        }
    }
}

/// Slow on purpose.
pub fn is_password_of(hash: &str, password: &[u8]) -> bool {
    Hash::parse(hash).is_ok_and(|hash| hash.verify(password))
}

/// `None` if it is no hash.
pub fn scheme_of(hash: &str) -> Option<&'static str> {
    Some(match Hash::parse(hash).ok()? {
        Hash::Sha512 { .. } => "sha512",
        Hash::Pbkdf2 { .. } => "pbkdf2",
        Hash::Argon2id { .. } => "argon2id",
        Hash::Scram(_) => "scram",
    })
}
