//! Puts an end to a wait for the store, during which a connection reads no packet.
//!
//! Most waits take milliseconds, and nothing is checked for those. A peer may send its last packets
//! and hang up at once, and they count as long as the store gets to them in good time.

use std::time::Duration;

use keelmq_protocol::Reason;

use crate::drive::{Step, Unread};
use crate::end::End;
use crate::settings::Settings;
use crate::time::Uptime;

/// After this time a peer that has hung up is let go, if all its packets have been handled.
const BRIEF: Duration = Duration::from_millis(250);

/// What a lone node counts from, since it has no `cluster.failure_timeout`.
const LONE_TIMEOUT: Duration = Duration::from_secs(6);

/// In failure timeouts: longer than a failover takes, and the deadline.
const LONG_TIMEOUTS: u32 = 2;
const DEADLINE_TIMEOUTS: u32 = 10;

#[derive(Clone, Copy)]
pub(crate) struct Patience {
    since: Uptime,
    next_look: Uptime,
}

impl Patience {
    pub(crate) fn new(now: Uptime) -> Self {
        Self { since: now, next_look: now + BRIEF }
    }

    /// How to go on waiting. An error at the deadline.
    pub(crate) fn step<T>(&mut self, settings: &Settings, now: Uptime) -> Result<Step<T>, End> {
        let timeout = settings.failure_timeout.unwrap_or(LONE_TIMEOUT);
        let stages = [
            (BRIEF, Step::Wait),
            (LONG_TIMEOUTS * timeout, Step::Watch(Unread::Counts)),
            (DEADLINE_TIMEOUTS * timeout, Step::Watch(Unread::IsDropped)),
        ];
        let Some((until, step)) = stages.into_iter().find(|(until, _)| now < self.since + *until)
        else {
            let detail =
                "the store has not answered in time: a shard is unavailable, or a disk hangs";
            return Err(End::closed(Reason::ServerBusy, detail));
        };
        self.next_look = self.since + until;
        Ok(step)
    }

    /// When [`Self::step`] has to be called again.
    pub(crate) fn deadline(&self) -> Uptime {
        self.next_look
    }
}
