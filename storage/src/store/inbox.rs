//! A queue from any number of threads to one. It takes batches, and wakes its reader only if that had
//! nothing waiting.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;

pub struct Inbox<T>(Mutex<State<T>>);

struct State<T> {
    waiting: Vec<T>,
    waker: Waker,
    is_closed: bool,
}

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        Self(Mutex::new(State {
            waiting: Vec::new(),
            waker: Waker::noop().clone(),
            is_closed: false,
        }))
    }
}

impl<T> Inbox<T> {
    pub fn set_waker(&self, waker: &Waker) {
        self.state().waker = waker.clone();
    }

    pub fn send(&self, item: T) {
        self.post(&mut vec![item]);
    }

    /// Takes all of `items`.
    pub fn post(&self, items: &mut Vec<T>) {
        if items.is_empty() {
            return;
        }
        let mut state = self.state();
        if state.is_closed {
            // Dropping an item may post another.
            drop(state);
            items.clear();
        } else if state.waiting.is_empty() {
            std::mem::swap(&mut state.waiting, items);
            wake(state);
        } else {
            state.waiting.append(items);
        }
    }

    /// Posts to each inbox its part of `items`, so that no reader takes its part before all have
    /// theirs. All callers must give the inboxes in the same order.
    pub(crate) fn post_together(inboxes: &[Self], items: &mut [Vec<T>]) {
        let parts = inboxes.iter().zip(&mut *items).filter(|(_, part)| !part.is_empty());
        let (mut locked, mut wakers) = (Vec::new(), Vec::new());
        for (inbox, part) in parts {
            let state = locked.push_mut(inbox.state());
            if !state.is_closed {
                wakers.extend(state.waiting.is_empty().then(|| state.waker.clone()));
                state.waiting.append(part);
            }
        }
        drop(locked);
        items.iter_mut().for_each(Vec::clear);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Gives the reader a turn, for something other than an item.
    pub fn wake(&self) {
        wake(self.state());
    }

    /// Exchanges all that waits for an empty vector.
    pub fn take(&self, empty: &mut Vec<T>) {
        std::mem::swap(&mut self.state().waiting, empty);
    }

    /// The items that this drops must not post others.
    pub fn retain(&self, keeps: impl FnMut(&T) -> bool) {
        self.state().waiting.retain(keeps);
    }

    pub fn is_empty(&self) -> bool {
        self.state().waiting.is_empty()
    }

    /// Drops all present and future items, so that nobody waits for a reader that has stopped.
    pub fn close(&self) {
        self.state().is_closed = true;
        self.take(&mut Vec::new());
    }

    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The reader may take the core at once, so the lock is released first.
fn wake<T>(state: MutexGuard<'_, State<T>>) {
    let waker = state.waker.clone();
    drop(state);
    waker.wake();
}
