//! A bridge's deliveries to its upstream. They are renamed and paced, and one that the upstream
//! will not take becomes a dead letter.

use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::HashMap;
use keelmq_protocol::{
    Ack, Grant, Packet, Position, Properties, QoS, Reason, Stage, Transmit, Violation,
};
use keelmq_storage::bridge::{Rejection, RejectionReason};
use keelmq_storage::drops::DropCause;
use keelmq_storage::message::{Message, Parts};

use super::Outbound;
use crate::link::{Link, Obstacle, Published, Treatment, Unanswered};
use crate::publication::Publication;
use crate::time::Now;
use crate::wire::Attempt;

pub(super) struct Uplink {
    link: Rc<Link>,
    in_flight: HashMap<Position, Sent>,
    /// The QoS 2 message whose PUBREL has to come before the next PUBLISH.
    unreleased: Option<Position>,
    /// The deliveries that have ended, and that the store has yet to move to the dead letters.
    dead_letters: Vec<(Position, Rejection)>,
    paused: Paused,
}

/// A PUBLISH that the upstream has not answered, kept in case the answer is a refusal.
struct Sent {
    message: Message,
    dup: bool,
    published: Published,
}

/// The messages at QoS 0 that wait for their turn under a rate of messages: up to a second's worth.
#[derive(Default)]
struct Paused {
    messages: VecDeque<(Message, Grant)>,
    bytes: usize,
    /// They take turns with the queue, so that neither starves.
    is_first: bool,
}

impl Uplink {
    #[inline]
    pub(super) fn may_send(&self) -> bool {
        self.unreleased.is_none() && self.link.paused_until.get().is_none()
    }

    pub(super) fn on_released(&mut self, at: Position) {
        self.link.note_taken(|taken| taken.qos2 = true);
        self.unreleased.take_if(|it| *it == at);
    }

    pub(super) fn on_ended(&mut self, at: Position, now: &Now) {
        self.unreleased.take_if(|it| *it == at);
        if let Some(sent) = self.in_flight.remove(&at) {
            self.link.on_delivered(at, sent.published);
        }
        self.dead_letters.extend(self.link.take_unconfirmed(at, now).map(|why| (at, why)));
    }
}

impl Outbound {
    pub(crate) fn set_uplink(&mut self, link: Rc<Link>) {
        self.window.cap_qos(link.agreement.max_qos);
        let (in_flight, unreleased, dead_letters, paused) = Default::default();
        self.uplink = Some(Box::new(Uplink { link, in_flight, unreleased, dead_letters, paused }));
    }

    /// Sends a message that no queue holds.
    pub(super) fn send_upstream(&mut self, message: &Publication<'_>, grant: &Grant, now: &Now) {
        let Some(Uplink { link, paused, .. }) = self.uplink.as_deref_mut() else { return };
        if link.paused_until.get().is_none() {
            return self.send_unqueued(message, grant, now);
        }
        let room = link.pace.borrow().rate().unwrap_or(0);
        if paused.messages.len() as u64 >= room || paused.bytes >= self.max_bytes {
            return self.drops.add(DropCause::SlowConsumer, 1);
        }
        paused.bytes += message.weight();
        paused.messages.push_back((message.message().clone(), grant.clone()));
    }

    /// The link is within its rates again.
    pub(crate) fn end_pause(&mut self, now: &Now) {
        let Some(Uplink { paused, .. }) = self.uplink.as_deref_mut() else { return };
        paused.is_first = !paused.is_first;
        if !paused.is_first {
            self.transmit(now);
        }
        while let Some(Uplink { link, paused, .. }) = self.uplink.as_deref_mut()
            && link.paused_until.get().is_none()
            && let Some((message, grant)) = paused.messages.pop_front()
        {
            let publication = Publication::of(&message);
            paused.bytes -= publication.weight();
            self.send_unqueued(&publication, &grant, now);
        }
        self.transmit(now);
    }

    /// The link is ending.
    pub(crate) fn drop_paused(&mut self) {
        let paused = self.uplink.as_mut().map(|it| std::mem::take(&mut it.paused));
        self.drops.add(DropCause::SlowConsumer, paused.map_or(0, |it| it.messages.len() as u64));
    }

    /// `None` also while the oldest delivery waits for this node's store.
    pub(crate) fn oldest_unanswered(&self) -> Option<Unanswered> {
        let in_flight = &self.uplink.as_ref()?.in_flight;
        let in_turn = (self.window.in_flight() > 0).then(|| self.window.start());
        let at = in_turn.or_else(|| in_flight.keys().next().copied())?;
        let (.., stage) = self.window.find(at.packet_id()).filter(|it| it.2 != Stage::Received)?;
        Some(Unanswered::Delivery(at, stage, in_flight.get(&at).map(|sent| sent.published)))
    }

    /// Sends a delivery that the window counts as sent.
    pub(super) fn publish_upstream(
        &mut self,
        at: Position,
        dup: bool,
        message: &Message,
        grant: &Grant,
        now: &Now,
    ) {
        let Some(link) = self.link() else { return };
        let (id, qos) = (at.packet_id(), grant.qos.min(link.agreement.max_qos));
        let attempt = (qos > QoS::AtMostOnce).then_some(Attempt { id, dup });
        let mut outcome = if link.treatment == Treatment::DeadLetter(at) {
            let detail = "the upstream hangs up on it or ignores it, and takes later messages";
            Err(Obstacle::Rejected(link.reject(message.topic(), RejectionReason::HangUps, detail)))
        } else {
            let grant = Grant { qos, ..grant.clone() };
            self.encode_upstream(&link, &Publication::of(message), &grant, attempt, now)
        };
        // If the upstream got the first copy, it keeps the packet id until a PUBREL.
        if outcome.is_err() && dup && qos == QoS::ExactlyOnce {
            self.reply(&Packet::PubRel(Ack::new(id)));
            outcome = outcome.map_err(Obstacle::after_release);
        }
        match (outcome, &mut self.uplink) {
            (Ok(()), Some(uplink)) if attempt.is_some() => {
                let retain = grant.retain && link.agreement.takes_retained;
                let published =
                    Published { qos, retain, preceded_by: link.pace.borrow().before_last() };
                uplink.in_flight.insert(at, Sent { message: message.clone(), dup, published });
                if qos == QoS::ExactlyOnce && link.agreement.releases_each {
                    uplink.unreleased = Some(at);
                }
            }
            (Ok(()) | Err(Obstacle::Looped), _) => self.end(at, None, now),
            (Err(Obstacle::Dropped(cause)), _) => self.end(at, Some(cause), now),
            (Err(Obstacle::Rejected(why)), _) => self.dead_letter(at, message.topic(), why, now),
        }
    }

    /// Sends one waiting message ahead of the others.
    pub(crate) fn send_out_of_turn(&mut self, at: Position, now: &Now) {
        if let Some(Transmit::Publish { dup, item: (message, grant), .. }) =
            self.window.take_out_of_turn(at)
        {
            self.unsent_bytes -= Publication::of(&message).weight();
            self.publish_upstream(at, dup, &message, &grant, now);
        }
    }

    /// Repeats the PUBREL of a message that an earlier link sent out of turn. Until the upstream has
    /// it, the message takes a place in the upstream's window, which may have only one.
    pub(crate) fn release_out_of_turn(&mut self) {
        let is_released = |(_, stage, _): &(Position, Stage, _)| *stage == Stage::Released;
        let late = self.window.waiting().skip_while(is_released).filter(is_released);
        for at in Vec::from_iter(late.map(|(at, ..)| at)) {
            self.release(at);
        }
    }

    pub(crate) fn is_in_flight(&self, at: Position) -> bool {
        self.uplink.as_ref().is_some_and(|uplink| uplink.in_flight.contains_key(&at))
    }

    /// Some upstreams answer a resend with "packet identifier in use" when they mean that they have
    /// the first copy. That counts as success, since they keep the id until it is released.
    pub(crate) fn on_upstream_pubrec(&mut self, ack: Ack<'_>, now: &Now) -> Result<(), Violation> {
        let sent = || self.uplink.as_ref()?.in_flight.get(&self.window.find(ack.id)?.0);
        let has_it = ack.reason == Reason::PacketIdentifierInUse && sent().is_some_and(|it| it.dup);
        self.on_pubrec(if has_it { Ack::new(ack.id) } else { ack }, now)
    }

    /// A refused delivery becomes a dead letter. If the upstream is merely full, the delivery waits
    /// for the next link instead, and this link begins no other.
    pub(super) fn on_refused_by_upstream(&mut self, at: Position, ack: Ack<'_>, now: &Now) {
        let Some(Uplink { link, in_flight, .. }) = self.uplink.as_deref() else { return };
        // An answer to a PUBLISH that this link has not sent means nothing.
        let Some(sent) = in_flight.get(&at) else { return };
        let message = sent.message.clone();
        match link.on_refused(message.topic(), sent.published, ack.reason, ack.reason_string) {
            Some(why) => self.dead_letter(at, message.topic(), why, now),
            None => self.close(),
        }
    }

    pub(crate) fn take_dead_letters(&mut self) -> Vec<(Position, Rejection)> {
        self.uplink.as_mut().map(|it| std::mem::take(&mut it.dead_letters)).unwrap_or_default()
    }

    fn send_unqueued(&mut self, message: &Publication<'_>, grant: &Grant, now: &Now) {
        let Some(link) = self.link() else { return };
        if let Err(why) = self.encode_upstream(&link, message, grant, None, now) {
            let topic = str::from_utf8(message.parts.topic).unwrap_or_default();
            link.on_dropped(topic, why, &mut self.drops, now);
        }
    }

    fn encode_upstream(
        &mut self,
        link: &Link,
        publication: &Publication<'_>,
        grant: &Grant,
        attempt: Option<Attempt>,
        now: &Now,
    ) -> Result<(), Obstacle> {
        let parts = publication.parts;
        let local = str::from_utf8(parts.topic).unwrap_or_default();
        if link.is_own_state(local, parts.publisher) {
            return Err(Obstacle::Looped);
        }
        let properties = Properties::from_bytes(parts.properties).unwrap_or_default();
        let must_finish = grant.qos == QoS::ExactlyOnce && attempt.is_some_and(|it| it.dup);
        let (topic, properties) = link.outgoing(local, properties, must_finish)?;
        let parts = Parts { topic: topic.as_bytes(), properties: properties.as_bytes(), ..parts };
        let retain = grant.retain && link.agreement.takes_retained;
        let (grant, before) = (Grant { retain, ..grant.clone() }, self.encoder.buffer.len());
        match self.encoder.publish(&publication.with_parts(parts), &grant, attempt, now) {
            Ok(()) => link.on_sent(self.encoder.buffer.len() - before, now),
            Err(DropCause::TooLarge) => {
                let limit = link.agreement.max_packet_size;
                let detail = format!("the upstream takes packets of up to {limit} bytes");
                return Err(Obstacle::new(RejectionReason::TooLarge, detail, Some(&topic)));
            }
            Err(cause) => return Err(Obstacle::Dropped(cause)),
        }
        Ok(())
    }

    fn dead_letter(&mut self, at: Position, topic: &str, why: Rejection, now: &Now) {
        let Some(uplink) = &mut self.uplink else { return };
        uplink.link.on_dead_letter(topic, &why, now);
        uplink.in_flight.remove(&at);
        uplink.dead_letters.push((at, why));
        self.end(at, None, now);
    }

    fn link(&self) -> Option<Rc<Link>> {
        self.uplink.as_ref().map(|uplink| uplink.link.clone())
    }
}
