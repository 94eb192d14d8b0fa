//! What this node can say of one bridge. None of it is stored.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use keelmq_protocol::Version;
use keelmq_storage::{ConnectionId, Drops};

use super::Plan;

pub struct Status {
    pub name: String,
    tally: Mutex<Tally>,
}

#[derive(Clone)]
pub struct Tally {
    pub state: State,
    pub since: Instant,
    /// The one in use, or else the first.
    pub url: String,
    /// That of the link, from the CONNACK on.
    pub(super) connection: Option<ConnectionId>,
    /// Why the last attempt failed or the last link ended, or what the link lacks.
    pub problem: Option<String>,
    pub connects: u64,
    /// PUBLISH packets, in each direction.
    pub sent: u64,
    pub received: u64,
    /// Those that were not carried back to where they had been.
    pub looped: u64,
    /// Of messages that were never in its queue.
    pub drops: Drops,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// This node does not run it.
    Standby,
    Connecting,
    Connected(Version),
}

impl Status {
    pub(super) fn new(plan: &Plan) -> Self {
        let tally = Tally {
            state: State::Standby,
            since: Instant::now(),
            url: plan.config.url.to_string(),
            connection: None,
            problem: None,
            connects: 0,
            sent: 0,
            received: 0,
            looped: 0,
            drops: Drops::default(),
        };
        Self { name: plan.config.name.clone(), tally: tally.into() }
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn enter(&self, state: State, url: impl ToString) {
        let mut tally = self.tally();
        tally.url = url.to_string();
        if std::mem::replace(&mut tally.state, state) != state {
            tally.since = Instant::now();
        }
    }

    /// An outage lasts for many attempts, so only a new problem is worth a warning.
    pub(super) fn complain(&self, what: &str, problem: String) {
        let (bridge, cause) = (&*self.name, &*problem);
        if self.tally().problem.as_deref() == Some(cause) {
            return tracing::debug!(bridge, cause, "{what}");
        }
        tracing::warn!(bridge, cause, "{what}");
        self.tally().problem = Some(problem);
    }
}
