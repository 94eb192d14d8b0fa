//! What an upstream's packets do, where that differs from a client's.

use keelmq_protocol::{Packet, Publish, QoS, Violation, check_topic_text};
use keelmq_storage::bridge::{RejectedIncoming, RejectionReason};
use keelmq_storage::ids::SessionHandle;
use keelmq_storage::message::{Message, Parts};
use keelmq_storage::request::Request;

use super::input::{check_depth, may_publish, split_delay};
use super::{End, Session};
use crate::bridge::{Crossing, Link, Obstacle};
use crate::worker::Worker;

impl Session {
    #[inline]
    pub(super) fn is_for_link(&self, packet: &Packet<'_>) -> bool {
        use Packet::*;
        self.link.is_some() && !matches!(packet, PubAck(_) | PubRel(_) | PubComp(_))
    }

    /// `len` is that of its frame.
    pub(super) fn on_link(
        &mut self,
        worker: &mut Worker,
        packet: Packet<'_>,
        len: usize,
    ) -> Result<(), End> {
        let Some(link) = self.link.clone() else { return Ok(()) };
        let publish = match packet {
            Packet::Publish(publish) => publish,
            Packet::PubRec(ack) => {
                return Ok(worker.clients.own(self.id).outbound.on_receipt(ack)?);
            }
            other => return link.on_packet(other),
        };
        let remote = self.aliases.resolve(&publish)?.to_owned();
        if !self.make_way(worker, &publish) {
            return Ok(());
        }
        match self.localize(&link, worker, &remote, &publish, len) {
            Ok((topic, properties)) => {
                let (topic, subscription_ids) = (&*topic, Default::default());
                let local = Publish { topic, alias: None, subscription_ids, properties, ..publish };
                self.on_publish(worker, &local)
            }
            Err(why) => self.pass_over(&link, worker, &Publish { topic: &remote, ..publish }, why),
        }
    }

    /// A client is disconnected over such a packet. An upstream would only send it again.
    #[cold]
    pub(super) fn on_invalid(
        &mut self,
        worker: &mut Worker,
        frame: &[u8],
        why: Violation,
    ) -> Result<(), End> {
        let (link, outbound) = (self.link.clone(), &mut worker.clients.own(self.id).outbound);
        match link.and_then(|link| Some((link, Packet::salvage(frame)?))) {
            Some((_, Packet::PubAck(ack))) => Ok(outbound.on_puback(ack)?),
            Some((_, Packet::PubRec(ack))) => Ok(outbound.on_receipt(ack)?),
            Some((link, Packet::Publish(publish))) => {
                // It may have given one of them to another topic.
                self.aliases.clear();
                if !self.make_way(worker, &publish) {
                    return Ok(());
                }
                let detail = format!("{}; the payload here is the whole packet", why.detail);
                let why = Obstacle::new(RejectionReason::Malformed, detail, None);
                self.pass_over(&link, worker, &Publish { payload: frame, ..publish }, why)
            }
            _ => Err(why.into()),
        }
    }

    /// Returns whether the message is to be handled on this link.
    fn make_way(&self, worker: &mut Worker, publish: &Publish<'_>) -> bool {
        let Some(id) = publish.id else { return true };
        // It comes again after the one that found no room, which it must not overtake.
        if worker.clients.own(self.id).is_muted {
            return false;
        }
        // An upstream that has lost some of its state uses ids again without having released
        // them. Only DUP makes a resend (MQTT-3.3.1-1).
        if publish.qos == QoS::ExactlyOnce && !publish.dup {
            worker.forget(self.id, id, self.stored());
        }
        true
    }

    /// Acknowledges a message that is not published here, so that it does not block the rest. The
    /// upstream then forgets it, so it is set aside first, unless it has been here before.
    fn pass_over(
        &self,
        link: &Link,
        worker: &mut Worker,
        publish: &Publish<'_>,
        why: Obstacle,
    ) -> Result<(), End> {
        let Publish { qos, retain, topic, payload, .. } = *publish;
        let client = worker.clients.own(self.id);
        let Some((id, handle)) = publish.id.zip(self.stored()) else {
            link.on_dropped(topic, why, &mut client.outbound.drops);
            return Ok(());
        };
        match (client.inbound.admit(qos, id)?, why) {
            (Some(answer), Obstacle::Rejected(rejection)) => {
                link.on_set_aside(topic, &rejection);
                let now = worker.node.store.clock().now();
                let message = Message::new(Parts {
                    qos,
                    retain,
                    expires_at: publish.expiry_secs.map(|secs| now.after_secs(secs)),
                    topic: topic.as_bytes(),
                    publisher: &[],
                    properties: publish.properties.as_bytes(),
                    payload,
                });
                let packet_id = (qos == QoS::ExactlyOnce).then_some(id);
                worker.set_aside(
                    handle,
                    answer,
                    RejectedIncoming { message, rejection, packet_id },
                );
            }
            (Some(answer), _) => client.inbound.owe(answer),
            (None, _) => {}
        }
        worker.send_answers(self.id);
        Ok(())
    }

    /// Makes every check that could have [`Self::on_publish`] refuse the message for good.
    fn localize<'a>(
        &self,
        link: &Link,
        worker: &mut Worker,
        remote: &str,
        publish: &Publish<'a>,
        len: usize,
    ) -> Crossing<'a> {
        use RejectionReason::{InvalidTopic, Malformed, TooLarge};
        let checked =
            check_topic_text(remote).and_then(|()| publish.properties.check(publish.payload));
        let crossing = link.incoming(remote, publish.properties.clone());
        checked.map_err(|why| Obstacle::new(Malformed, why.detail, None))?;
        let (topic, properties) = crossing?;
        let limits = &worker.config.limits;
        if len > limits.max_packet_size as usize {
            let detail = format!("its {len} bytes exceed limits.max_packet_size");
            return Err(Obstacle::new(TooLarge, detail, Some(&topic)));
        }
        let invalid = |detail: &str| Obstacle::new(InvalidTopic, detail, Some(&topic));
        let (_, real) = split_delay(&topic).map_err(|why| invalid(why.detail))?;
        check_depth(real, limits.max_topic_depth).map_err(|why| invalid(why.detail))?;
        if !may_publish(worker.clients.own(self.id), real) {
            return Err(invalid("a bridge may not publish to this topic; change its local_prefix"));
        }
        Ok((topic, properties))
    }

    /// The progress that follows would take them off the queue as delivered.
    pub(super) fn report_set_aside(&self, worker: &mut Worker, handle: SessionHandle) {
        let rejected = worker.clients.own(self.id).outbound.take_set_aside();
        if !rejected.is_empty() {
            worker.request(Request::DeadLetterOutgoing(handle, rejected));
        }
    }
}
