//! The server's side of SCRAM-SHA-256 (RFC 5802, RFC 7677), without channel binding.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use keelmq_protocol::{Reason, Violation};

use super::decoy::Decoys;
use super::hash::Hash;
use super::passwords::{Account, Passwords};
use super::refusal::WRONG_PASSWORD;
use super::scram_credential::{ITERATIONS, NOBODY, SALT_BYTES, decode_key};

/// Keeps the answer, which repeats the client's nonce, within an MQTT field.
const MAX_MESSAGE_BYTES: usize = 4096;

const MALFORMED: Violation =
    Violation::new(Reason::NotAuthorized, "the authentication data is not the next SCRAM message");

/// An exchange that awaits the client's proof.
pub struct Challenge {
    /// `None` if there is no such user, which shows only at the end.
    account: Option<Arc<Account>>,
    /// What the client's last message must start with.
    expected: String,
    /// The first message of each side.
    transcript: String,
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
        let proof = decode_key(proof).ok_or(MALFORMED)?;
        let credential = match self.account.as_ref().map(|account| &account.hash) {
            Some(Hash::Scram(credential)) => credential,
            _ => &NOBODY,
        };
        let auth_message = format!("{},{body}", self.transcript);
        if !credential.accepts_proof(&auth_message, proof) {
            return Err(WRONG_PASSWORD);
        }
        let signature = credential.server_signature(&auth_message);
        let answer = format!("v={}", BASE64_STANDARD.encode(signature));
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

        let user = unescape(name);
        let account = passwords.get(&user).cloned();
        // Made for every user, so that the time does not tell either.
        let sample = passwords.scram_sample(decoys, &user);
        let decoy = decoys.salt(&user, sample.map_or(SALT_BYTES, |it| it.salt.len()));
        let (salt, iterations) = match account.as_ref().map(|account| &account.hash) {
            Some(Hash::Scram(credential)) => (&credential.salt, credential.iterations),
            _ => (&decoy, sample.map_or(ITERATIONS, |it| it.iterations)),
        };
        let answer = format!("r={theirs}{ours},s={},i={iterations}", BASE64_STANDARD.encode(salt));
        let header = BASE64_STANDARD.encode(&message[..message.len() - bare.len()]);
        let expected = format!("c={header},r={theirs}{ours}");
        Some((Self { account, expected, transcript: format!("{bare},{answer}") }, answer))
    }
}

/// The user that a client's first message names.
pub fn claimed_user(message: &[u8]) -> Option<String> {
    text(message)?.split(',').nth(2)?.strip_prefix("n=").map(unescape)
}

fn unescape(name: &str) -> String {
    name.replace("=2C", ",").replace("=3D", "=")
}

fn text(message: &[u8]) -> Option<&str> {
    str::from_utf8(message).ok().filter(|text| text.len() <= MAX_MESSAGE_BYTES)
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use super::super::scram_credential::ScramCredential;
    use super::*;

    #[test]
    fn the_exchange_in_rfc_7677_runs_as_printed() {
        let salt = BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
        let credential = ScramCredential::derive(b"pencil", salt, NonZeroU32::new(4096).unwrap());
        let passwords = Passwords::parse(format!("user:{credential}").as_bytes(), None).unwrap();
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
