//! Decides whether a message crosses a link, and under which topic and properties.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use foldhash::HashMap;
use keelmq_protocol::{Position, Properties, QoS, Reason};
use keelmq_storage::bridge::{Rejection, RejectionReason};
use keelmq_storage::drops::{DropCause, Drops};

use super::agreement::{Agreement, quote};
use super::habits::{Habits, Published, Taken};
use super::marks::{self, Loop, MAX_MARKS, Place};
use super::pace::Pace;
use super::plan::{Plan, session_id};
use super::poison_message::{Probe, Treatment};
use super::status::Status;
use crate::rate::Bucket;
use crate::time::{Now, Uptime};

/// The bridge shares it with its `Outbound`, through which other connections send it messages.
pub(crate) struct Link {
    pub(crate) plan: Arc<Plan>,
    pub(crate) status: Arc<Status>,
    pub(crate) agreement: Agreement,
    pub(crate) treatment: Treatment,
    /// The message that has been sent ahead of a suspect.
    pub(crate) probe: RefCell<Option<Probe>>,
    /// The topics of the released messages that the upstream may have lost with its session.
    pub(crate) unconfirmed: RefCell<HashMap<Position, String>>,
    pub(crate) local_state_topic: Option<String>,
    /// `None` also if the upstream has refused the will.
    pub(crate) remote_state_topic: Option<String>,
    /// Why the upstream has refused a message that it may take on the next link.
    pub(crate) refusal: Cell<Option<Reason>>,
    pub(crate) taken: Cell<Taken>,
    /// Until when the link is over its rate of messages or of bytes.
    pub(crate) paused_until: Cell<Option<Uptime>>,
    pub(crate) pace: RefCell<Pace>,
    bytes: Cell<Bucket>,
    /// Those that the bridge had before a reload, the newest first.
    earlier_plans: Vec<Arc<Plan>>,
    /// This broker's id.
    own_id: Option<Arc<str>>,
}

/// The topic and the properties that a message has on the other side.
pub(crate) type Crossing<'a> = Result<(String, Properties<'a>), Obstacle>;

/// Why a message does not cross.
pub(crate) enum Obstacle {
    /// It has been on the other side before.
    Looped,
    Dropped(DropCause),
    /// It becomes a dead letter, unless it travels at QoS 0.
    Rejected(Rejection),
}

impl Link {
    pub(crate) fn new(
        plan: Arc<Plan>,
        status: Arc<Status>,
        agreement: Agreement,
        treatment: Treatment,
        habits: &Habits,
        client_id: &str,
        own_id: Option<Arc<str>>,
    ) -> Self {
        Self {
            earlier_plans: status.on_link(&plan),
            local_state_topic: plan.local_state_topic(client_id),
            remote_state_topic: plan.remote_state_topic(client_id).filter(|_| agreement.has_will),
            pace: Pace::new(plan.max_message_rate, habits.rate).into(),
            plan,
            status,
            agreement,
            treatment,
            probe: RefCell::default(),
            unconfirmed: RefCell::default(),
            refusal: Cell::default(),
            taken: Cell::default(),
            paused_until: Cell::default(),
            bytes: Cell::default(),
            own_id,
        }
    }

    /// A QoS 2 message that the upstream may already hold `must_finish`, even if a reload has removed
    /// its topic. If it became a dead letter and were sent again, it could arrive twice.
    pub(crate) fn outgoing<'a>(
        &self,
        topic: &str,
        properties: Properties<'a>,
        must_finish: bool,
    ) -> Crossing<'a> {
        // Not while the upstream keeps hanging up: removing the topic is the operator's way out.
        let must_finish = must_finish && self.treatment == Treatment::Send;
        let earlier = self.earlier_plans.iter().filter(|_| must_finish);
        let mut plans = [&self.plan].into_iter().chain(earlier);
        let remote = plans.find_map(|plan| plan.outgoing.translate(topic));
        let remote = remote.ok_or_else(Obstacle::not_covered)?;
        let (here, there) = (self.own_id.as_deref(), self.agreement.broker_id.as_deref());
        let properties = self.mark(properties, (here, topic), (there, &remote))?;
        Ok((remote, properties))
    }

    pub(crate) fn incoming<'a>(&self, topic: &str, properties: Properties<'a>) -> Crossing<'a> {
        self.status.report().received += 1;
        let local = self.plan.incoming.translate(topic).ok_or_else(Obstacle::not_covered)?;
        // The upstream's copy of the state may be out of date, and must not replace the one here.
        if self.remote_state_topic.as_deref() == Some(topic) && self.is_local_state(&local) {
            return Err(Obstacle::Looped);
        }
        let (here, there) = (self.own_id.as_deref(), self.agreement.broker_id.as_deref());
        let properties = self.mark(properties, (there, topic), (here, &local))?;
        Ok((local, properties))
    }

    /// A PUBLISH of this length has been sent.
    pub(crate) fn on_sent(&self, len: usize, now: &Now) {
        self.status.report().sent += 1;
        let mut bucket = self.bytes.get();
        let for_bytes = self.plan.max_byte_rate.and_then(|it| bucket.charge(len, it, now.uptime));
        self.bytes.set(bucket);
        self.paused_until.set(for_bytes.max(self.pace.borrow_mut().charge(now.uptime)));
    }

    pub(crate) fn note_taken(&self, note: impl FnOnce(&mut Taken)) {
        let mut taken = self.taken.get();
        note(&mut taken);
        self.taken.set(taken);
    }

    /// The upstream has acknowledged a PUBLISH of this link.
    pub(crate) fn on_delivered(&self, at: Position, published: Published) {
        self.note_taken(|it| (it.any, it.retained) = (true, it.retained || published.retain));
        if let Some(probe) = self.probe.borrow_mut().as_mut().filter(|it| it.position == at) {
            probe.is_delivered = true;
        }
    }

    /// `None` if the message stays queued because the upstream is full, or lacks something that the
    /// next link can do without. It would otherwise turn a whole backlog into dead letters.
    pub(crate) fn on_refused(
        &self,
        topic: &str,
        published: Published,
        reason: Reason,
        detail: Option<&str>,
    ) -> Option<Rejection> {
        use Reason::*;
        let is_for_now = match reason {
            QuotaExceeded | ReceiveMaximumExceeded | MessageRateTooHigh | ServerBusy => true,
            RetainNotSupported => published.retain,
            QoSNotSupported => published.qos == QoS::ExactlyOnce,
            _ => false,
        };
        if is_for_now {
            self.refusal.set(Some(reason));
            return None;
        }
        let detail = format!("the upstream has refused it: {}", quote(reason, detail));
        Some(self.reject(topic, RejectionReason::Refused, &detail))
    }

    /// If the delivery that has just ended may not have arrived, the reason for keeping a copy of it
    /// as a dead letter.
    pub(crate) fn take_unconfirmed(&self, at: Position, now: &Now) -> Option<Rejection> {
        let topic = self.unconfirmed.borrow_mut().remove(&at)?;
        let detail = "the upstream may have lost its session after its PUBREC, while a CONNECT had \
            no answer; if the message has not arrived there, send it again";
        let why = self.reject(&topic, RejectionReason::Unconfirmed, detail);
        self.on_dead_letter(&topic, &why, now);
        Some(why)
    }

    /// For an outgoing message with this local topic.
    pub(crate) fn reject(&self, topic: &str, reason: RejectionReason, detail: &str) -> Rejection {
        let destination = self.plan.outgoing.translate(topic).as_deref().map(marks::fingerprint);
        Rejection { reason, detail: detail.into(), destination }
    }

    pub(crate) fn on_dead_letter(&self, topic: &str, why: &Rejection, now: &Now) {
        let what = "kept a message as a dead letter; see `keelmq bridges dead-letters`";
        self.status.warn(what, topic, why, now.uptime);
    }

    /// Accounts for a message at QoS 0, which neither broker has promised to keep.
    pub(crate) fn on_dropped(&self, topic: &str, why: Obstacle, drops: &mut Drops, now: &Now) {
        match why {
            Obstacle::Looped => {}
            Obstacle::Dropped(cause) => drops.add(cause, 1),
            Obstacle::Rejected(why) => {
                drops.add(why.reason.drop_cause().unwrap_or(DropCause::NotAuthorized), 1);
                self.status.warn("dropped a message at QoS 0", topic, &why, now.uptime);
            }
        }
    }

    /// Whether the bridge itself has published this, to say here that its link is up or down.
    pub(crate) fn is_own_state(&self, topic: &str, publisher: &[u8]) -> bool {
        self.is_local_state(topic) && publisher == session_id(&self.plan.name).as_bytes()
    }

    fn is_local_state(&self, topic: &str) -> bool {
        self.local_state_topic.as_deref() == Some(topic)
    }

    fn mark<'a>(
        &self,
        properties: Properties<'a>,
        from: Place<'_>,
        to: Place<'_>,
    ) -> Result<Properties<'a>, Obstacle> {
        if !self.plan.mark_origin {
            return Ok(properties);
        }
        marks::cross(properties, from, to).map_err(|kind| {
            self.status.report().looped += 1;
            if kind == Loop::Certain {
                return Obstacle::Looped;
            }
            let detail =
                format!("it has crossed {MAX_MARKS} bridges; look for a loop in their topics");
            Obstacle::new(RejectionReason::TooManyHops, detail, Some(to.1))
        })
    }
}

impl Obstacle {
    /// `destination` is the topic that the message would have had.
    pub(crate) fn new(
        reason: RejectionReason,
        detail: impl Into<String>,
        destination: Option<&str>,
    ) -> Self {
        let destination = destination.map(marks::fingerprint);
        Self::Rejected(Rejection { reason, detail: detail.into(), destination })
    }

    /// For a QoS 2 message that cannot be resent, and has been released instead. It may have crossed
    /// under an earlier config or limit, and the upstream has then passed it on. So only the
    /// operator may decide to send it again.
    pub(crate) fn after_release(mut self) -> Self {
        if let Self::Rejected(why) = &mut self
            && matches!(why.reason, RejectionReason::NotCovered | RejectionReason::TooLarge)
        {
            why.reason = RejectionReason::Unconfirmed;
            why.detail = format!("it may have arrived on an earlier link, and now {}", why.detail);
        }
        self
    }

    fn not_covered() -> Self {
        Self::new(RejectionReason::NotCovered, "no entry of the bridge's topics covers it", None)
    }
}
