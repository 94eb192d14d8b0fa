//! A message on its way through the broker, which is copied only if it has to be kept.

use std::cell::OnceCell;

use keelmq_storage::message::{Message, Parts};

pub(crate) struct Publication<'a> {
    pub(crate) parts: Parts<'a>,
    existing: Option<&'a Message>,
    copy: OnceCell<Message>,
}

impl<'a> Publication<'a> {
    #[inline]
    pub(crate) fn from_parts(parts: Parts<'a>) -> Self {
        Self { parts, existing: None, copy: OnceCell::new() }
    }

    #[inline]
    pub(crate) fn of(message: &'a Message) -> Self {
        Self { parts: message.parts(), existing: Some(message), copy: OnceCell::new() }
    }

    /// The same payload under another topic or other properties. Use its [`Self::message`] only for
    /// the payload, since the rest of that may be the old.
    pub(crate) fn with_parts<'b>(&'b self, parts: Parts<'b>) -> Publication<'b> {
        Publication { parts, existing: self.existing, copy: OnceCell::new() }
    }

    #[inline]
    pub(crate) fn message(&self) -> &Message {
        self.existing.unwrap_or_else(|| self.copy.get_or_init(|| Message::new(self.parts)))
    }

    /// Roughly the memory that it takes while it waits somewhere.
    #[inline]
    pub(crate) fn weight(&self) -> usize {
        const OVERHEAD: usize = 128;
        self.parts.size() + self.parts.publisher.len() + OVERHEAD
    }
}
