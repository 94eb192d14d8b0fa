//! What this node can say of one bridge. None of it is stored.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use foldhash::HashMap;
use keelmq_protocol::Version;
use keelmq_storage::bridge::{Rejection, RejectionReason};
use keelmq_storage::drops::Drops;
use keelmq_storage::ids::ConnectionId;

use super::plan::Plan;
use crate::signal::{Signal, Watch};
use crate::time::Uptime;

/// After a warning about a message, others like it are only counted for this long.
const WARNING_PERIOD: Duration = Duration::from_secs(60);

const MAX_REMEMBERED_PLANS: usize = 4;

/// It outlives a reload, and other threads read it.
pub struct Status {
    pub name: String,
    report: Mutex<Report>,
    /// Whether the next link has to ask the upstream for all its retained messages.
    needs_retained: AtomicBool,
    requests: Signal,
}

#[derive(Clone)]
pub struct Report {
    pub state: State,
    pub since: Uptime,
    /// The one in use, or else the first.
    pub url: String,
    /// That of the link, from the CONNACK on.
    pub connection: Option<ConnectionId>,
    /// Why the last attempt failed or the last link ended, or what the link lacks.
    pub problem: Option<String>,
    /// How the last link has differed from the config, to suit the upstream.
    pub adapted: Vec<String>,
    pub connects: u64,
    /// PUBLISH packets, in each direction.
    pub sent: u64,
    pub received: u64,
    /// The messages that were not carried back to where they had been.
    pub looped: u64,
    /// Of messages that were never in its queue.
    pub drops: Drops,
    /// When each warning was last logged, and how often it has been left out since.
    warnings: HashMap<(&'static str, RejectionReason), (Option<Uptime>, u64)>,
    /// The last few plans that have had a link, the newest first.
    linked_plans: Vec<Arc<Plan>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// This node does not run it.
    Standby,
    Connecting,
    /// The last link has ended for lack of an acknowledgement, and this one has had none either.
    Stalled(Version),
    Connected(Version),
}

impl Status {
    pub fn new(plan: &Plan, now: Uptime) -> Self {
        let report = Report {
            state: State::Standby,
            since: now,
            url: plan.urls[0].clone(),
            connection: None,
            problem: None,
            adapted: Vec::new(),
            connects: 0,
            sent: 0,
            received: 0,
            looped: 0,
            drops: Drops::default(),
            warnings: HashMap::default(),
            linked_plans: Vec::new(),
        };
        let (needs_retained, requests) = Default::default();
        Self { name: plan.name.clone(), report: report.into(), needs_retained, requests }
    }

    pub fn report(&self) -> MutexGuard<'_, Report> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the bridge make a new link, and ask the upstream for all its retained messages.
    pub fn request_retained(&self) {
        self.needs_retained.store(true, Ordering::Release);
        self.requests.notify();
    }

    pub(crate) fn poll_retained_request(&self, watch: &mut Watch, cx: &mut Context) -> Poll<()> {
        watch.poll_until(&self.requests, cx, || self.needs_retained.load(Ordering::Acquire))
    }

    pub(crate) fn take_retained_request(&self) -> bool {
        self.needs_retained.swap(false, Ordering::AcqRel)
    }

    pub(crate) fn enter(&self, state: State, url: &str, now: Uptime) {
        let mut report = self.report();
        report.url = url.into();
        if std::mem::replace(&mut report.state, state) != state {
            report.since = now;
        }
    }

    /// Notes that `plan` has a link, and returns the earlier ones that had other outgoing topics.
    pub(super) fn on_link(&self, plan: &Arc<Plan>) -> Vec<Arc<Plan>> {
        let plans = &mut self.report().linked_plans;
        plans.retain(|earlier| earlier.outgoing != plan.outgoing);
        let earlier = plans.clone();
        plans.insert(0, plan.clone());
        plans.truncate(MAX_REMEMBERED_PLANS);
        earlier
    }

    /// Logs that `what` has happened to a message, or only counts it if that was logged lately.
    pub(super) fn warn(&self, what: &'static str, topic: &str, why: &Rejection, now: Uptime) {
        let mut report = self.report();
        let (logged_at, left_out) = report.warnings.entry((what, why.reason)).or_default();
        if logged_at.is_some_and(|at| now < at + WARNING_PERIOD) {
            *left_out += 1;
            return;
        }
        *logged_at = Some(now);
        let others = Some(std::mem::take(left_out)).filter(|count| *count > 0);
        let (bridge, reason, cause) = (&*self.name, why.reason.name(), &*why.detail);
        tracing::warn!(bridge, topic, reason, cause, others, "{what}");
    }

    /// An outage lasts for many attempts, so only a new problem is worth a warning.
    pub(crate) fn set_problem(&self, what: &str, problem: String) {
        let (bridge, cause) = (&*self.name, &*problem);
        if self.report().problem.as_deref() == Some(cause) {
            return tracing::debug!(bridge, cause, "{what}");
        }
        tracing::warn!(bridge, cause, "{what}");
        self.report().problem = Some(problem);
    }
}
