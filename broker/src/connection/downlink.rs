//! What an upstream's packets do, where that differs from a client's.

use keelmq_protocol::{Packet, Publish, QoS, Violation, check_topic_text};
use keelmq_storage::DropCause;

use super::input::check_depth;
use super::{End, Session};
use crate::bridge::Link;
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
        match localize(&link, worker, &remote, &publish, len) {
            Ok((topic, properties)) => {
                let (topic, subscription_ids) = (&*topic, Default::default());
                let local = Publish { topic, alias: None, subscription_ids, properties, ..publish };
                self.on_publish(worker, &local)
            }
            Err(cause) => self.pass_over(worker, &publish, cause),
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
                link.warn(publish.topic, why.detail);
                self.pass_over(worker, &publish, Some(DropCause::Refused))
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

    /// Acknowledges a message that is not taken, so that it does not block the rest.
    fn pass_over(
        &self,
        worker: &mut Worker,
        publish: &Publish<'_>,
        cause: Option<DropCause>,
    ) -> Result<(), End> {
        let client = worker.clients.own(self.id);
        cause.into_iter().for_each(|cause| client.outbound.drops.add(cause, 1));
        if let Some(id) = publish.id
            && let Some(answer) = client.inbound.admit(publish.qos, id)?
        {
            client.inbound.owe(answer);
        }
        worker.send_answers(self.id);
        Ok(())
    }
}

fn localize<'a>(
    link: &Link,
    worker: &Worker,
    remote: &str,
    publish: &Publish<'a>,
    len: usize,
) -> crate::bridge::Crossing<'a> {
    let limits = &worker.config.limits;
    check_topic_text(remote)
        .inspect_err(|why| link.warn(remote, why.detail))
        .or(Err(DropCause::Refused))?;
    let mut crossing = link.incoming(remote, publish.properties.clone());
    if len > limits.max_packet_size as usize {
        crossing = Err(Some(DropCause::TooLarge));
    }
    let (topic, properties) =
        crossing.inspect_err(|cause| cause.iter().for_each(|it| link.log_drop(remote, *it)))?;
    let checked = check_depth(&topic, limits.max_topic_depth)
        .and_then(|()| properties.check(publish.payload));
    checked.inspect_err(|why| link.warn(remote, why.detail)).or(Err(DropCause::Refused))?;
    Ok((topic, properties))
}
