//! What one connection to an upstream does to the messages that cross it, and what it has learnt.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use keelmq_protocol::{Packet, PacketId, Position, Properties, Reason};
use keelmq_storage::bridge::{Rejection, RejectionReason};
use keelmq_storage::drops::{DropCause, Drops};
use tokio::time::Instant;

use super::greeting::{Agreement, quote};
use super::marks::{self, Loop, MAX_MARKS};
use super::suspicion::{Later, Treatment};
use super::{Plan, Status};
use crate::connection::End;
use crate::rate::Account;

pub struct Link {
    pub agreement: Agreement,
    pub treatment: Treatment,
    pub(super) plan: Arc<Plan>,
    pub(super) status: Arc<Status>,
    /// Those that it has had before a reload, the newest first.
    earlier_plans: Vec<Arc<Plan>>,
    own_id: Option<String>,
    /// The filter of each SUBSCRIBE and UNSUBSCRIBE that has had no answer.
    pub(super) unanswered: RefCell<HashMap<PacketId, String>>,
    pub(super) lacks_subscription: Cell<bool>,
    pub(super) has_answered_ping: Cell<bool>,
    /// When it began to send its queue.
    pub(super) opened_at: Cell<Option<Instant>>,
    /// The message that it has sent ahead of a suspect.
    pub(super) later: RefCell<Option<Later>>,
    /// The topics of the released messages that the upstream may have lost with its session.
    pub(super) unconfirmed: RefCell<HashMap<Position, String>>,
    /// The upstream has had no room for a message.
    pub(super) is_pushed_back: Cell<bool>,
    /// Until when it is over `max_byte_rate`.
    pub(super) paused_until: Cell<Option<Instant>>,
    /// The reason in the upstream's DISCONNECT.
    farewell: Cell<Option<Reason>>,
    bytes: RefCell<Account>,
}

/// The topic and the properties that a message has on the other side.
pub type Crossing<'a> = Result<(String, Properties<'a>), Obstacle>;

/// Why a message does not cross.
pub enum Obstacle {
    /// It has been there.
    Looped,
    Dropped(DropCause),
    /// It is set aside, unless it travels at QoS 0.
    Rejected(Rejection),
}

impl Obstacle {
    /// `destination` is the topic that it would have had.
    pub fn new(
        reason: RejectionReason,
        detail: impl Into<String>,
        destination: Option<&str>,
    ) -> Self {
        let destination = destination.map(marks::fingerprint);
        Self::Rejected(Rejection { reason, detail: detail.into(), destination })
    }

    /// For a QoS 2 message that may have crossed under an earlier config or limit, and has now been
    /// released. If the upstream had it, it has passed it on, so only the operator may resend it.
    pub fn after_release(mut self) -> Self {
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

impl Link {
    pub(super) fn new(
        (plan, status): (Arc<Plan>, Arc<Status>),
        agreement: Agreement,
        treatment: Treatment,
        own_id: Option<String>,
    ) -> Self {
        let (unanswered, lacks_subscription, opened_at, is_pushed_back) = Default::default();
        let (has_answered_ping, paused_until, farewell, bytes) = Default::default();
        let (later, unconfirmed) = Default::default();
        Self {
            agreement,
            treatment,
            earlier_plans: status.on_link(&plan),
            plan,
            status,
            own_id,
            unanswered,
            lacks_subscription,
            has_answered_ping,
            opened_at,
            later,
            unconfirmed,
            is_pushed_back,
            paused_until,
            farewell,
            bytes,
        }
    }

    /// A QoS 2 message that the upstream may hold `must_finish`, even if its entry has been removed.
    /// If it were set aside and sent again, it could arrive twice.
    pub fn outgoing<'a>(
        &self,
        topic: &str,
        properties: Properties<'a>,
        must_finish: bool,
    ) -> Crossing<'a> {
        // But removing the entry is also the way to get past messages that the upstream hangs up on.
        let must_finish = must_finish && self.treatment == Treatment::Send;
        let earlier = self.earlier_plans.iter().filter(|_| must_finish);
        let mut plans = [&self.plan].into_iter().chain(earlier);
        let remote = plans.find_map(|plan| plan.outgoing.translate(topic));
        let remote = remote.ok_or_else(Obstacle::not_covered)?;
        let (here, there) = (self.own_id.as_deref(), self.agreement.broker_id.as_deref());
        let properties = self.mark(properties, (here, topic), (there, &remote))?;
        Ok((remote, properties))
    }

    pub fn incoming<'a>(&self, topic: &str, properties: Properties<'a>) -> Crossing<'a> {
        self.status.tally().received += 1;
        let local = self.plan.incoming.translate(topic).ok_or_else(Obstacle::not_covered)?;
        let (here, there) = (self.own_id.as_deref(), self.agreement.broker_id.as_deref());
        let properties = self.mark(properties, (there, topic), (here, &local))?;
        Ok((local, properties))
    }

    fn mark<'a>(
        &self,
        properties: Properties<'a>,
        from: marks::Place,
        to: marks::Place,
    ) -> Result<Properties<'a>, Obstacle> {
        if !self.plan.config.mark_origin {
            return Ok(properties);
        }
        marks::cross(properties, from, to).map_err(|kind| {
            self.status.tally().looped += 1;
            if kind == Loop::Certain {
                return Obstacle::Looped;
            }
            let detail =
                format!("it has crossed {MAX_MARKS} bridges; look for a loop in their topics");
            Obstacle::new(RejectionReason::TooManyHops, detail, Some(to.1))
        })
    }

    pub fn is_paused(&self) -> bool {
        self.paused_until.get().is_some()
    }

    /// A PUBLISH of this length has been sent.
    pub fn on_sent(&self, bytes: usize) {
        self.status.tally().sent += 1;
        if let Some(rate) = self.plan.config.max_byte_rate {
            self.paused_until.set(self.bytes.borrow_mut().charge(bytes, rate, Instant::now()));
        }
    }

    /// The upstream has acknowledged a PUBLISH of this link.
    pub fn on_delivered(&self, at: Position) {
        if let Some(later) = self.later.borrow_mut().as_mut().filter(|it| it.position == at) {
            later.is_delivered = true;
        }
    }

    /// `None` if the message stays queued. A full upstream would refuse a whole backlog.
    pub fn on_refused(
        &self,
        topic: &str,
        reason: Reason,
        detail: Option<&str>,
    ) -> Option<Rejection> {
        use Reason::*;
        if let QuotaExceeded | ReceiveMaximumExceeded | MessageRateTooHigh | ServerBusy = reason {
            self.is_pushed_back.set(true);
            return None;
        }
        let detail = format!("the upstream has refused it: {}", quote(reason, detail));
        Some(self.reject(topic, RejectionReason::Refused, &detail))
    }

    /// Why a copy is kept of a delivery that has just ended, if one is.
    pub fn take_unconfirmed(&self, at: Position) -> Option<Rejection> {
        let topic = self.unconfirmed.borrow_mut().remove(&at)?;
        let detail = "the upstream may have lost its session after its PUBREC, while a CONNECT had \
            no answer; if the message has not arrived there, send it again";
        let why = self.reject(&topic, RejectionReason::Unconfirmed, detail);
        self.on_set_aside(&topic, &why);
        Some(why)
    }

    /// For an outgoing message with this local topic.
    pub fn reject(&self, topic: &str, reason: RejectionReason, detail: &str) -> Rejection {
        let destination = self.plan.outgoing.translate(topic).as_deref().map(marks::fingerprint);
        Rejection { reason, detail: detail.into(), destination }
    }

    pub fn on_set_aside(&self, topic: &str, why: &Rejection) {
        self.status.warn("set a message aside; see `keelmq bridges dead-letters`", topic, why);
    }

    /// Accounts for a message at QoS 0, which neither broker has promised to keep.
    pub fn on_dropped(&self, topic: &str, why: Obstacle, drops: &mut Drops) {
        match why {
            Obstacle::Looped => {}
            Obstacle::Dropped(cause) => drops.add(cause, 1),
            Obstacle::Rejected(why) => {
                drops.add(why.reason.drop_cause().unwrap_or(DropCause::NotAuthorized), 1);
                self.status.warn("dropped a message at QoS 0", topic, &why);
            }
        }
    }

    /// Takes a packet that is no part of a message's handshake.
    pub fn on_packet(&self, packet: Packet<'_>) -> Result<(), End> {
        match packet {
            Packet::PingResp => self.has_answered_ping.set(true),
            Packet::UnsubAck(ack) => _ = self.unanswered.borrow_mut().remove(&ack.id),
            Packet::SubAck(ack) => {
                let filter = self.unanswered.borrow_mut().remove(&ack.id);
                if let Some((filter, &reason)) = filter.zip(ack.reasons.first()) {
                    self.on_suback(&filter, reason, ack.reason_string);
                }
            }
            Packet::Disconnect(it) => {
                self.farewell.set(Some(it.reason));
                let why = quote(it.reason, it.reason_string);
                return Err(io::Error::other(format!("the upstream has ended it: {why}")).into());
            }
            other => {
                let detail = format!("the upstream has sent an unexpected {}", other.name());
                return Err(End::dismissed(Reason::ProtocolError, detail));
            }
        }
        Ok(())
    }

    fn on_suback(&self, filter: &str, reason: Reason, detail: Option<&str>) {
        if reason.is_error() {
            self.lacks_subscription.set(true);
            let problem = format!("the upstream refuses {filter:?}: {}", quote(reason, detail));
            self.status.complain("the link lacks a subscription", problem);
        } else if self
            .plan
            .incoming
            .filters()
            .get(filter)
            .is_some_and(|it| reason.code() < *it as u8)
        {
            let (bridge, qos) = (&*self.status.name, reason.code());
            tracing::warn!(bridge, filter, qos, "the upstream grants a lower QoS");
        }
    }

    /// Whether a message that was sent may be why the upstream has ended the link.
    pub(super) fn may_blame_message(&self, end: &End) -> bool {
        use Reason::*;
        let is_closed = matches!(end, End::Lost(error) if error.kind() != io::ErrorKind::TimedOut);
        let unrelated = [
            ServerShuttingDown,
            SessionTakenOver,
            KeepAliveTimeout,
            QuotaExceeded,
            ReceiveMaximumExceeded,
            MessageRateTooHigh,
            ServerBusy,
        ];
        is_closed && self.farewell.get().is_none_or(|reason| !unrelated.contains(&reason))
    }
}
