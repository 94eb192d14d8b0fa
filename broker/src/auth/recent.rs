//! A table of bounded size, which forgets what has not been written lately.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::fingerprint::Fingerprint;

/// An entry lasts for one to two periods, or until this many others have been written. That many
/// just fit into a hash table of 32,768 places.
const PERIOD: Duration = Duration::from_secs(300);
const GENERATION_ENTRIES: usize = 28_000;

/// It keeps two generations, so forgetting needs no order among the entries.
#[derive(Default)]
pub struct Recent<V> {
    young: HashMap<Fingerprint, V>,
    old: HashMap<Fingerprint, V>,
    /// When `young` was begun.
    since: Option<Instant>,
}

impl<V: Copy> Recent<V> {
    pub fn get(&mut self, key: &Fingerprint, now: Instant) -> Option<V> {
        self.age(now);
        self.young.get(key).or_else(|| self.old.get(key)).copied()
    }

    pub fn set(&mut self, key: Fingerprint, value: V, now: Instant) {
        self.age(now);
        self.young.insert(key, value);
    }

    fn age(&mut self, now: Instant) {
        let age = now.saturating_duration_since(*self.since.get_or_insert(now));
        if age >= 2 * PERIOD {
            self.young = HashMap::default();
        }
        if age >= PERIOD || self.young.len() >= GENERATION_ENTRIES {
            (self.old, self.since) = (std::mem::take(&mut self.young), Some(now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: usize) -> Fingerprint {
        let mut key = Fingerprint::default();
        key[..size_of::<usize>()].copy_from_slice(&number.to_le_bytes());
        key
    }

    #[test]
    fn a_flood_of_keys_pushes_out_the_oldest() {
        let (mut table, now, count) = (Recent::default(), Instant::now(), 5 * GENERATION_ENTRIES);
        for number in 0..count {
            table.set(key(number), number, now);
            assert!(table.young.len() + table.old.len() <= 2 * GENERATION_ENTRIES);
        }
        let kept = count - GENERATION_ENTRIES;
        assert_eq!((table.get(&key(0), now), table.get(&key(kept), now)), (None, Some(kept)));
    }

    #[test]
    fn an_entry_outlasts_one_period_but_not_two() {
        let (mut table, start) = (Recent::default(), Instant::now());
        table.set(key(0), (), start);
        assert_eq!(table.get(&key(0), start + PERIOD), Some(()));
        assert_eq!(table.get(&key(0), start + 2 * PERIOD), None);
    }
}
