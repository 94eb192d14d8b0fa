//! What the broker makes up for a user who does not exist, so that nobody can tell who does.

use ring::hmac;

/// Gives the same answers wherever and whenever it has the same secret.
pub struct Decoys(hmac::Key);

impl Decoys {
    pub fn new(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    pub fn salt(&self, user: &str, len: usize) -> Vec<u8> {
        let blocks = (0..).map(|block| self.sign(&format!("salt {block}"), user));
        blocks.flatten().take(len).collect()
    }

    /// The same one of the named `choices` each time, whatever their order.
    pub fn choose<'a, T>(
        &self,
        user: &str,
        choices: impl Iterator<Item = (&'a str, T)>,
    ) -> Option<T> {
        choices.max_by_key(|(name, _)| self.sign(name, user)).map(|(_, choice)| choice)
    }

    /// `purpose` has no line break.
    fn sign(&self, purpose: &str, user: &str) -> Vec<u8> {
        hmac::sign(&self.0, format!("{purpose}\n{user}").as_bytes()).as_ref().into()
    }
}
