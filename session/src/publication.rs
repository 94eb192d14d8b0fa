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

    /// The same for one more copy in a send buffer.
    #[inline]
    pub(crate) fn copy_weight(&self) -> usize {
        self.weight() - if self.is_payload_shared() { self.parts.payload.len() } else { 0 }
    }

    /// Whether its subscribers share its payload, rather than get a copy each.
    #[inline]
    pub(crate) fn is_payload_shared(&self) -> bool {
        self.parts.payload.len() >= 16 << 10
    }
}
