//! What this node can say of one bridge. None of it is stored.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use keelmq_protocol::Version;
use keelmq_storage::bridge::{Rejection, RejectionReason};
use keelmq_storage::drops::Drops;
use keelmq_storage::ids::ConnectionId;
use tokio::sync::watch;

use super::Plan;

/// After a warning of a message, those with the same fate and reason are only counted for this long.
const WARNING_PERIOD: Duration = Duration::from_secs(60);

const MAX_REMEMBERED_PLANS: usize = 4;

pub struct Status {
    pub name: String,
    /// Whether the next link has to ask the upstream for all its retained messages.
    pub(super) needs_retained: watch::Sender<bool>,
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
    /// When each warning was last logged, and how often it has been left out since.
    warnings: HashMap<(&'static str, RejectionReason), (Option<Instant>, u64)>,
    /// The last few plans that have had a link, the newest first.
    linked_plans: Vec<Arc<Plan>>,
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
            warnings: HashMap::default(),
            linked_plans: Vec::new(),
        };
        Self {
            name: plan.config.name.clone(),
            needs_retained: watch::Sender::new(false),
            tally: tally.into(),
        }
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

    /// Notes that `plan` has a link, and returns the earlier ones that had other outgoing topics.
    pub(super) fn on_link(&self, plan: &Arc<Plan>) -> Vec<Arc<Plan>> {
        let plans = &mut self.tally().linked_plans;
        plans.retain(|earlier| earlier.outgoing != plan.outgoing);
        let earlier = plans.clone();
        plans.insert(0, plan.clone());
        plans.truncate(MAX_REMEMBERED_PLANS);
        earlier
    }

    /// `what` has happened to a message.
    pub(super) fn warn(&self, what: &'static str, topic: &str, why: &Rejection) {
        let mut tally = self.tally();
        let (logged_at, left_out) = tally.warnings.entry((what, why.reason)).or_default();
        if logged_at.is_some_and(|at| at.elapsed() < WARNING_PERIOD) {
            *left_out += 1;
            return;
        }
        *logged_at = Some(Instant::now());
        let others = Some(std::mem::take(left_out)).filter(|count| *count > 0);
        let (bridge, reason, cause) = (&*self.name, why.reason.name(), &*why.detail);
        tracing::warn!(bridge, topic, reason, cause, others, "{what}");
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
