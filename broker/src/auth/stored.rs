//! The passwords of a user that the directory holds.

use std::sync::Arc;

use keelmq_protocol::Violation;
use keelmq_storage::directory::{Lookup, PasswordId};

use super::decoy::Decoys;
use super::failures::Source;
use super::fingerprint::fingerprint;
use super::hash::Hash;
use super::passwords::{Account, Passwords};
use super::refusal::WRONG_PASSWORD;
use super::secrets::suits_decoy;

/// What the directory has said of the name that a client gave.
pub struct StoredUser {
    pub exists: bool,
    /// Its password, and during an overlap the one before. For a name that has none, made-up ones,
    /// so that the refusal takes as long.
    passwords: Passwords,
    ids: [Option<PasswordId>; 2],
}

impl StoredUser {
    pub fn new(name: &str, Lookup { user, samples, .. }: &Lookup) -> Self {
        let own = user.as_ref().map(|it| it.passwords()).unwrap_or_default();
        let parse = |text: Option<&str>| Hash::parse(text?).ok();
        let [current, previous] = own.map(parse);
        let hashes =
            own.map(Option::unwrap_or_default).into_iter().chain(samples.iter().map(|it| &**it));
        let version = fingerprint(&Vec::from_iter(hashes.map(str::as_bytes)));
        let samples = samples.iter().filter_map(|it| parse(Some(it))).filter(suits_decoy).collect();
        let account = current.map(|hash| Account::new(name, hash, previous));
        let passwords = Passwords::of_one(account, samples, version);
        Self { exists: user.is_some(), passwords, ids: own.map(|hash| hash.map(PasswordId::of)) }
    }

    /// What the name is checked against, given that it is not in the password `file`. A name that is
    /// in neither looks like one in the file or like a stored one, and always like the same.
    pub fn or_decoy<'a>(
        &'a self,
        file: Option<&'a Passwords>,
        decoys: &Decoys,
        name: &str,
    ) -> &'a Passwords {
        let both = [("stored", &self.passwords)].into_iter().chain(file.map(|it| ("file", it)));
        let decoy = decoys.choose(name, both.filter(|(_, it)| !it.is_empty()));
        decoy.filter(|_| self.ids[0].is_none()).unwrap_or(&self.passwords)
    }

    /// Returns which of the user's passwords it is.
    pub async fn check(
        &self,
        passwords: &Passwords,
        decoys: &Decoys,
        source: Source,
        (name, password): (&str, &[u8]),
    ) -> Result<PasswordId, Violation> {
        // A generated secret needs no slow hash, and so no place in the line for one.
        let quick = passwords.get(name).and_then(|account| account.verify_quickly(password));
        let place = match quick {
            Some(place) => place,
            None => passwords.check(decoys, source, name, password).await?.1,
        };
        self.ids[place].ok_or(WRONG_PASSWORD)
    }

    /// SCRAM has one salt, so it takes only the newest password.
    pub fn newest_of(&self, account: &Arc<Account>) -> Option<PasswordId> {
        self.ids[0].filter(|_| {
            self.passwords.get(&account.user).is_some_and(|it| Arc::ptr_eq(it, account))
        })
    }
}
