//! The retained topics that are updated while a page of retained messages is being read.
//!
//! The subscriber gets such an update live. The page may hold the older value, which must not
//! follow it, so the page skips these topics.

use foldhash::HashMap;
use keelmq_protocol::Position;

/// For each topic, the position of its last update in the stored queue.
#[derive(Default)]
pub(crate) struct RetainedUpdates(HashMap<Box<[u8]>, Position>);

/// Stands for an update that was sent without the queue, and so is newer than any page.
const UNQUEUED: Position = Position(u64::MAX);

impl RetainedUpdates {
    /// `position` is `None` for an update that was not queued.
    pub(super) fn insert(&mut self, topic: &[u8], position: Option<Position>) {
        let last = self.0.entry(topic.into()).or_default();
        *last = position.unwrap_or(UNQUEUED).max(*last);
    }

    /// The queue ended at `read_at` when the page was read. An update that was queued before that
    /// may be older than the page's value, and does not count.
    pub(crate) fn has_newer(&self, topic: &[u8], read_at: Position) -> bool {
        self.0.get(topic).is_some_and(|position| *position >= read_at)
    }
}
