//! The server's side of SCRAM-SHA-256 (RFC 5802, RFC 7677), without channel binding.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::{fmt, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use keelmq_protocol::{Reason, Violation};
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

use super::decoy::Decoys;
use super::hash::Hash;
use super::passwords::{Account, Passwords};
use super::refusal::WRONG_PASSWORD;

/// Four times the least that RFC 7677 asks for. The client computes them, and may be small.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(16_384).unwrap();

const SALT_BYTES: usize = 16;

/// Keeps the answer, which repeats the client's nonce, within an MQTT field.
const MAX_MESSAGE_BYTES: usize = 4096;

const MALFORMED: Violation =
    Violation::new(Reason::NotAuthorized, "the authentication data is not the next SCRAM message");

type Key = [u8; digest::SHA256_OUTPUT_LEN];

/// No password has this hash. With it, refusing an unknown user takes as long as any other.
static NOBODY: Verifier =
    Verifier { iterations: ITERATIONS, salt: Vec::new(), stored_key: [0; 32], server_key: [0; 32] };

/// An exchange that awaits the client's proof.
pub struct Challenge {
    /// `None` if there is no such user, which shows only at the end.
    account: Option<Arc<Account>>,
    /// What the client's last message must start with.
    expected: String,
    /// The first message of each side.
    transcript: String,
}

/// What is stored of a password. It is written as in RFC 5803.
#[derive(PartialEq)]
pub struct Verifier {
    pub iterations: NonZeroU32,
    pub salt: Vec<u8>,
    stored_key: Key,
    server_key: Key,
}

impl Challenge {
    /// Reads the client's first message, and returns the server's.
    pub fn begin(
        passwords: &Passwords,
        decoys: &Decoys,
        message: &[u8],
    ) -> Result<(Self, String), Violation> {
        let mut nonce = [0; 18];
        let no_nonce = Violation::new(Reason::UnspecifiedError, "cannot make a nonce");
        getrandom::fill(&mut nonce).or(Err(no_nonce))?;
        Self::with_nonce(passwords, decoys, message, &BASE64_STANDARD.encode(nonce))
            .ok_or(MALFORMED)
    }

    /// Reads the client's last message, and returns the server's.
    pub fn finish(self, message: &[u8]) -> Result<(Arc<Account>, String), Violation> {
        let (body, proof) = text(message).and_then(|it| it.rsplit_once(",p=")).ok_or(MALFORMED)?;
        let extensions = body.strip_prefix(&self.expected);
        extensions.filter(|rest| rest.is_empty() || rest.starts_with(',')).ok_or(MALFORMED)?;
        let mut client_key = decode_key(proof).ok_or(MALFORMED)?;
        let verifier = match self.account.as_ref().map(|account| &account.hash) {
            Some(Hash::Scram(verifier)) => verifier,
            _ => &NOBODY,
        };
        let signed = format!("{},{body}", self.transcript);
        let signature = sign(&verifier.stored_key, &signed);
        client_key.iter_mut().zip(signature).for_each(|(byte, mask)| *byte ^= mask);
        if !bool::from(sha256(&client_key).ct_eq(&verifier.stored_key)) {
            return Err(WRONG_PASSWORD);
        }
        let answer = format!("v={}", BASE64_STANDARD.encode(sign(&verifier.server_key, &signed)));
        Ok((self.account.ok_or(WRONG_PASSWORD)?, answer))
    }

    fn with_nonce(
        passwords: &Passwords,
        decoys: &Decoys,
        message: &[u8],
        ours: &str,
    ) -> Option<(Self, String)> {
        let message = text(message)?;
        let (binding, rest) = message.split_once(',')?;
        let (acting_as, bare) = rest.split_once(',')?;
        let mut fields = bare.split(',');
        let name = fields.next()?.strip_prefix("n=")?;
        let theirs = fields.next()?.strip_prefix("r=").filter(|nonce| !nonce.is_empty())?;
        let is_self = acting_as.is_empty() || acting_as.strip_prefix("a=") == Some(name);
        if !matches!(binding, "n" | "y") || !is_self {
            return None;
        }

        let user = name.replace("=2C", ",").replace("=3D", "=");
        let account = passwords.get(&user).cloned();
        // Made for every user, so that the time does not tell either.
        let sample = passwords.scram_sample(decoys, &user);
        let decoy = decoys.salt(&user, sample.map_or(SALT_BYTES, |it| it.salt.len()));
        let (salt, iterations) = match account.as_ref().map(|account| &account.hash) {
            Some(Hash::Scram(verifier)) => (&verifier.salt, verifier.iterations),
            _ => (&decoy, sample.map_or(ITERATIONS, |it| it.iterations)),
        };
        let answer = format!("r={theirs}{ours},s={},i={iterations}", BASE64_STANDARD.encode(salt));
        let header = BASE64_STANDARD.encode(&message[..message.len() - bare.len()]);
        let expected = format!("c={header},r={theirs}{ours}");
        Some((Self { account, expected, transcript: format!("{bare},{answer}") }, answer))
    }
}

impl Verifier {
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

    fn derive(password: &[u8], salt: Vec<u8>, iterations: NonZeroU32) -> Self {
        let prepared = str::from_utf8(password).ok().and_then(|it| stringprep::saslprep(it).ok());
        let password = prepared.as_ref().map_or(password, |text| text.as_bytes());
        let mut salted = Key::default();
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, &salt, password, &mut salted);
        let stored_key = sha256(&sign(&salted, "Client Key"));
        Self { iterations, salt, stored_key, server_key: sign(&salted, "Server Key") }
    }
}

impl fmt::Display for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [&self.salt[..], &self.stored_key, &self.server_key];
        let [salt, stored, server] = parts.map(|part| BASE64_STANDARD.encode(part));
        write!(f, "SCRAM-SHA-256${}:{salt}${stored}:{server}", self.iterations)
    }
}

fn text(message: &[u8]) -> Option<&str> {
    str::from_utf8(message).ok().filter(|text| text.len() <= MAX_MESSAGE_BYTES)
}

fn decode_key(text: &str) -> Option<Key> {
    BASE64_STANDARD.decode(text).ok()?.try_into().ok()
}

fn sign(key: &Key, text: &str) -> Key {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes());
    tag.as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn sha256(key: &Key) -> Key {
    digest::digest(&digest::SHA256, key).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exchange_in_rfc_7677_runs_as_printed() {
        let salt = BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
        let verifier = Verifier::derive(b"pencil", salt, NonZeroU32::new(4096).unwrap());
        let passwords = Passwords::parse(format!("user:{verifier}").as_bytes(), None).unwrap();
        let (first, ours) = (b"n,,n=user,r=rOprNGfwEbeRWgbNEkqO", "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0");
        let (challenge, answer) =
            Challenge::with_nonce(&passwords, &Decoys::new(b""), first, ours).unwrap();
        let nonce = format!("rOprNGfwEbeRWgbNEkqO{ours}");
        assert_eq!(answer, format!("r={nonce},s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096"));
        let last = format!("c=biws,r={nonce},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        let (_, answer) = challenge.finish(last.as_bytes()).unwrap();
        assert_eq!(answer, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
    }
}
