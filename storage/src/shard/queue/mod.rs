//! The queue that sessions, groups, streams and lists of dead letters are all built on.
//!
//! Start at `sequence`, which defines [`Queue`] and shows its head, mark and tail.

mod entry;
mod largest;
mod registry;
mod sequence;
mod unspilled;
mod window;

pub(crate) use self::entry::{Bodies, Body, Entry, REFERENCES};
pub(crate) use self::registry::QueueRegistry;
pub(crate) use self::sequence::Queue;
pub(crate) use self::window::{HandOutLimit, MAX_HANDED_OUT_BYTES};
