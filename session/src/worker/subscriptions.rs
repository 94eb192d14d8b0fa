//! The filters of one connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;
use keelmq_protocol::Terms;
use keelmq_storage::tally::subscription_weight;

#[derive(Default)]
pub(crate) struct Subscriptions {
    terms: HashMap<Box<str>, Terms>,
    /// The length of all the filters.
    bytes: usize,
    /// Given if the session is clean, so that no shard counts its subscriptions.
    unstored: Option<Unstored>,
}

/// One connection's part of a node's total weight. Dropping it takes it out of that.
struct Unstored {
    weight: u64,
    total: Arc<AtomicU64>,
}

impl Subscriptions {
    pub(crate) fn count_in(&mut self, total: Arc<AtomicU64>) {
        self.unstored = Some(Unstored { weight: 0, total });
    }

    pub(crate) fn get(&self, filter: &str) -> Option<Terms> {
        self.terms.get(filter).copied()
    }

    /// Returns the terms that the filter had.
    pub(crate) fn insert(&mut self, filter: Box<str>, terms: Terms) -> Option<Terms> {
        if !self.terms.contains_key(&filter) {
            self.count(&filter, 1);
        }
        self.terms.insert(filter, terms)
    }

    /// Returns whether the filter was there.
    pub(crate) fn remove(&mut self, filter: &str) -> bool {
        self.terms.remove(filter).inspect(|_| self.count(filter, -1)).is_some()
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = (&str, Terms)> {
        self.terms.iter().map(|(filter, terms)| (&**filter, *terms))
    }

    pub(crate) fn into_filters(self) -> Vec<Box<str>> {
        self.terms.into_keys().collect()
    }

    pub(crate) fn len(&self) -> usize {
        self.terms.len()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a filter to the sums if `sign` is 1, and takes it out if `sign` is -1.
    fn count(&mut self, filter: &str, sign: i64) {
        self.bytes = self.bytes.wrapping_add_signed(sign as isize * filter.len() as isize);
        if let Some(unstored) = &mut self.unstored {
            let change = (sign * subscription_weight(filter) as i64).cast_unsigned();
            unstored.weight = unstored.weight.wrapping_add(change);
            unstored.total.fetch_add(change, Ordering::Relaxed);
        }
    }
}

impl Drop for Unstored {
    fn drop(&mut self) {
        self.total.fetch_sub(self.weight, Ordering::Relaxed);
    }
}
