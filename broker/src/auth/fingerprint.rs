//! Recognises a secret again without keeping it.

use std::sync::LazyLock;

use ring::hmac;
use ring::rand::SystemRandom;

pub type Fingerprint = [u8; 32];

/// Made anew in each process, so a fingerprint means nothing outside it.
static KEY: LazyLock<hmac::Key> = LazyLock::new(|| {
    let key = hmac::Key::generate(hmac::HMAC_SHA256, &SystemRandom::new());
    key.expect("the system has a source of randomness")
});

pub fn fingerprint(parts: &[&[u8]]) -> Fingerprint {
    let mut context = hmac::Context::with_key(&KEY);
    for part in parts {
        context.update(&part.len().to_le_bytes());
        context.update(part);
    }
    context.sign().as_ref().try_into().expect("SHA-256 has 32 bytes")
}
