//! Large messages that have been read from disk and are still on their way somewhere. A thousand
//! devices that fetch one firmware image then share one copy of it.

use std::cell::RefCell;

use crate::message::Message;

const MIN_SHARED_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct LargeMessages(RefCell<Vec<Message>>);

impl LargeMessages {
    /// Decodes a message, unless an equal one is in use.
    pub(crate) fn message(&self, stored: &[u8]) -> Option<Message> {
        if stored.len() < MIN_SHARED_BYTES {
            return Message::from_stored(stored);
        }
        self.release();
        let mut messages = self.0.borrow_mut();
        let equal = messages.iter().find(|it| it.as_stored() == stored).cloned();
        equal.or_else(|| Some(messages.push_mut(Message::from_stored(stored)?).clone()))
    }

    /// Lets go of those that nobody else holds.
    pub(crate) fn release(&self) {
        self.0.borrow_mut().retain(Message::is_shared);
    }
}
