//! Lets a connection wait for a value that another thread changes.

use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use futures_channel::oneshot;

/// Wakes those who wait for a value. Whoever changes the value calls [`Self::notify`].
#[derive(Default)]
pub(crate) struct Signal(Mutex<Vec<oneshot::Sender<()>>>);

/// One waiter's place in the list of a signal.
#[derive(Default)]
pub struct Watch(Option<oneshot::Receiver<()>>);

impl Signal {
    pub(crate) fn notify(&self) {
        let waiters = std::mem::take(&mut *self.waiters());
        drop(waiters);
    }

    fn subscribe(&self) -> oneshot::Receiver<()> {
        let ((sender, receiver), mut waiters) = (oneshot::channel(), self.waiters());
        if waiters.len() == waiters.capacity() {
            waiters.retain(|waiter| !waiter.is_canceled());
        }
        waiters.push(sender);
        receiver
    }

    fn waiters(&self) -> MutexGuard<'_, Vec<oneshot::Sender<()>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Watch {
    /// Ready while `condition` holds. Otherwise the next notification wakes the task.
    pub(crate) fn poll_until(
        &mut self,
        signal: &Signal,
        cx: &mut Context<'_>,
        condition: impl Fn() -> bool,
    ) -> Poll<()> {
        while !condition() {
            match &mut self.0 {
                // The loop looks at the value again, in case it changed just before this.
                None => self.0 = Some(signal.subscribe()),
                Some(notified) => {
                    _ = ready!(Pin::new(notified).poll(cx));
                    self.0 = None;
                }
            }
        }
        Poll::Ready(())
    }
}
