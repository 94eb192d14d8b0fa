//! A worker's requests to the store, which it submits in batches.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_channel::oneshot;
use keelmq_storage::request::{Reply, Request};

use crate::end::End;
use crate::statistics::Stopwatch;

#[derive(Default)]
pub(crate) struct Requests {
    pub(super) waiting: Vec<Request>,
    waker: Option<Waker>,
    /// The weight of the publishes that the store has yet to commit.
    pub(super) storing_bytes: usize,
    pub(crate) stopwatch: Stopwatch,
}

/// An answer that has yet to come.
pub(crate) struct Pending<T>(oneshot::Receiver<T>);

/// The wait for the other nodes to have this node's routes. On a lone node it is over at once.
pub(crate) struct Announcement(Option<Pending<()>>);

impl Requests {
    /// Adds a request to the next batch.
    #[inline]
    pub(crate) fn push(&mut self, request: Request) {
        if self.waiting.is_empty() {
            self.wake();
        }
        self.waiting.push(request);
    }

    /// Like [`Self::push`], for a request with an answer.
    pub(crate) fn ask<T>(&mut self, request: impl FnOnce(Reply<T>) -> Request) -> Pending<T> {
        let (reply, answer) = Pending::channel();
        self.push(request(reply));
        answer
    }

    pub(super) fn set_waker(&mut self, waker: &Waker) {
        self.waker = Some(waker.clone());
    }

    /// Has the worker submit its requests, even if it has none.
    pub(super) fn wake(&self) {
        self.waker.iter().for_each(Waker::wake_by_ref);
    }
}

impl<T> Pending<T> {
    pub(crate) fn channel() -> (Reply<T>, Self) {
        let (reply, answer) = oneshot::channel();
        (reply, Self(answer))
    }

    /// Fails if the reply was dropped, as when the store stops or the node loses its lease.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<T, End>> {
        Pin::new(&mut self.0).poll(cx).map_err(End::from)
    }
}

impl Announcement {
    pub(super) fn new(answer: Option<Pending<()>>) -> Self {
        Self(answer)
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        self.0.as_mut().map_or(Poll::Ready(Ok(())), |answer| answer.poll(cx))
    }
}
