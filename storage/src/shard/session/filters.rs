//! The subscriptions of one session.

use keelmq_protocol::{SortedList, Terms};

use crate::session::{RetainedCursor, Subscription};

/// By filter. A device usually has one.
#[derive(Debug, Default)]
pub(crate) struct Filters(SortedList<Box<str>, (Terms, Option<Box<RetainedCursor>>)>);

impl Filters {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, Terms)> {
        self.0.iter().map(|(filter, (terms, _))| (&**filter, *terms))
    }

    pub(crate) fn to_vec(&self) -> Vec<Subscription> {
        let all = self.0.iter().cloned();
        all.map(|(filter, (terms, retained))| Subscription { filter, terms, retained }).collect()
    }

    /// Returns whether its filter is new.
    pub(super) fn insert(
        &mut self,
        Subscription { filter, terms, retained }: Subscription,
    ) -> bool {
        self.0.set(filter, Some((terms, retained))).is_none()
    }

    /// Returns whether it had the filter.
    pub(super) fn remove(&mut self, filter: &str) -> bool {
        self.0.remove(filter).is_some()
    }

    /// Notes where the retained messages of `filter` go on. Returns the subscription, if it exists.
    pub(crate) fn set_retained(
        &mut self,
        filter: &str,
        next: Option<RetainedCursor>,
    ) -> Option<Subscription> {
        let (terms, retained) = self.0.get_mut(filter)?;
        *retained = next.map(Box::new);
        Some(Subscription { filter: filter.into(), terms: *terms, retained: retained.clone() })
    }

    pub(super) fn into_filters(self) -> Vec<Box<str>> {
        self.0.into_keys()
    }
}
