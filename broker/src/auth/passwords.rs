//! Mosquitto's password file, and checking a password against it.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use keelmq_protocol::Violation;
use subtle::ConstantTimeEq;

use super::decoy::Decoys;
use super::failures::Source;
use super::fingerprint::{Fingerprint, fingerprint};
use super::hash::Hash;
use super::hashers::{Guess, HASHERS};
use super::line::Check;
use super::lines::{self, BadLine};
use super::refusal::WRONG_PASSWORD;
use super::scram_credential::ScramCredential;

/// Bounds the work of choosing a sample, in a file where every hash has a style of its own.
const MAX_SAMPLES: usize = 32;

#[derive(Default)]
pub struct Passwords {
    accounts: HashMap<Arc<str>, Arc<Account>>,
    /// One account for each style of hash. A user who does not exist is made to look like one.
    samples: HashMap<String, Arc<Account>>,
    /// Of the whole file. A change to it voids the remembered results of all names alike, whether
    /// or not they exist.
    version: Fingerprint,
}

pub struct Account {
    pub user: Arc<str>,
    pub hash: Hash,
    /// A stored user's old password, while that still counts.
    previous: Option<Box<Hash>>,
    /// Of the password that has passed once, so that a fleet reconnects without hashing.
    proven: OnceLock<Fingerprint>,
}

impl Passwords {
    /// Accounts that are as in `previous` are shared with it.
    pub fn parse(bytes: &[u8], previous: Option<&Self>) -> Result<Self, BadLine> {
        let Self { mut accounts, mut samples, .. } = Self::default();
        lines::each(bytes, |line| {
            let (user, hash) = split_entry(line).ok_or("a line is USER:HASH")?;
            let hash = Hash::parse(hash).map_err(|problem| {
                format!(
                    "{problem}. To mend this line, run `keelmq passwd FILE USER` with this file and \
                     the user {user:?}, and enter that user's password"
                )
            })?;
            let known = previous.and_then(|it| it.get(user)).filter(|known| known.hash == hash);
            let new = || Account::new(user, hash, None);
            let account = known.cloned().unwrap_or_else(new);
            if samples.len() < MAX_SAMPLES {
                samples.entry(account.hash.style()).or_insert_with(|| account.clone());
            }
            match accounts.insert(account.user.clone(), account) {
                Some(_) => Err(format!("the user {user:?} is on an earlier line too")),
                None => Ok(()),
            }
        })?;
        Ok(Self { accounts, samples, version: fingerprint(&[bytes]) })
    }

    /// For one login of a stored user: its `own` account, or else the `samples`. `version` differs
    /// whenever their hashes do.
    pub fn of_one(own: Option<Arc<Account>>, samples: Vec<Hash>, version: Fingerprint) -> Self {
        let samples =
            samples.into_iter().map(|hash| Account::new("", hash, None)).chain(own.clone());
        Self {
            samples: samples.map(|account| (account.hash.style(), account)).collect(),
            accounts: own.into_iter().map(|account| (account.user.clone(), account)).collect(),
            version,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.samples.is_empty()
    }

    pub fn get(&self, user: &str) -> Option<&Arc<Account>> {
        self.accounts.get(user)
    }

    /// A user who does not exist takes the same steps as a wrong password does, so that neither
    /// the time nor the order of refusals tells which users exist. Also returns the place of the hash
    /// that has matched.
    pub async fn check(
        &self,
        decoys: &Decoys,
        source: Source,
        user: &str,
        password: &[u8],
    ) -> Result<(&Arc<Account>, usize), Violation> {
        let (own, presented) = (self.get(user), proof(user, password));
        if let Some(account) = own.filter(|account| account.is_proven_by(&presented)) {
            return Ok((account, 0));
        }
        let samples = self.samples.iter().map(|(style, account)| (&**style, account));
        let sample = decoys.choose(user, samples);
        let account = own.or(sample).ok_or(WRONG_PASSWORD)?.clone();
        let work = Guess { account, password: password.into(), is_decoy: own.is_none() };
        let credentials = fingerprint(&[&self.version, &presented]);
        let place = HASHERS.check(Check { credentials, source, work }).await?;
        Ok((own.ok_or(WRONG_PASSWORD)?, place))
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
    pub fn new(user: &str, hash: Hash, previous: Option<Hash>) -> Arc<Self> {
        let (previous, proven) = (previous.map(Box::new), OnceLock::new());
        Arc::new(Self { user: user.into(), hash, previous, proven })
    }

    /// Returns 0 for its password, and 1 for the previous one. Slow on purpose.
    pub fn verify(&self, password: &[u8]) -> Option<usize> {
        self.hashes().position(|hash| hash.verify(password))
    }

    /// The same for those hashes that take only a microsecond.
    pub fn verify_quickly(&self, password: &[u8]) -> Option<usize> {
        self.hashes().position(|hash| matches!(hash, Hash::Sha512 { .. }) && hash.verify(password))
    }

    fn hashes(&self) -> impl Iterator<Item = &Hash> {
        [&self.hash].into_iter().chain(self.previous.as_deref())
    }

    /// `password` has passed.
    pub fn remember(&self, password: &[u8]) {
        _ = self.proven.set(proof(&self.user, password));
    }

    fn is_proven_by(&self, presented: &Fingerprint) -> bool {
        self.proven.get().is_some_and(|proven| proven.ct_eq(presented).into())
    }
}

fn proof(user: &str, password: &[u8]) -> Fingerprint {
    fingerprint(&[user.as_bytes(), password])
}

pub fn split_entry(line: &str) -> Option<(&str, &str)> {
    let (user, hash) = line.split_once(':')?;
    Some((user.trim_ascii(), hash.trim_ascii())).filter(|(user, _)| !user.is_empty())
}
