//! The forms in which a password is stored: Mosquitto's three, and SCRAM's.

use std::num::NonZeroU32;

use argon2::{Algorithm, Argon2, MIN_SALT_LEN, Params, PasswordHasher, Version};
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use ring::{digest, pbkdf2};
use subtle::ConstantTimeEq;

use super::scram_credential::ScramCredential;

/// Bounds the memory of a login, as Argon2 takes what its hash asks for.
const MAX_ARGON2_KIB: u32 = 256 << 10;

/// A shorter hash has been cut short.
const MIN_ARGON2_BYTES: usize = 10;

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
    Argon2id {
        params: Box<Params>,
        salt: Vec<u8>,
        hash: Vec<u8>,
    },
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
            ["", "argon2id", "v=19", costs, salt, hash] => {
                match parse_argon2id(costs, salt, hash) {
                    Some(Self::Argon2id { params, .. }) if params.m_cost() > MAX_ARGON2_KIB => {
                        return Err("the hash asks for more than 256 MiB of memory");
                    }
                    hash => hash,
                }
            }
            ["SCRAM-SHA-256", salting, keys] => ScramCredential::parse(salting, keys)
                .map(|credential| Self::Scram(credential.into())),
            ["", "6" | "7" | "argon2id", ..] | ["SCRAM-SHA-256", ..] => None,
            _ => return Err("the password is not a known hash"),
        };
        hash.ok_or("the hash is damaged or cut short")
    }

    /// Equal for hashes that take equally long, and that SCRAM would describe alike.
    pub fn style(&self) -> String {
        match self {
            Self::Sha512 { .. } => "sha512".into(),
            Self::Pbkdf2 { iterations, .. } => format!("pbkdf2 {iterations}"),
            Self::Argon2id { params, .. } => {
                format!("argon2id {} {} {}", params.m_cost(), params.t_cost(), params.p_cost())
            }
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
            Self::Argon2id { params, salt, hash } => {
                let argon2 =
                    Argon2::new(Algorithm::Argon2id, Version::V0x13, Params::clone(params));
                let mut found = vec![0; hash.len()];
                argon2.hash_password_into(password, salt, &mut found).is_ok()
                    && found.ct_eq(hash).into()
            }
            Self::Scram(credential) => credential.verify(password),
        }
    }
}

/// With 19 MiB, two passes and a random salt.
pub fn argon2id(password: &[u8]) -> std::io::Result<String> {
    let hash = Argon2::default().hash_password(password).map_err(std::io::Error::other)?;
    Ok(hash.to_string())
}

/// The library's own parser takes no salt over 48 bytes, and Mosquitto's have 64.
fn parse_argon2id(costs: &str, salt: &str, hash: &str) -> Option<Hash> {
    let decode = |text: &str| BASE64_STANDARD_NO_PAD.decode(text).ok();
    let (salt, hash) = (decode(salt).filter(|it| it.len() >= MIN_SALT_LEN)?, decode(hash)?);
    let cost = |name: &str| costs.split(',').find_map(|it| it.strip_prefix(name)?.parse().ok());
    let params = Params::new(cost("m=")?, cost("t=")?, cost("p=")?, Some(hash.len())).ok()?;
    (hash.len() >= MIN_ARGON2_BYTES).then(|| Hash::Argon2id { params: params.into(), salt, hash })
}
