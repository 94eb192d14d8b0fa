//! Cuts a long list of filters into slices, so that other connections get a turn between two.

use std::task::{Context, Poll};
use std::vec;

use keelmq_protocol::Terms;
use keelmq_storage::session::Subscription;

/// A slice ends at either of these. The routes take it in about a millisecond.
const MAX_FILTERS: usize = 256;
const MAX_BYTES: usize = 16 << 10;

pub(crate) struct Slices<T> {
    rest: vec::IntoIter<T>,
    /// The memory of `rest`.
    bytes: usize,
}

pub(crate) trait HasFilter {
    fn filter(&self) -> &str;
}

impl<T: HasFilter> Slices<T> {
    pub(crate) fn new(all: Vec<T>) -> Self {
        let bytes = all.iter().map(|it| size_of::<T>() + it.filter().len()).sum();
        Self { rest: all.into_iter(), bytes }
    }

    pub(crate) fn next_slice(&mut self) -> Vec<T> {
        let (mut slice, before) = (Vec::new(), self.bytes);
        while slice.len() < MAX_FILTERS
            && before - self.bytes < MAX_BYTES
            && let Some(next) = self.rest.next()
        {
            self.bytes -= size_of::<T>() + next.filter().len();
            slice.push(next);
        }
        slice
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rest.len() == 0
    }

    /// Whether it has only one slice.
    pub(super) fn is_short(&self) -> bool {
        self.rest.len() <= MAX_FILTERS && self.bytes < MAX_BYTES
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Ends a connection's turn, and asks for another.
pub(crate) fn yield_turn<T>(cx: &Context<'_>) -> Poll<T> {
    cx.waker().wake_by_ref();
    Poll::Pending
}

impl HasFilter for Box<str> {
    fn filter(&self) -> &str {
        self
    }
}

impl HasFilter for (Box<str>, Terms) {
    fn filter(&self) -> &str {
        &self.0
    }
}

impl HasFilter for Subscription {
    fn filter(&self) -> &str {
        &self.filter
    }
}
