//! A password as SCRAM-SHA-256 stores it, and the proofs and signatures computed from it.

use std::num::NonZeroU32;
use std::{fmt, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

/// Four times the least that RFC 7677 asks for. The client computes them, and may be small.
pub const ITERATIONS: NonZeroU32 = NonZeroU32::new(16_384).unwrap();

pub const SALT_BYTES: usize = 16;

pub type Key = [u8; digest::SHA256_OUTPUT_LEN];

/// No password has this hash. With it, refusing an unknown user takes as long as any other.
pub static NOBODY: ScramCredential = ScramCredential {
    iterations: ITERATIONS,
    salt: Vec::new(),
    stored_key: [0; 32],
    server_key: [0; 32],
};

/// What is stored of a password. It is written as in RFC 5803.
#[derive(PartialEq)]
pub struct ScramCredential {
    pub iterations: NonZeroU32,
    pub salt: Vec<u8>,
    stored_key: Key,
    server_key: Key,
}

impl ScramCredential {
    pub fn generate(password: &[u8]) -> io::Result<Self> {
        let mut salt = vec![0; SALT_BYTES];
        getrandom::fill(&mut salt)?;
        Ok(Self::derive(password, salt, ITERATIONS))
    }

    /// From `ITERATIONS:SALT` and `STORED_KEY:SERVER_KEY`.
    pub fn parse(salting: &str, keys: &str) -> Option<Self> {
        let ((iterations, salt), (stored, server)) =
            salting.split_once(':').zip(keys.split_once(':'))?;
        Some(Self {
            iterations: iterations.parse().ok()?,
            salt: BASE64_STANDARD.decode(salt).ok()?,
            stored_key: decode_key(stored)?,
            server_key: decode_key(server)?,
        })
    }

    pub fn verify(&self, password: &[u8]) -> bool {
        let derived = Self::derive(password, self.salt.clone(), self.iterations);
        derived.stored_key.ct_eq(&self.stored_key).into()
    }

    /// Whether the client's proof of `auth_message` shows that it knows the password.
    pub fn accepts_proof(&self, auth_message: &str, proof: Key) -> bool {
        let mut client_key = proof;
        let signature = sign(&self.stored_key, auth_message);
        client_key.iter_mut().zip(signature).for_each(|(byte, mask)| *byte ^= mask);
        sha256(&client_key).ct_eq(&self.stored_key).into()
    }

    /// Shows the client that the server holds this credential.
    pub fn server_signature(&self, auth_message: &str) -> Key {
        sign(&self.server_key, auth_message)
    }

    pub fn derive(password: &[u8], salt: Vec<u8>, iterations: NonZeroU32) -> Self {
        let prepared = str::from_utf8(password).ok().and_then(|it| stringprep::saslprep(it).ok());
        let password = prepared.as_ref().map_or(password, |text| text.as_bytes());
        let mut salted = Key::default();
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, &salt, password, &mut salted);
        let stored_key = sha256(&sign(&salted, "Client Key"));
        Self { iterations, salt, stored_key, server_key: sign(&salted, "Server Key") }
    }
}

impl fmt::Display for ScramCredential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [&self.salt[..], &self.stored_key, &self.server_key];
        let [salt, stored, server] = parts.map(|part| BASE64_STANDARD.encode(part));
        write!(f, "SCRAM-SHA-256${}:{salt}${stored}:{server}", self.iterations)
    }
}

pub fn decode_key(text: &str) -> Option<Key> {
    BASE64_STANDARD.decode(text).ok()?.try_into().ok()
}

fn sign(key: &Key, text: &str) -> Key {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes());
    tag.as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn sha256(key: &Key) -> Key {
    digest::digest(&digest::SHA256, key).as_ref().try_into().expect("SHA-256 has 32 bytes")
}
