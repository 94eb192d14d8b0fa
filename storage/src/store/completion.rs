//! Learns when several threads have all done their part.

use std::sync::Arc;

/// Each clone stands for a part that is not done. The action runs when the last is dropped.
#[derive(Clone)]
pub struct Completion {
    _action: Arc<Action>,
}

struct Action(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Completion {
    pub fn new(action: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { _action: Arc::new(Action(Some(Box::new(action)))) }
    }
}

impl Drop for Action {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|action| action());
    }
}
