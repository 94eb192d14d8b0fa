//! The forms in which a password is stored: Mosquitto's three, and SCRAM's.

use std::num::NonZeroU32;

use argon2::{Argon2, Params, PasswordHash, PasswordHasher, PasswordVerifier};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::{digest, pbkdf2};
use subtle::ConstantTimeEq;

use super::scram_credential::ScramCredential;

/// Bounds the memory of a login, as Argon2 takes what its hash asks for.
const MAX_ARGON2_KIB: u32 = 256 << 10;

#[derive(PartialEq)]
pub enum Hash {
    /// One SHA-512 of the password and then the salt. It is not crypt(3).
    Sha512 {
        salt: Vec<u8>,
        hash: Vec<u8>,
    },
    Pbkdf2 {
        iterations: NonZeroU32,
        salt: Vec<u8>,
        hash: Vec<u8>,
    },
    Argon2id(Box<str>),
    Scram(Box<ScramCredential>),
}

impl Hash {
    /// An error does not quote the text, which may be a password.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let decode = |text: &str| BASE64_STANDARD.decode(text).ok();
        let sha512 = |text| decode(text).filter(|hash| hash.len() == digest::SHA512_OUTPUT_LEN);
        let hash = match text.split('$').collect::<Vec<_>>()[..] {
            ["", "6", salt, hash] => {
                decode(salt).zip(sha512(hash)).map(|(salt, hash)| Self::Sha512 { salt, hash })
            }
            ["", "7", iterations, salt, hash] => (iterations.parse().ok())
                .zip(decode(salt).zip(sha512(hash)))
                .map(|(iterations, (salt, hash))| Self::Pbkdf2 { iterations, salt, hash }),
            ["", "argon2id", ..] => match argon2_kib(text) {
                Some(kib) if kib > MAX_ARGON2_KIB => {
                    return Err("the hash asks for more than 256 MiB of memory");
                }
                kib => kib.map(|_| Self::Argon2id(text.into())),
            },
            ["SCRAM-SHA-256", salting, keys] => ScramCredential::parse(salting, keys)
                .map(|credential| Self::Scram(credential.into())),
            ["", "6" | "7", ..] | ["SCRAM-SHA-256", ..] => None,
            _ => return Err("the password is not a known hash; set it with keelmq passwd"),
        };
        hash.ok_or("the hash is damaged or cut short")
    }

    /// Equal for hashes that take equally long, and that SCRAM would describe alike.
    pub fn style(&self) -> String {
        match self {
            Self::Sha512 { .. } => "sha512".into(),
            Self::Pbkdf2 { iterations, .. } => format!("pbkdf2 {iterations}"),
            // Without the salt and the hash.
            Self::Argon2id(text) => text.rsplitn(3, '$').last().unwrap_or_default().into(),
            Self::Scram(it) => format!("scram {} {}", it.iterations, it.salt.len()),
        }
    }

    /// Slow on purpose.
    pub fn verify(&self, password: &[u8]) -> bool {
        match self {
            Self::Sha512 { salt, hash } => {
                digest::digest(&digest::SHA512, &[password, salt].concat())
                    .as_ref()
                    .ct_eq(hash)
                    .into()
            }
            Self::Pbkdf2 { iterations, salt, hash } => {
                pbkdf2::verify(pbkdf2::PBKDF2_HMAC_SHA512, *iterations, salt, password, hash)
                    .is_ok()
            }
            Self::Argon2id(text) => Argon2::default().verify_password(password, &**text).is_ok(),
            Self::Scram(credential) => credential.verify(password),
        }
    }
}

/// With 19 MiB, two passes and a random salt.
pub fn argon2id(password: &[u8]) -> std::io::Result<String> {
    let hash = Argon2::default().hash_password(password).map_err(std::io::Error::other)?;
    Ok(hash.to_string())
}

fn argon2_kib(text: &str) -> Option<u32> {
    let parsed =
        PasswordHash::new(text).ok().filter(|it| it.salt.is_some() && it.hash.is_some())?;
    Params::try_from(&parsed).ok().map(|params| params.m_cost())
}
