//! What one connection to an upstream does to the messages that cross it, and what it has learnt.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use keelmq_protocol::{Packet, PacketId, Properties, Reason};
use keelmq_storage::DropCause;
use tokio::time::Instant;

use super::greeting::{Agreement, quote};
use super::suspicion::Treatment;
use super::{Plan, Status, marks};
use crate::connection::End;
use crate::rate::Account;

const MAX_WARNINGS_A_SECOND: u64 = 10;

pub struct Link {
    pub agreement: Agreement,
    pub treatment: Treatment,
    pub(super) plan: Arc<Plan>,
    pub(super) status: Arc<Status>,
    own_id: Option<String>,
    /// The filter of each SUBSCRIBE and UNSUBSCRIBE that has had no answer.
    pub(super) unanswered: RefCell<HashMap<PacketId, String>>,
    pub(super) lacks_subscription: Cell<bool>,
    pub(super) has_answered_ping: Cell<bool>,
    /// When it began to send its queue.
    pub(super) opened_at: Cell<Option<Instant>>,
    /// The upstream has had no room for a message.
    pub(super) is_pushed_back: Cell<bool>,
    /// Until when it is over `max_byte_rate`.
    pub(super) paused_until: Cell<Option<Instant>>,
    /// The reason in the upstream's DISCONNECT.
    farewell: Cell<Option<Reason>>,
    bytes: RefCell<Account>,
    warnings: RefCell<Account>,
}

/// The topic and the properties that a message has on the other side. The error is why it does not
/// cross, which is `None` if it has been there.
pub type Crossing<'a> = Result<(String, Properties<'a>), Option<DropCause>>;

impl Link {
    pub(super) fn new(
        (plan, status): (Arc<Plan>, Arc<Status>),
        agreement: Agreement,
        treatment: Treatment,
        own_id: Option<String>,
    ) -> Self {
        let (unanswered, lacks_subscription, opened_at, is_pushed_back) = Default::default();
        let (has_answered_ping, paused_until, farewell, bytes, warnings) = Default::default();
        Self {
            agreement,
            treatment,
            plan,
            status,
            own_id,
            unanswered,
            lacks_subscription,
            has_answered_ping,
            opened_at,
            is_pushed_back,
            paused_until,
            farewell,
            bytes,
            warnings,
        }
    }

    pub fn outgoing<'a>(&self, topic: &str, properties: Properties<'a>) -> Crossing<'a> {
        let remote = self.plan.outgoing.translate(topic).ok_or(DropCause::NotAuthorized)?;
        let (here, there) = (self.own_id.as_deref(), self.agreement.broker_id.as_deref());
        let properties = self.mark(properties, (here, topic), (there, &remote)).ok_or(None)?;
        Ok((remote, properties))
    }

    pub fn incoming<'a>(&self, topic: &str, properties: Properties<'a>) -> Crossing<'a> {
        self.status.tally().received += 1;
        let local = self.plan.incoming.translate(topic).ok_or(DropCause::NotAuthorized)?;
        let (here, there) = (self.own_id.as_deref(), self.agreement.broker_id.as_deref());
        let properties = self.mark(properties, (there, topic), (here, &local)).ok_or(None)?;
        Ok((local, properties))
    }

    fn mark<'a>(
        &self,
        properties: Properties<'a>,
        from: marks::Place,
        to: marks::Place,
    ) -> Option<Properties<'a>> {
        if !self.plan.config.mark_origin {
            return Some(properties);
        }
        let marked = marks::cross(properties, from, to);
        self.status.tally().looped += u64::from(marked.is_none());
        marked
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

    /// Returns whether the message stays queued. A full upstream would refuse a whole backlog.
    pub fn on_refused(&self, topic: &str, reason: Reason, detail: Option<&str>) -> bool {
        use Reason::*;
        let is_for_now = matches!(
            reason,
            QuotaExceeded | ReceiveMaximumExceeded | MessageRateTooHigh | ServerBusy
        );
        if is_for_now {
            self.is_pushed_back.set(true);
        } else {
            self.warn(topic, &format!("the upstream has refused it: {}", quote(reason, detail)));
        }
        is_for_now
    }

    pub fn log_drop(&self, topic: &str, cause: DropCause) {
        match cause {
            DropCause::NotAuthorized => self.warn(topic, "the bridge's topics do not cover it"),
            DropCause::TooLarge => self.warn(topic, "it is larger than the receiver takes"),
            DropCause::Refused => self.warn(topic, "the upstream hangs up whenever it is sent"),
            _ => {}
        }
    }

    pub fn warn(&self, topic: &str, cause: &str) {
        if self.warnings.borrow_mut().try_charge(MAX_WARNINGS_A_SECOND, Instant::now()) {
            tracing::warn!(bridge = self.status.name, topic, cause, "dropped a message");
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
        let about_message = [
            MalformedPacket,
            ProtocolError,
            NotAuthorized,
            TopicNameInvalid,
            PacketTooLarge,
            PayloadFormatInvalid,
            RetainNotSupported,
            QoSNotSupported,
        ];
        is_closed && self.farewell.get().is_none_or(|reason| about_message.contains(&reason))
    }
}
