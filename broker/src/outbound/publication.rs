//! A message on its way through the broker, which is copied only if it has to be kept.

use std::cell::OnceCell;

use keelmq_storage::message::{Message, Parts};

pub struct Publication<'a> {
    pub parts: Parts<'a>,
    existing: Option<&'a Message>,
    copy: OnceCell<Message>,
}

impl<'a> Publication<'a> {
    #[inline]
    pub fn borrowing(parts: Parts<'a>) -> Self {
        Self { parts, existing: None, copy: OnceCell::new() }
    }

    #[inline]
    pub fn of(message: &'a Message) -> Self {
        Self { parts: message.parts(), existing: Some(message), copy: OnceCell::new() }
    }

    /// The same payload with other `parts`. Its [`Self::message`] is good for the payload only.
    pub fn relabelled<'b>(&'b self, parts: Parts<'b>) -> Publication<'b> {
        Publication { parts, existing: self.existing, copy: OnceCell::new() }
    }

    #[inline]
    pub fn message(&self) -> &Message {
        self.existing.unwrap_or_else(|| self.copy.get_or_init(|| Message::new(self.parts)))
    }

    /// Roughly the memory that it takes while it waits somewhere.
    #[inline]
    pub fn weight(&self) -> usize {
        const OVERHEAD: usize = 128;
        self.parts.size() + self.parts.publisher.len() + OVERHEAD
    }
}
