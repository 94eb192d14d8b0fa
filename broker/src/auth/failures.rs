//! Counts failed logins, to rank the next attempts and to slow their refusals.
//!
//! Nothing here depends on whether a user exists. All counts are for one address, so that nobody
//! can use up the good name of a user or a client id elsewhere.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::fingerprint::{Fingerprint, fingerprint};
use super::recent::Recent;

/// The refusals after these wait for `FIRST_DELAY`, which doubles each time.
const FREE_FAILURES: u32 = 5;
const FIRST_DELAY: Duration = Duration::from_millis(125);
const MAX_DOUBLINGS: u32 = 4;

/// The longest that a refusal waits for the earlier ones of its address.
const MAX_SPACING: Duration = Duration::from_secs(20);

/// More failures than this make a rank no worse.
const MAX_RANKED_FAILURES: u32 = 255;

/// Where an attempt comes from, and who it claims to be.
#[derive(Clone, Copy)]
pub struct Source {
    address: Fingerprint,
    user: Fingerprint,
    client: Fingerprint,
}

/// The lowest goes first.
pub type Rank = u32;

#[derive(Default)]
pub struct Failures {
    counts: Recent<u32>,
    /// For each address, when its latest refusal is sent.
    last_refusals: Recent<Option<Instant>>,
}

impl Source {
    pub fn new(address: IpAddr, user: &str, client_id: &str) -> Self {
        let address = match address.to_canonical() {
            IpAddr::V4(it) => fingerprint(&[&it.octets()]),
            // A host may pick any address of its /64.
            IpAddr::V6(it) => fingerprint(&[&it.octets()[..8]]),
        };
        let user = fingerprint(&[&address, b"user", user.as_bytes()]);
        Self { address, user, client: fingerprint(&[&address, b"client", client_id.as_bytes()]) }
    }
}

impl Failures {
    /// Each count adds its logarithm. So among the clients of one address, those that have not
    /// failed go first, and a rank changes only a few times while its attempt waits.
    pub fn rank(&mut self, source: &Source, now: Instant) -> Rank {
        let mut level = |key| {
            let count = self.counts.get(key, now).unwrap_or(0).min(MAX_RANKED_FAILURES);
            u32::BITS - count.leading_zeros()
        };
        level(&source.address) + level(&source.user) + level(&source.client)
    }

    /// Counts a failure that has cost no check of its own. Returns when to send the refusal.
    pub fn count(&mut self, source: &Source, now: Instant) -> Instant {
        let count = self.add(source.user, now).max(self.add(source.client, now));
        let doublings = count.checked_sub(FREE_FAILURES + 1).map(|it| it.min(MAX_DOUBLINGS));
        now + doublings.map_or(Duration::ZERO, |it| FIRST_DELAY * (1 << it))
    }

    /// The same for a failure that has taken `cost` of the time for checks.
    ///
    /// An address's refusals are sent twice their cost apart. So clients that try again after each
    /// refusal leave half of that time to others, even if they change their names each time.
    pub fn count_costly(&mut self, source: &Source, cost: Duration, now: Instant) -> Instant {
        self.add(source.address, now);
        let last = self.last_refusals.get(&source.address, now).flatten();
        let spaced = last.map_or(now, |last| (last + 2 * cost).clamp(now, now + MAX_SPACING));
        self.last_refusals.set(source.address, Some(spaced), now);
        self.count(source, now).max(spaced)
    }

    fn add(&mut self, key: Fingerprint, now: Instant) -> u32 {
        let count = self.counts.get(&key, now).unwrap_or(0).saturating_add(1);
        self.counts.set(key, count, now);
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(address: &str, user: &str, client_id: &str) -> Source {
        Source::new(address.parse().unwrap(), user, client_id)
    }

    #[test]
    fn refusals_slow_down_after_five_and_only_for_those_who_fail() {
        let (mut failures, now) = (Failures::default(), Instant::now());
        let mut delay = |source| (failures.count(&source, now) - now).as_millis();
        let delays = [(); 11].map(|()| delay(source("192.0.2.1", "ann", "a")));
        assert_eq!(delays, [0, 0, 0, 0, 0, 125, 250, 500, 1000, 2000, 2000]);
        assert_eq!(delay(source("192.0.2.1", "ann", "other")), 2000);
        assert_eq!(delay(source("192.0.2.1", "other", "a")), 2000);
        assert_eq!(delay(source("192.0.2.1", "bob", "b")), 0);
        assert_eq!(delay(source("192.0.2.2", "ann", "a")), 0);
    }

    #[test]
    fn an_address_that_changes_names_gets_its_refusals_spaced() {
        let (mut failures, now, cost) = (Failures::default(), Instant::now(), MAX_SPACING / 4);
        let mut delay = |address: &str, name: &str| {
            failures.count_costly(&source(address, name, name), cost, now) - now
        };
        let delays = ["1", "2", "3", "4"].map(|it| delay(&format!("2001:db8::{it}"), it));
        assert_eq!(delays, [Duration::ZERO, 2 * cost, MAX_SPACING, MAX_SPACING]);
        assert_eq!(delay("2001:db8:1::1", "1"), Duration::ZERO);
    }
}
