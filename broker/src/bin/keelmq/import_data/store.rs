//! What the two formats of Mosquitto's store have in common.

use super::error::{Cause, Place};
use super::record::{Message, MessageId, Record};

pub trait Store {
    /// How many records [`Self::for_each`] shows.
    fn record_count(&self) -> u64;

    fn for_each(
        &self,
        visit: &mut dyn FnMut(Place, Record<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause>;

    /// Shows `visit` the message, if there is one with this id.
    fn read_message(
        &self,
        id: MessageId,
        visit: &mut dyn FnMut(Place, Message<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause>;

    /// Whether Mosquitto wrote it as it stopped. If not, clients may have gone on since.
    fn is_final(&self) -> bool;

    /// Whether it is written in one piece, so that only damage makes one record contradict another.
    fn is_consistent(&self) -> bool;

    /// How many of its messages no record has referred to. It is 0 for a format that keeps such
    /// messages as a matter of course.
    fn unread_messages(&self) -> u64;
}
