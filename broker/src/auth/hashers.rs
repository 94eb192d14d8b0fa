//! Hashes passwords on threads of their own, and remembers each result.

use std::num::NonZero;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::thread;
use std::time::Instant;

use keelmq_protocol::Violation;

use super::checks::{Checks, unless_gone};
use super::fingerprint::Fingerprint;
use super::line::Check;
use super::passwords::Account;
use super::recent::Recent;
use super::refusal::WRONG_PASSWORD;

/// One for the process, whose cores and memory it shares out.
pub static HASHERS: LazyLock<Hashers> = LazyLock::new(|| {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    // The number of threads also bounds the memory that hashing takes.
    let checks = Checks::new((cores / 2).clamp(1, 4) as u32);
    Hashers { checks, results: Mutex::default(), hashes: AtomicU64::new(0) }
});

pub struct Hashers {
    checks: Checks<Guess, usize>,
    /// Which of an account's hashes credentials have matched, if any. A client that has given up finds its result here.
    results: Mutex<Recent<Option<u8>>>,
    hashes: AtomicU64,
}

pub struct Guess {
    pub account: Arc<Account>,
    pub password: Vec<u8>,
    /// The user does not exist. The hash of another is computed, and the guess is always wrong.
    pub is_decoy: bool,
}

impl Hashers {
    /// Returns the place of the hash that the password matches, as [`Account::verify`] does.
    pub async fn check(&'static self, check: Check<Guess>) -> Result<usize, Violation> {
        let outcome = match self.recall(check.credentials) {
            Some(Some(place)) => return Ok(place.into()),
            Some(None) => self.checks.refuse_again(&check.source),
            None => {
                unless_gone().await;
                self.checks.ask(check, || self.start_thread()).await
            }
        };
        outcome.when_due().await
    }

    /// How many hashes have been begun.
    pub fn hashes(&self) -> u64 {
        self.hashes.load(Ordering::Relaxed)
    }

    fn start_thread(&'static self) -> bool {
        let spawned = thread::Builder::new().name("keelmq-hash".into()).spawn(|| self.run());
        spawned.inspect_err(|error| tracing::warn!("cannot start to hash: {error}")).is_ok()
    }

    fn run(&self) {
        while let Some(turn) = self.checks.next_turn() {
            let (Check { credentials, work, .. }, started) = (&turn.check, Instant::now());
            // The same credentials may have been finished just before this attempt joined.
            let place = self.recall(*credentials).unwrap_or_else(|| {
                self.hashes.fetch_add(1, Ordering::Relaxed);
                let Guess { account, password, is_decoy } = work;
                let place = account.verify(password).filter(|_| !is_decoy).map(|it| it as u8);
                if place == Some(0) {
                    account.remember(password);
                }
                let mut results = self.results.lock().unwrap_or_else(PoisonError::into_inner);
                results.set(*credentials, place, Instant::now());
                place
            });
            let verdict = place.map(usize::from).ok_or(WRONG_PASSWORD);
            self.checks.finish(turn, verdict, started.elapsed());
        }
    }

    /// A result that is in use stays.
    fn recall(&self, credentials: Fingerprint) -> Option<Option<u8>> {
        let mut results = self.results.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        results.get(&credentials, now).inspect(|place| results.set(credentials, *place, now))
    }
}
