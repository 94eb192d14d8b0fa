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
    checks: Checks<Guess>,
    /// Whether credentials were right. A client that has given up finds its result here.
    results: Mutex<Recent<bool>>,
    hashes: AtomicU64,
}

pub struct Guess {
    pub account: Arc<Account>,
    pub password: Vec<u8>,
    /// The user does not exist. The hash of another is computed, and the guess is always wrong.
    pub is_decoy: bool,
}

impl Hashers {
    pub async fn check(&'static self, check: Check<Guess>) -> Result<(), Violation> {
        let outcome = match self.recall(check.credentials) {
            Some(true) => return Ok(()),
            Some(false) => self.checks.refuse_again(&check.source),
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
            let is_right = self.recall(*credentials).unwrap_or_else(|| {
                self.hashes.fetch_add(1, Ordering::Relaxed);
                let Guess { account, password, is_decoy } = work;
                let is_right = account.hash.verify(password) && !is_decoy;
                if is_right {
                    account.remember(password);
                }
                let mut results = self.results.lock().unwrap_or_else(PoisonError::into_inner);
                results.set(*credentials, is_right, Instant::now());
                is_right
            });
            let verdict = is_right.then_some(()).ok_or(WRONG_PASSWORD);
            self.checks.finish(turn, verdict, started.elapsed());
        }
    }

    /// A result that is in use stays.
    fn recall(&self, credentials: Fingerprint) -> Option<bool> {
        let mut results = self.results.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        results.get(&credentials, now).inspect(|is_right| results.set(credentials, *is_right, now))
    }
}
