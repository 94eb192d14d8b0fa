//! Mosquitto's password file, and checking a password without holding up a worker.

use std::num::NonZero;
use std::sync::{Arc, LazyLock, OnceLock};

use foldhash::HashMap;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use super::decoy::Decoys;
use super::fingerprint::{Fingerprint, fingerprint};
use super::hash::Hash;
use super::lines::{self, BadLine};
use super::scram_credential::ScramCredential;

/// Hashing gets half of the cores and at most four, which also bounds its memory. Logins wait
/// here in order, and one whose client gives up leaves the line.
static HASHERS: LazyLock<Semaphore> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    Semaphore::new((cores / 2).clamp(1, 4))
});

/// Bounds the work of choosing a sample, in a file where every hash has a style of its own.
const MAX_SAMPLES: usize = 32;

#[derive(Default)]
pub struct Passwords {
    accounts: HashMap<Arc<str>, Arc<Account>>,
    /// One account for each style of hash. A user who does not exist is made to look like one.
    samples: HashMap<String, Arc<Account>>,
}

pub struct Account {
    pub user: Arc<str>,
    pub hash: Hash,
    /// Of the password that has passed once, so that a fleet reconnects without hashing.
    proven: OnceLock<Fingerprint>,
}

impl Passwords {
    /// Accounts that are as in `previous` are shared with it.
    pub fn parse(bytes: &[u8], previous: Option<&Self>) -> Result<Self, BadLine> {
        let Self { mut accounts, mut samples } = Self::default();
        lines::each(bytes, |line| {
            let (user, hash) = split_entry(line).ok_or("a line is USER:HASH")?;
            let hash = Hash::parse(hash)?;
            let known = previous.and_then(|it| it.get(user)).filter(|known| known.hash == hash);
            let new = || Arc::new(Account { user: user.into(), hash, proven: OnceLock::new() });
            let account = known.cloned().unwrap_or_else(new);
            if samples.len() < MAX_SAMPLES {
                samples.entry(account.hash.style()).or_insert_with(|| account.clone());
            }
            match accounts.insert(account.user.clone(), account) {
                Some(_) => Err(format!("the user {user:?} is on an earlier line too")),
                None => Ok(()),
            }
        })?;
        Ok(Self { accounts, samples })
    }

    pub fn get(&self, user: &str) -> Option<&Arc<Account>> {
        self.accounts.get(user)
    }

    /// Takes as long as a wrong password does, so that a refusal does not tell which users exist.
    pub async fn feign_check(&self, decoys: &Decoys, user: &str, password: &[u8]) {
        let samples = self.samples.iter().map(|(style, account)| (&**style, account));
        if let Some(account) = decoys.choose(user, samples) {
            account.hash_in_turn(password, || false).await;
        }
    }

    /// The entry that `user` is made to look like in SCRAM, if it has none of its own.
    pub fn scram_sample(&self, decoys: &Decoys, user: &str) -> Option<&ScramCredential> {
        let samples = self.samples.iter().filter_map(|(style, account)| match &account.hash {
            Hash::Scram(credential) => Some((&**style, &**credential)),
            _ => None,
        });
        decoys.choose(user, samples)
    }
}

impl Account {
    pub async fn accepts(self: &Arc<Self>, password: &[u8]) -> bool {
        let presented = fingerprint(&[self.user.as_bytes(), password]);
        let is_proven = || self.proven.get().is_some_and(|it| it.ct_eq(&presented).into());
        let is_right = is_proven() || self.hash_in_turn(password, is_proven).await;
        if is_right {
            _ = self.proven.set(presented);
        }
        is_right
    }

    /// `is_proven` is asked when the turn has come, since many clients may share an account.
    async fn hash_in_turn(self: &Arc<Self>, password: &[u8], is_proven: impl Fn() -> bool) -> bool {
        let turn = HASHERS.acquire().await;
        if is_proven() {
            return true;
        }
        let (account, password) = (self.clone(), password.to_vec());
        let verify = move || {
            let _turn = turn;
            account.hash.verify(&password)
        };
        tokio::task::spawn_blocking(verify).await.unwrap_or(false)
    }
}

pub fn split_entry(line: &str) -> Option<(&str, &str)> {
    let (user, hash) = line.split_once(':')?;
    Some((user.trim_ascii(), hash.trim_ascii())).filter(|(user, _)| !user.is_empty())
}
