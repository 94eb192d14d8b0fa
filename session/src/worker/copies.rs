//! The messages that have been given to a worker's connections since each had its last turn.
//!
//! Two things keep a message for a whole fleet from holding up the worker, or filling its memory.
//! Its recipients are woken a slice at a time, so that other connections get turns in between. And
//! once the copies weigh too much, further recipients only keep a reference until their turn.

use std::collections::VecDeque;

use keelmq_protocol::Grant;
use keelmq_storage::ids::ConnectionId;
use keelmq_storage::message::Message;
use keelmq_storage::session::Delivery;

use crate::publication::Publication;

/// So many recipients of one message are woken at once, and the others in slices.
const PROMPT_RECIPIENTS: usize = 32;

/// A slice writes to its sockets in a few milliseconds.
const SLICE_RECIPIENTS: usize = 256;

/// At this weight a worker is backed up, and wide publishes wait.
const MAX_BYTES: usize = 16 << 20;

/// On a small machine, the copies of all workers may take this part of `limits.max_client_memory`.
const BUDGET_FRACTION: usize = 8;

/// A copy of a lighter message is hardly larger than a reference.
const LIGHT_BYTES: usize = 512;

pub(super) struct Copies {
    bytes: usize,
    max_bytes: usize,
    /// The recipients that have yet to be woken.
    due: VecDeque<ConnectionId>,
    /// The weight of the last message, and how many in a row had that weight. Those count as one
    /// message, since copies that come by mail have nothing else in common.
    run: (usize, usize),
}

/// A message that a connection has yet to put into its send buffer.
pub(super) enum Postponed {
    Direct(Message, Grant),
    Stored(Delivery),
}

impl Copies {
    pub(super) fn new() -> Self {
        Self { bytes: 0, max_bytes: MAX_BYTES, due: VecDeque::new(), run: (0, 0) }
    }

    pub(super) fn fit_into(&mut self, budget_bytes: usize, workers: usize) {
        self.max_bytes = MAX_BYTES.min(budget_bytes / BUDGET_FRACTION / workers);
    }

    #[inline]
    pub(super) fn are_backed_up(&self) -> bool {
        self.bytes > self.max_bytes
    }

    /// Narrow publishes and other nodes have gone on adding to them. So nothing more is read until the
    /// recipients have had their turn, and all of those are woken.
    #[inline]
    pub(super) fn are_overfull(&self) -> bool {
        self.bytes > 2 * self.max_bytes
    }

    #[inline]
    pub(super) fn should_postpone(&self, publication: &Publication<'_>) -> bool {
        self.are_backed_up() && publication.copy_weight() > LIGHT_BYTES
    }

    #[inline]
    pub(super) fn add(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    #[inline]
    pub(super) fn remove(&mut self, bytes: usize) {
        self.bytes -= bytes;
    }

    /// Whether this recipient is one of many, and has to wait for its slice.
    #[inline]
    pub(super) fn is_in_crowd(&mut self, publication: &Publication<'_>) -> bool {
        let weight = publication.weight();
        self.run = (weight, if self.run.0 == weight { self.run.1 + 1 } else { 1 });
        self.run.1 > PROMPT_RECIPIENTS
    }

    /// The next message is another, whatever it weighs.
    #[inline]
    pub(super) fn end_run(&mut self) {
        self.run.1 = 0;
    }

    pub(super) fn wake_later(&mut self, id: ConnectionId) {
        self.due.push_back(id);
    }

    #[inline]
    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub(super) fn take_slice(&mut self) -> Vec<ConnectionId> {
        let len = if self.are_overfull() { usize::MAX } else { SLICE_RECIPIENTS };
        self.due.drain(..len.min(self.due.len())).collect()
    }
}

impl Postponed {
    /// Its part of the message, which the other recipients hold too.
    pub(super) fn weight(&self) -> usize {
        let (Self::Direct(message, _) | Self::Stored(Delivery { message, .. })) = self;
        size_of::<Self>() + message.as_stored().len() / message.clone_count()
    }
}
