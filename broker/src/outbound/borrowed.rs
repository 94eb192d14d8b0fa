//! What a clean session takes from groups and streams.
//!
//! Those lend to a stored queue, while the session's other deliveries exist only in its window. So
//! a borrowed one has a position in each, and the store is told of it by the former.

use std::collections::VecDeque;

use keelmq_protocol::Position;
use keelmq_storage::drops::DropCause;
use keelmq_storage::session::Progress;

#[derive(Default)]
pub struct Borrowed {
    /// In order: the position in the window, and that in the stored queue.
    open: VecDeque<(Position, Position)>,
    /// One past the last stored position that has come.
    end: Position,
    news: Option<Progress>,
}

impl Borrowed {
    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn insert(&mut self, own: Position, stored: Position) {
        self.open.push_back((own, stored));
        self.end = stored.next();
    }

    /// Returns whether the delivery was borrowed.
    pub fn end(&mut self, own: Position, cause: Option<DropCause>) -> bool {
        let Ok(index) = self.open.binary_search_by_key(&own, |(own, _)| *own) else { return false };
        let ended = self.open.remove(index).filter(|_| cause.is_some() || index > 0);
        self.news.get_or_insert_default().ended.extend(ended.map(|(_, stored)| (stored, cause)));
        true
    }

    /// The stored position of the first borrowed delivery at or after `own`.
    pub fn stored_from(&self, own: Position) -> Position {
        let index = self.open.partition_point(|(other, _)| *other < own);
        self.open.get(index).map_or(self.end, |(_, stored)| *stored)
    }

    pub fn take_progress(&mut self) -> Option<Box<Progress>> {
        let news = self.news.take()?;
        Some(Box::new(Progress { ended_before: self.stored_from(Position::default()), ..news }))
    }
}
