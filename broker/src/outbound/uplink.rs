//! How a bridge's deliveries differ from a client's: they are renamed, paced and accounted for.

use std::rc::Rc;

use foldhash::HashMap;
use keelmq_protocol::{Ack, Grant, Packet, Position, Properties, QoS, Reason, Violation};
use keelmq_storage::{DropCause, Message, Parts};

use super::{Attempt, Outbound, Publication};
use crate::bridge::{Link, Treatment};

pub(super) struct Uplink {
    pub(super) link: Rc<Link>,
    pub(super) in_flight: HashMap<Position, Sent>,
}

/// What it takes to make sense of a refusal.
pub(super) struct Sent {
    message: Message,
    dup: bool,
}

impl Outbound {
    pub fn set_uplink(&mut self, link: Rc<Link>) {
        self.window.cap_qos(link.agreement.max_qos);
        self.uplink = Some(Box::new(Uplink { link, in_flight: HashMap::default() }));
    }

    pub fn is_uplink(&self) -> bool {
        self.uplink.is_some()
    }

    /// Sends a message that no queue holds.
    pub(super) fn send_up(&mut self, publication: &Publication<'_>, grant: &Grant) {
        let outcome = match self.is_paused() {
            true => Err(Some(DropCause::SlowConsumer)),
            false => self.encode_up(publication, grant, None),
        };
        outcome.err().flatten().into_iter().for_each(|cause| self.drops.add(cause, 1));
    }

    pub(super) fn transmit_up(
        &mut self,
        at: Position,
        dup: bool,
        message: &Message,
        grant: &Grant,
    ) {
        let Some(uplink) = &mut self.uplink else { return };
        uplink.in_flight.insert(at, Sent { message: message.clone(), dup });
        let (id, qos) = (at.packet_id(), grant.qos.min(uplink.link.agreement.max_qos));
        let attempt = (qos > QoS::AtMostOnce).then_some(Attempt { id, dup });
        let outcome = if uplink.link.treatment == Treatment::Drop(at) {
            uplink.link.log_drop(message.topic(), DropCause::Refused);
            Err(Some(DropCause::Refused))
        } else {
            self.encode_up(&Publication::of(message), &Grant { qos, ..grant.clone() }, attempt)
        };
        // The upstream may have had the first copy, and would then hold on to the packet id.
        if outcome.is_err() && dup && qos == QoS::ExactlyOnce {
            self.reply(&Packet::PubRel(Ack::new(id)));
        }
        if outcome.is_err() || attempt.is_none() {
            self.end(at, outcome.err().flatten());
        }
    }

    /// The error is as in a [`crate::bridge::Crossing`].
    fn encode_up(
        &mut self,
        publication: &Publication<'_>,
        grant: &Grant,
        attempt: Option<Attempt>,
    ) -> Result<(), Option<DropCause>> {
        let Self { uplink: Some(uplink), encoder, clock, .. } = self else { return Ok(()) };
        let (link, parts) = (&uplink.link, publication.parts);
        let local = str::from_utf8(parts.topic).unwrap_or_default();
        let properties = Properties::from_bytes(parts.properties).unwrap_or_default();
        let outcome = link.outgoing(local, properties).and_then(|(topic, properties)| {
            let parts =
                Parts { topic: topic.as_bytes(), properties: properties.as_bytes(), ..parts };
            let retain = grant.retain && link.agreement.takes_retained;
            let (grant, before) = (Grant { retain, ..grant.clone() }, encoder.buffer.len());
            encoder.publish(&publication.relabelled(parts), &grant, attempt, clock)?;
            link.on_sent(encoder.buffer.len() - before);
            Ok(())
        });
        outcome.inspect_err(|cause| cause.iter().for_each(|cause| link.log_drop(local, *cause)))
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.uplink.as_ref().is_some_and(|uplink| uplink.link.is_paused())
    }

    /// Takes an upstream's PUBREC. Some say of a resend that its id is in use, when they mean that
    /// they have the first copy. They keep that id until it is released.
    pub fn on_receipt(&mut self, ack: Ack<'_>) -> Result<(), Violation> {
        let sent = || self.uplink.as_ref()?.in_flight.get(&self.window.find(ack.id)?.0);
        let has_it = ack.reason == Reason::PacketIdentifierInUse && sent().is_some_and(|it| it.dup);
        self.on_pubrec(if has_it { Ack::new(ack.id) } else { ack })
    }

    /// Whether a delivery that was answered with an error waits for the next link. Nothing more is
    /// begun on this one then.
    pub(super) fn keeps_refused(&mut self, at: Position, ack: Ack<'_>) -> bool {
        let Some(Uplink { link, in_flight }) = self.uplink.as_deref() else { return false };
        let topic = in_flight.get(&at).map_or("", |sent| sent.message.topic());
        let is_kept = link.on_refused(topic, ack.reason, ack.reason_string);
        self.is_open &= !is_kept;
        is_kept
    }
}
