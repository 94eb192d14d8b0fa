//! How a bridge's deliveries differ from a client's: they are renamed, paced and accounted for.

use std::rc::Rc;

use foldhash::HashMap;
use keelmq_protocol::{
    Ack, Grant, Packet, Position, Properties, QoS, Reason, Stage, Transmit, Violation,
};
use keelmq_storage::bridge::{Rejection, RejectionReason};
use keelmq_storage::drops::DropCause;
use keelmq_storage::message::{Message, Parts};

use super::{Attempt, Outbound, Publication};
use crate::bridge::{Link, Obstacle, Treatment};

pub(super) struct Uplink {
    link: Rc<Link>,
    in_flight: HashMap<Position, Sent>,
    /// The QoS 2 message whose PUBREL has to come before the next PUBLISH.
    unreleased: Option<Position>,
    /// The deliveries that have ended, and that the store has yet to move to the dead letters.
    set_aside: Vec<(Position, Rejection)>,
}

/// What it takes to make sense of a refusal.
struct Sent {
    message: Message,
    dup: bool,
}

impl Uplink {
    pub(super) fn on_released(&mut self, at: Position) {
        self.unreleased.take_if(|it| *it == at);
    }

    pub(super) fn on_ended(&mut self, at: Position) {
        self.on_released(at);
        if self.in_flight.remove(&at).is_some() {
            self.link.on_delivered(at);
        }
        self.set_aside.extend(self.link.take_unconfirmed(at).map(|why| (at, why)));
    }
}

impl Outbound {
    pub fn set_uplink(&mut self, link: Rc<Link>) {
        self.window.cap_qos(link.agreement.max_qos);
        let (in_flight, unreleased, set_aside) = Default::default();
        self.uplink = Some(Box::new(Uplink { link, in_flight, unreleased, set_aside }));
    }

    pub fn is_uplink(&self) -> bool {
        self.uplink.is_some()
    }

    /// Sends a message that no queue holds.
    pub(super) fn send_up(&mut self, publication: &Publication<'_>, grant: &Grant) {
        let Some(link) = self.link() else { return };
        let outcome = match link.is_paused() {
            true => Err(Obstacle::Dropped(DropCause::SlowConsumer)),
            false => self.encode_up(&link, publication, grant, None),
        };
        if let Err(why) = outcome {
            let topic = str::from_utf8(publication.parts.topic).unwrap_or_default();
            link.on_dropped(topic, why, &mut self.drops);
        }
    }

    pub(super) fn transmit_up(
        &mut self,
        at: Position,
        dup: bool,
        message: &Message,
        grant: &Grant,
    ) {
        let Some(link) = self.link() else { return };
        let (id, qos) = (at.packet_id(), grant.qos.min(link.agreement.max_qos));
        let attempt = (qos > QoS::AtMostOnce).then_some(Attempt { id, dup });
        let mut outcome = if link.treatment == Treatment::SetAside(at) {
            let detail = "the upstream hangs up on it, and takes later messages";
            Err(Obstacle::Rejected(link.reject(message.topic(), RejectionReason::HangUps, detail)))
        } else {
            let grant = Grant { qos, ..grant.clone() };
            self.encode_up(&link, &Publication::of(message), &grant, attempt)
        };
        // The upstream may have had the first copy, and would then hold on to the packet id.
        if outcome.is_err() && dup && qos == QoS::ExactlyOnce {
            self.reply(&Packet::PubRel(Ack::new(id)));
            outcome = outcome.map_err(Obstacle::after_release);
        }
        match (outcome, &mut self.uplink) {
            (Ok(()), Some(uplink)) if attempt.is_some() => {
                uplink.in_flight.insert(at, Sent { message: message.clone(), dup });
                if qos == QoS::ExactlyOnce && link.agreement.releases_each {
                    uplink.unreleased = Some(at);
                }
            }
            (Ok(()) | Err(Obstacle::Looped), _) => self.end(at, None),
            (Err(Obstacle::Dropped(cause)), _) => self.end(at, Some(cause)),
            (Err(Obstacle::Rejected(why)), _) => self.set_aside(at, message.topic(), why),
        }
    }

    /// Sends one waiting message while the others stay where they are.
    pub fn send_out_of_turn(&mut self, at: Position) {
        if let Some(Transmit::Publish { dup, item: (message, grant), .. }) =
            self.window.take_out_of_turn(at)
        {
            self.unsent_bytes -= Publication::of(&message).weight();
            self.transmit_up(at, dup, &message, &grant);
        }
    }

    /// Repeats the PUBREL of a message that an earlier link has sent out of turn. Until then it
    /// takes a place in the upstream's window, which may have only one.
    pub fn release_out_of_turn(&mut self) {
        let is_released = |(_, stage, _): &(Position, Stage, _)| *stage == Stage::Released;
        let late = self.window.waiting().skip_while(is_released).filter(is_released);
        for at in Vec::from_iter(late.map(|(at, ..)| at)) {
            self.release(at);
        }
    }

    pub fn is_in_flight(&self, at: Position) -> bool {
        self.uplink.as_ref().is_some_and(|uplink| uplink.in_flight.contains_key(&at))
    }

    fn encode_up(
        &mut self,
        link: &Link,
        publication: &Publication<'_>,
        grant: &Grant,
        attempt: Option<Attempt>,
    ) -> Result<(), Obstacle> {
        let parts = publication.parts;
        let local = str::from_utf8(parts.topic).unwrap_or_default();
        let properties = Properties::from_bytes(parts.properties).unwrap_or_default();
        let must_finish = grant.qos == QoS::ExactlyOnce && attempt.is_some_and(|it| it.dup);
        let (topic, properties) = link.outgoing(local, properties, must_finish)?;
        let parts = Parts { topic: topic.as_bytes(), properties: properties.as_bytes(), ..parts };
        let retain = grant.retain && link.agreement.takes_retained;
        let (grant, before) = (Grant { retain, ..grant.clone() }, self.encoder.buffer.len());
        match self.encoder.publish(&publication.relabelled(parts), &grant, attempt, &self.clock) {
            Ok(()) => link.on_sent(self.encoder.buffer.len() - before),
            Err(DropCause::TooLarge) => {
                let limit = link.agreement.max_packet_size;
                let detail = format!("the upstream takes packets of up to {limit} bytes");
                return Err(Obstacle::new(RejectionReason::TooLarge, detail, Some(&topic)));
            }
            Err(cause) => return Err(Obstacle::Dropped(cause)),
        }
        Ok(())
    }

    /// Whether a bridge has to wait before it begins the next delivery.
    #[inline]
    pub(super) fn is_held_up(&self) -> bool {
        self.uplink.as_ref().is_some_and(|it| it.unreleased.is_some() || it.link.is_paused())
    }

    /// Takes an upstream's PUBREC. Some say of a resend that its id is in use, when they mean that
    /// they have the first copy. They keep that id until it is released.
    pub fn on_receipt(&mut self, ack: Ack<'_>) -> Result<(), Violation> {
        let sent = || self.uplink.as_ref()?.in_flight.get(&self.window.find(ack.id)?.0);
        let has_it = ack.reason == Reason::PacketIdentifierInUse && sent().is_some_and(|it| it.dup);
        self.on_pubrec(if has_it { Ack::new(ack.id) } else { ack })
    }

    /// A delivery that was answered with an error is set aside, or else it waits for the next link
    /// and nothing more is begun on this one.
    pub(super) fn on_refused(&mut self, at: Position, ack: Ack<'_>) {
        let Some(Uplink { link, in_flight, .. }) = self.uplink.as_deref() else { return };
        // An answer to a PUBLISH that this link has not sent means nothing.
        let Some(message) = in_flight.get(&at).map(|sent| sent.message.clone()) else { return };
        match link.on_refused(message.topic(), ack.reason, ack.reason_string) {
            Some(why) => self.set_aside(at, message.topic(), why),
            None => self.is_open = false,
        }
    }

    fn set_aside(&mut self, at: Position, topic: &str, why: Rejection) {
        let Some(uplink) = &mut self.uplink else { return };
        uplink.link.on_set_aside(topic, &why);
        uplink.in_flight.remove(&at);
        uplink.set_aside.push((at, why));
        self.end(at, None);
    }

    pub fn take_set_aside(&mut self) -> Vec<(Position, Rejection)> {
        self.uplink.as_mut().map(|it| std::mem::take(&mut it.set_aside)).unwrap_or_default()
    }

    fn link(&self) -> Option<Rc<Link>> {
        self.uplink.as_ref().map(|uplink| uplink.link.clone())
    }
}
