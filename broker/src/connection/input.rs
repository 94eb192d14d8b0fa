//! What a connected client's packets do.

use foldhash::HashMap;
use keelmq_protocol::{
    Answer, DELAY_PREFIX, Disconnect, Packet, Publish, QoS, Reason, Version, Violation,
    check_topic_text, depth, frame_len,
};
use keelmq_storage::drops::DropCause;
use keelmq_storage::message::Parts;
use keelmq_storage::route::Delay;

use super::handshake::cap_expiry;
use super::{End, Errand, Session};
use crate::auth::{Access, is_reserved};
use crate::outbound::Publication;
use crate::stats::Counter;
use crate::worker::{Client, Incoming, Worker};

pub const TOO_DEEP: &str = "the topic has more levels than limits.max_topic_depth";

const FORBIDDEN_TOPIC: Violation =
    Violation::new(Reason::NotAuthorized, "the client may not publish to this topic");

const MALFORMED_DELAY: Violation = Violation::new(
    Reason::TopicNameInvalid,
    "a delayed topic is $delayed/SECONDS/TOPIC, with SECONDS from 0 to 4294967295",
);

/// The topics that the client has given aliases to.
pub struct Aliases {
    max: u16,
    topics: Option<Box<AliasedTopics>>,
}

#[derive(Default)]
struct AliasedTopics(HashMap<u16, Box<str>>);

/// Splits off the first packet, if all of it has arrived.
#[inline]
pub fn next_frame<'a>(input: &mut &'a [u8], max_size: usize) -> Result<Option<&'a [u8]>, End> {
    match frame_len(input)? {
        Some(len) if len > max_size => Err(End::too_large(len, max_size)),
        Some(len) => Ok(input.split_off(..len).inspect(|_| Counter::PacketsReceived.add(1))),
        None => Ok(None),
    }
}

impl Session {
    /// Handles the whole packets at the start of `input`, until one calls for an errand.
    pub(super) fn receive(
        &mut self,
        worker: &mut Worker,
        input: &mut &[u8],
    ) -> Result<Option<Errand>, End> {
        loop {
            let Some(frame) = next_frame(input, self.max_packet_size)? else { return Ok(None) };
            match Packet::decode(frame, self.version) {
                Err(why) => self.on_invalid(worker, frame, why)?,
                Ok(packet) if self.is_for_link(&packet) => {
                    self.on_link(worker, packet, frame.len())?;
                }
                Ok(Packet::Publish(ref publish)) => {
                    self.on_publish(worker, publish)?;
                    if let Some(pause) = self.charge(worker, frame.len()) {
                        return Ok(Some(pause));
                    }
                }
                Ok(Packet::PubRel(ack)) => worker.release(self.id, ack.id, self.stored()),
                Ok(Packet::PubAck(ack)) => {
                    worker.clients.own(self.id).outbound.on_puback(ack)?;
                    continue;
                }
                Ok(Packet::PubRec(ack)) => {
                    worker.clients.own(self.id).outbound.on_pubrec(ack)?;
                    continue;
                }
                Ok(Packet::PubComp(ack)) => {
                    worker.clients.own(self.id).outbound.on_pubcomp(ack.id)?;
                    continue;
                }
                Ok(packet) => match self.on_other(worker, packet)? {
                    None => continue,
                    errand => return Ok(errand),
                },
            }
            if worker.is_waiting_for_disk(self.id) {
                return Ok(Some(Errand::Disk));
            }
            if worker.has_had_its_turn() {
                return Ok(Some(Errand::Yield));
            }
        }
    }

    #[inline]
    pub(super) fn on_publish(
        &mut self,
        worker: &mut Worker,
        publish: &Publish<'_>,
    ) -> Result<(), End> {
        Counter::PublishesReceived.add(1);
        let Publish { qos, retain, payload, .. } = *publish;
        if !publish.subscription_ids.is_empty() {
            // MQTT-3.3.4-6
            return Err(Violation::protocol("a client's PUBLISH has a subscription id").into());
        }
        let claim = self.stored().zip(publish.id).filter(|_| qos == QoS::ExactlyOnce);
        let topic = self.aliases.resolve(publish)?;
        if let Some(claim) = claim.filter(|_| self.has_stale_ids && !publish.dup) {
            worker.forget_claim(self.id, claim);
        }
        let mut answer = None;
        if let Some(id) = publish.id {
            answer = worker.clients.own(self.id).inbound.admit(qos, id)?;
            if answer.is_none() {
                worker.send_answers(self.id);
                return Ok(());
            }
        }
        let (delay_secs, topic) = match split_delay(topic) {
            Ok(split) => split,
            Err(refusal) => return self.refuse(worker, answer, refusal),
        };
        if !may_publish(worker.clients.own(self.id), topic) {
            if !std::mem::replace(&mut self.was_denied, true) {
                tracing::warn!(
                    client = &*self.client_id,
                    topic,
                    "dropped a publish: not authorized"
                );
            }
            self.deny(worker, answer);
            return Ok(());
        }
        let publication = Publication::borrowing(Parts {
            qos,
            retain,
            expires_at: (publish.expiry_secs)
                .map(|secs| worker.node.store.clock().now().after_secs(secs)),
            topic: topic.as_bytes(),
            publisher: self.client_id.as_bytes(),
            properties: publish.properties.as_bytes(),
            payload,
        });
        let incoming = Incoming { from: self.id, topic, publication, answer, claim };
        let outcome = check_depth(topic, worker.config.limits.max_topic_depth)
            .and_then(|()| check_topic_text(topic))
            .and_then(|()| publish.properties.check(payload))
            .inspect_err(|why| warn_once(&mut self.was_invalid, &self.client_id, topic, why))
            .and_then(|()| match delay_secs {
                None => worker.publish(&incoming),
                Some(secs) => {
                    let due = worker.node.store.clock().latest().after_secs(secs);
                    let author = worker.clients.login(self.id).principal.clone();
                    worker.delay(&incoming, Delay { due, expiry_secs: publish.expiry_secs, author })
                }
            });
        outcome.or_else(|refusal| self.refuse(worker, answer, refusal))
    }

    /// Counts a publish against the rate limits.
    #[inline]
    fn charge(&mut self, worker: &Worker, bytes: usize) -> Option<Errand> {
        let limits = &worker.config.limits;
        limits.max_message_rate.or(limits.max_byte_rate)?;
        let until = self.throttle.get_or_insert_default().charge(bytes, limits)?;
        Some(Errand::Pause(until.into()))
    }

    /// As in Mosquitto, the connection stays, and an MQTT 3 client is acknowledged as usual.
    #[cold]
    fn deny(&self, worker: &mut Worker, answer: Option<Answer>) {
        worker.clients.count_drop(DropCause::NotAuthorized);
        let Some(answer) = answer else { return };
        let inbound = &mut worker.clients.own(self.id).inbound;
        let ticket = inbound.defer(answer, None);
        match self.version {
            Version::V5 => inbound.refuse(ticket, FORBIDDEN_TOPIC),
            Version::V31 | Version::V311 => inbound.settle(ticket),
        }
        worker.send_answers(self.id);
    }

    /// Only an MQTT 5 acknowledgement can say no. Any other refusal ends the connection.
    #[cold]
    fn refuse(
        &self,
        worker: &mut Worker,
        answer: Option<Answer>,
        refusal: Violation,
    ) -> Result<(), End> {
        let can_stay = self.version == Version::V5 || self.link.is_some();
        let answer = answer.filter(|_| can_stay).ok_or(refusal)?;
        tracing::debug!(client = &*self.client_id, "refused a publish: {refusal}");
        let inbound = &mut worker.clients.own(self.id).inbound;
        let ticket = inbound.defer(answer, None);
        inbound.refuse(ticket, refusal);
        worker.send_answers(self.id);
        Ok(())
    }

    fn on_other(&mut self, worker: &mut Worker, packet: Packet<'_>) -> Result<Option<Errand>, End> {
        let client = worker.clients.own(self.id);
        match packet {
            Packet::PingReq => {
                client.outbound.reply(&Packet::PingResp);
                // A client pings when it is idle.
                client.outbound.window.shrink();
                client.inbound.shrink();
            }
            Packet::Subscribe(packet) => return self.on_subscribe(packet).map(Some),
            Packet::Unsubscribe(packet) => return self.on_unsubscribe(packet).map(Some),
            Packet::Disconnect(packet) => return Err(self.on_disconnect(worker, packet)),
            Packet::Auth(packet) => self.on_auth(worker, &packet)?,
            // MQTT-3.1.0-2
            other => {
                let detail = format!("{} was not expected", other.name());
                return Err(End::dismissed(Reason::ProtocolError, detail));
            }
        }
        Ok(None)
    }

    fn on_disconnect(&self, worker: &Worker, packet: Disconnect<'_>) -> End {
        if packet.session_expiry_secs.is_some_and(|secs| secs > 0) && !self.may_outlive {
            let detail = "DISCONNECT sets a session expiry, though CONNECT had none";
            return Violation::protocol(detail).into();
        }
        let limits = &worker.config.limits;
        End::Goodbye {
            // MQTT-3.14.4-3
            discard_will: packet.reason == Reason::Success,
            expiry_secs: packet.session_expiry_secs.map(|secs| cap_expiry(secs, limits)),
        }
    }
}

/// An MQTT 5 client stays connected, and may send the same again and again.
#[cold]
fn warn_once(has_warned: &mut bool, client: &str, topic: &str, why: &Violation) {
    if !std::mem::replace(has_warned, true) {
        tracing::warn!(client, topic, detail = why.detail, "refused a publish");
    }
}

/// The seconds of `$delayed/SECONDS/TOPIC` if it is that, and the real topic.
#[inline]
pub(super) fn split_delay(topic: &str) -> Result<(Option<u32>, &str), Violation> {
    let Some(rest) = topic.strip_prefix(DELAY_PREFIX) else { return Ok((None, topic)) };
    // A sign cannot get through, since no topic holds a `+`.
    let split =
        rest.split_once('/').and_then(|(secs, topic)| Some((Some(secs.parse().ok()?), topic)));
    split
        .filter(|(_, topic)| !topic.is_empty() && !topic.starts_with(DELAY_PREFIX))
        .ok_or(MALFORMED_DELAY)
}

#[inline]
pub fn may_publish(client: &mut Client, topic: &str) -> bool {
    let rights = client.outbound.rights.as_mut();
    !is_reserved(topic) && rights.is_none_or(|rights| rights.allow(Access::Write, topic.as_bytes()))
}

#[inline]
pub fn check_depth(topic: &str, max_depth: usize) -> Result<(), Violation> {
    // A topic has at most one level more than it has bytes.
    if topic.len() >= max_depth && depth(topic) > max_depth {
        return Err(Violation::new(Reason::TopicNameInvalid, TOO_DEEP));
    }
    Ok(())
}

impl Aliases {
    pub fn new(max: u16) -> Self {
        Self { max, topics: None }
    }

    pub(super) fn clear(&mut self) {
        self.topics = None;
    }

    #[inline]
    pub(super) fn resolve<'a>(&'a mut self, publish: &Publish<'a>) -> Result<&'a str, Violation> {
        let Some(alias) = publish.alias else { return Ok(publish.topic) };
        if alias > self.max {
            let detail = "the topic alias is above limits.max_topic_aliases";
            return Err(Violation::new(Reason::TopicAliasInvalid, detail)); // MQTT-3.3.2-9
        }
        let topics = &mut self.topics.get_or_insert_default().0;
        if !publish.topic.is_empty() {
            topics.insert(alias, publish.topic.into());
        }
        let topic = topics.get(&alias).map(|topic| &**topic);
        topic.ok_or(Violation::protocol("the topic alias has not been given a topic"))
    }
}
