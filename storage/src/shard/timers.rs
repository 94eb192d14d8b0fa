//! Expires stored messages that nobody looks at.
//!
//! The index of expiry times is on disk, and lists a queue entry only once a checkpoint has
//! written it. Replicas checkpoint at different times, so their indexes differ. The leader
//! therefore uses its index only to propose a `Tick` command, which names what it removes.

use super::tables::Tables;
use crate::disk::{Family, Scan};
use crate::error::StoreError;
use crate::format;
use crate::log::Timer;
use crate::time::Timestamp;

/// The most messages that one command expires, so that other work gets its turn.
pub(crate) const TIMERS_PER_COMMAND: usize = 128;

pub(crate) struct Timers {
    /// No timer runs out before this. `None` if there is no timer.
    first: Option<Timestamp>,
}

impl Timers {
    /// The first search starts at the beginning of the index.
    pub(crate) fn new() -> Self {
        Self { first: Some(Timestamp::default()) }
    }

    /// The next few timers that have run out by `now`.
    pub(crate) fn due(
        &mut self,
        tables: &Tables,
        now: Timestamp,
    ) -> Result<Vec<Timer>, StoreError> {
        let mut due = Vec::new();
        let Some(first) = self.first.filter(|first| *first < now) else { return Ok(due) };
        let mut next = None;
        let (from, until) = (tables.key(&[first.0], &[]), format::end_of(tables.shard));
        tables.scan(Family::Timers, &from, &until, |key, _| {
            let (at, subject) = format::split_key(Family::Timers, key)?;
            let at = Timestamp(at);
            next = next.or(Some(at));
            if at >= now || due.len() == TIMERS_PER_COMMAND {
                return Ok(Scan::Stop);
            }
            due.push(Timer { at, subject: format::decode(Family::Timers, subject)? });
            Ok(Scan::Next)
        })?;
        self.first = next;
        Ok(due)
    }

    /// Must be called when a timer for `at` is added to the index.
    pub(crate) fn expect(&mut self, at: Timestamp) {
        self.first = Some(self.first.map_or(at, |first| first.min(at)));
    }
}
