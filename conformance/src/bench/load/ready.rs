//! Which connections need attention, so that a pass never visits a quiet one.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

/// The connections that the runtime has woken since the last pass.
#[derive(Clone, Default)]
pub struct Woken(Arc<Mutex<Waiting>>);

#[derive(Default)]
struct Waiting {
    links: Vec<usize>,
    task: Option<Waker>,
}

impl Woken {
    /// A waker that puts `link` on this list and wakes the generator's task.
    pub fn waker(&self, link: usize) -> Waker {
        Arc::new(LinkWaker { link, woken: self.clone() }).into()
    }

    /// Moves the list to `ready`. The next connection to be woken wakes `task`.
    pub fn take(&self, ready: &mut ReadyList, task: &Waker) {
        let mut waiting = self.lock();
        waiting.links.drain(..).for_each(|link| ready.add(link));
        waiting.task = Some(task.clone());
    }

    fn lock(&self) -> MutexGuard<'_, Waiting> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct LinkWaker {
    link: usize,
    woken: Woken,
}

impl Wake for LinkWaker {
    fn wake(self: Arc<Self>) {
        let mut waiting = self.woken.lock();
        waiting.links.push(self.link);
        if let Some(task) = waiting.task.take() {
            task.wake();
        }
    }
}

/// The connections to visit in this pass, each once, in the order in which they came up.
pub struct ReadyList {
    links: Vec<usize>,
    listed: Vec<bool>,
}

impl ReadyList {
    pub fn new(links: usize) -> Self {
        Self { links: Vec::with_capacity(links), listed: vec![false; links] }
    }

    pub fn add(&mut self, link: usize) {
        if !std::mem::replace(&mut self.listed[link], true) {
            self.links.push(link);
        }
    }

    pub fn links(&self) -> &[usize] {
        &self.links
    }

    pub fn clear(&mut self) {
        self.links.drain(..).for_each(|link| self.listed[link] = false);
    }
}
