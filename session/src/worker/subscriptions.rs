//! The filters of one connection.

use foldhash::HashMap;
use keelmq_protocol::Terms;

#[derive(Default)]
pub(crate) struct Subscriptions {
    terms: HashMap<Box<str>, Terms>,
    /// The length of all the filters.
    bytes: usize,
}

impl Subscriptions {
    pub(crate) fn get(&self, filter: &str) -> Option<Terms> {
        self.terms.get(filter).copied()
    }

    /// Returns the terms that the filter had.
    pub(crate) fn insert(&mut self, filter: Box<str>, terms: Terms) -> Option<Terms> {
        let len = filter.len();
        let old = self.terms.insert(filter, terms);
        self.bytes += if old.is_none() { len } else { 0 };
        old
    }

    /// Returns whether the filter was there.
    pub(crate) fn remove(&mut self, filter: &str) -> bool {
        self.terms.remove(filter).inspect(|_| self.bytes -= filter.len()).is_some()
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = (&str, Terms)> {
        self.terms.iter().map(|(filter, terms)| (&**filter, *terms))
    }

    pub(crate) fn into_filters(self) -> Vec<Box<str>> {
        self.terms.into_keys().collect()
    }

    pub(crate) fn count(&self) -> usize {
        self.terms.len()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}
