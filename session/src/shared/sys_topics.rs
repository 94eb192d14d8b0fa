//! The `$SYS/broker/...` topics. They behave as retained messages, but live only in memory.

use std::sync::{Mutex, MutexGuard, PoisonError};

use keelmq_protocol::matches;
use keelmq_storage::message::Message;

/// The last value of each topic.
#[derive(Default)]
pub struct SysTopics(Mutex<Vec<Message>>);

impl SysTopics {
    /// Returns the values that have changed. The topics must always come in the same order.
    pub fn replace(&self, mut new: Vec<Message>) -> Vec<Message> {
        let old = std::mem::replace(&mut *self.values(), new.clone());
        let mut old = old.iter().map(|message| message.parts().payload);
        new.retain(|message| old.next() != Some(message.parts().payload));
        new
    }

    pub(crate) fn matching(&self, pattern: &str) -> Vec<Message> {
        if !pattern.starts_with("$SYS") {
            return Vec::new();
        }
        self.values().iter().filter(|it| matches(pattern, it.topic())).cloned().collect()
    }

    fn values(&self) -> MutexGuard<'_, Vec<Message>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
