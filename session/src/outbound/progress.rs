//! What the store has yet to hear about a connection's deliveries.

use std::collections::VecDeque;

use keelmq_protocol::Position;
use keelmq_storage::drops::DropCause;
use keelmq_storage::session::Progress;

/// Which of a connection's deliveries the store knows.
pub(super) enum Tracking {
    /// None: the session is clean.
    Unstored,
    /// All: the session is persistent, and its window shows its stored queue.
    Queue(Box<QueueProgress>),
    /// Those that groups and streams have assigned to a clean session.
    Assignments(Box<Assignments>),
}

#[derive(Default)]
pub(super) struct QueueProgress {
    progress: Progress,
    has_news: bool,
    /// The deliveries whose PUBREL waits until their PUBREC is committed.
    awaiting_commit: VecDeque<Position>,
}

/// Assignments arrive through a stored queue, and share the window with deliveries that are not
/// stored. So each has two positions, and the store knows it by the one in the queue.
#[derive(Default)]
pub(super) struct Assignments {
    /// In order: the position in the window, and that in the stored queue.
    open: VecDeque<(Position, Position)>,
    /// One past the last stored position that has arrived.
    end: Position,
    news: Option<Progress>,
}

impl Tracking {
    /// Returns whether the store will hear of it.
    #[inline]
    pub(super) fn on_ended(
        &mut self,
        position: Position,
        is_first: bool,
        cause: Option<DropCause>,
    ) -> bool {
        match self {
            Self::Unstored => false,
            Self::Queue(queue) => {
                queue.has_news = true;
                // The first delivery needs no entry: the window's new start shows that it has ended.
                if cause.is_some() || !is_first {
                    queue.progress.ended.push((position, cause));
                }
                true
            }
            Self::Assignments(assignments) => assignments.on_ended(position, cause),
        }
    }

    #[inline]
    pub(super) fn next_stored_pubrec(&mut self) -> Option<Position> {
        let Self::Queue(queue) = self else { return None };
        queue.awaiting_commit.pop_front()
    }

    /// The position in the stored queue of the first stored delivery at or after `in_window`.
    pub(super) fn stored_position(&self, in_window: Position) -> Option<Position> {
        match self {
            Self::Unstored => None,
            Self::Queue(_) => Some(in_window),
            Self::Assignments(assignments) => Some(assignments.stored_from(in_window)),
        }
    }
}

impl QueueProgress {
    #[inline]
    pub(super) fn on_pubrec(&mut self, position: Position) {
        self.progress.released.push(position);
        self.awaiting_commit.push_back(position);
        self.has_news = true;
    }

    #[inline]
    pub(super) fn take_progress(
        &mut self,
        window_start: impl FnOnce() -> Position,
    ) -> Option<Box<Progress>> {
        std::mem::take(&mut self.has_news).then(|| {
            let progress = std::mem::take(&mut self.progress);
            Box::new(Progress { ended_before: window_start(), ..progress })
        })
    }
}

impl Assignments {
    pub(super) fn len(&self) -> usize {
        self.open.len()
    }

    pub(super) fn insert(&mut self, in_window: Position, stored: Position) {
        self.open.push_back((in_window, stored));
        self.end = stored.next();
    }

    pub(super) fn take_progress(&mut self) -> Option<Box<Progress>> {
        let news = self.news.take()?;
        Some(Box::new(Progress { ended_before: self.stored_from(Position::default()), ..news }))
    }

    /// Returns whether the delivery was an assignment.
    fn on_ended(&mut self, in_window: Position, cause: Option<DropCause>) -> bool {
        let Ok(index) = self.open.binary_search_by_key(&in_window, |it| it.0) else { return false };
        let ended = self.open.remove(index).filter(|_| cause.is_some() || index > 0);
        self.news.get_or_insert_default().ended.extend(ended.map(|(_, stored)| (stored, cause)));
        true
    }

    fn stored_from(&self, in_window: Position) -> Position {
        let index = self.open.partition_point(|(other, _)| *other < in_window);
        self.open.get(index).map_or(self.end, |(_, stored)| *stored)
    }
}
