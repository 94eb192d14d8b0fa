//! What the upstream's packets do.
//!
//! A client is disconnected over a message that this broker cannot take. An upstream would only send
//! it again, so the bridge acknowledges it and keeps it as a dead letter.

use keelmq_protocol::{Packet, Publish, QoS, Violation, check_topic_text};
use keelmq_storage::bridge::{RejectedIncoming, RejectionReason};
use keelmq_storage::message::{Message, Parts};

use super::client_tasks::ClientTasks;
use crate::connection::{
    Connection, Pause, Session, Wait, WaitingPublish, check_depth, split_delay,
};
use crate::end::End;
use crate::link::{Crossing, Link, Obstacle};
use crate::worker::Worker;

pub(super) fn on_frame(
    connection: &mut Connection,
    tasks: &mut ClientTasks,
    worker: &mut Worker,
    frame: &[u8],
) -> Result<Option<Pause>, End> {
    let (session, link, now) = (&connection.session, &*tasks.link, &worker.now);
    let outbound = &mut worker.clients.own(session.id).outbound;
    let (packet, flaw) = match Packet::decode(frame, session.version) {
        Ok(packet) => (packet, None),
        Err(why) => match Packet::salvage(frame) {
            Some(packet @ (Packet::PubAck(_) | Packet::PubRec(_) | Packet::Publish(_))) => {
                (packet, Some(why))
            }
            _ => return Err(why.into()),
        },
    };
    match (packet, flaw) {
        (Packet::Publish(publish), None) => {
            if let Some(waiting) = on_publish(connection, link, worker, publish, frame.len())? {
                return Ok(Some(Wait::Publish(waiting).into()));
            }
        }
        (Packet::Publish(publish), Some(why)) => {
            on_malformed(connection, link, worker, Publish { payload: frame, ..publish }, why)?;
        }
        (Packet::PubAck(ack), _) => outbound.on_puback(ack, now)?,
        (Packet::PubRec(ack), _) => outbound.on_upstream_pubrec(ack, now)?,
        (Packet::PubComp(ack), _) if tasks.take_pubcomp(ack.id) => {}
        (Packet::PubComp(ack), _) => outbound.on_pubcomp(ack.id, now)?,
        (Packet::PubRel(ack), _) => worker.release(session.id, ack.id, session.stored()),
        (other, _) => tasks.on_packet(other)?,
    }
    Ok(connection.backpressure(worker))
}

/// `len` is that of its frame.
fn on_publish(
    Connection { session, publisher, .. }: &mut Connection,
    link: &Link,
    worker: &mut Worker,
    publish: Publish<'_>,
    len: usize,
) -> Result<Option<Box<WaitingPublish>>, End> {
    let remote = publisher.aliases.resolve(&publish)?.to_owned();
    if !may_take(session, worker, &publish) {
        return Ok(None);
    }
    match localize(session, link, worker, &remote, &publish, len) {
        Ok((topic, properties)) => {
            let (topic, subscription_ids) = (&*topic, Default::default());
            let local = Publish { topic, alias: None, subscription_ids, properties, ..publish };
            publisher.publish(session, worker, &local)
        }
        Err(why) => {
            skip(session, link, worker, &Publish { topic: &remote, ..publish }, why).map(|()| None)
        }
    }
}

/// The payload of `publish` is the whole packet.
#[cold]
fn on_malformed(
    Connection { session, publisher, .. }: &mut Connection,
    link: &Link,
    worker: &mut Worker,
    publish: Publish<'_>,
    why: Violation,
) -> Result<(), End> {
    // The packet may have given one of the aliases to another topic.
    publisher.aliases.clear();
    if !may_take(session, worker, &publish) {
        return Ok(());
    }
    let detail = format!("{}; the payload here is the whole packet", why.detail);
    skip(session, link, worker, &publish, Obstacle::new(RejectionReason::Malformed, detail, None))
}

/// Whether the message is to be handled on this link. If so, its packet id is made free for it.
fn may_take(session: &Session, worker: &mut Worker, publish: &Publish<'_>) -> bool {
    let Some(id) = publish.id else { return true };
    // An earlier message has found no room. The upstream resends both on the next link, in order.
    let client = worker.clients.own(session.id);
    if client.has_found_no_room || client.withholds_acks {
        return false;
    }
    // An upstream that has lost some of its state uses ids again without having released them. Only
    // DUP marks a resend (MQTT-3.3.1-1).
    if let Some(handle) =
        session.stored().filter(|_| publish.qos == QoS::ExactlyOnce && !publish.dup)
    {
        worker.forget_packet_id(handle, id);
    }
    true
}

/// Makes every check for which the message would be refused for good, and gives its local topic.
fn localize<'a>(
    session: &Session,
    link: &Link,
    worker: &mut Worker,
    remote: &str,
    publish: &Publish<'a>,
    len: usize,
) -> Crossing<'a> {
    use RejectionReason::{InvalidTopic, Malformed, TooLarge};
    let checked = check_topic_text(remote).and_then(|()| publish.properties.check(publish.payload));
    let crossing = link.incoming(remote, publish.properties.clone());
    checked.map_err(|why| Obstacle::new(Malformed, why.detail, None))?;
    let (topic, properties) = crossing?;
    if len > worker.settings.max_packet_size as usize {
        let detail = format!("its {len} bytes exceed limits.max_packet_size");
        return Err(Obstacle::new(TooLarge, detail, Some(&topic)));
    }
    let invalid = |detail: &str| Obstacle::new(InvalidTopic, detail, Some(&topic));
    let (_, real) = split_delay(&topic).map_err(|why| invalid(why.detail))?;
    check_depth(real, worker.settings.max_topic_depth).map_err(|why| invalid(why.detail))?;
    if !worker.clients.own(session.id).may_publish(real) {
        return Err(invalid("a bridge may not publish to this topic; change its local_prefix"));
    }
    Ok((topic, properties))
}

/// Acknowledges a message that is not published here, so that it does not block the rest. The
/// upstream then forgets it, so it is first stored as a dead letter, unless it has been here before.
fn skip(
    session: &Session,
    link: &Link,
    worker: &mut Worker,
    publish: &Publish<'_>,
    why: Obstacle,
) -> Result<(), End> {
    let Publish { qos, retain, topic, payload, .. } = *publish;
    let (client, now) = (worker.clients.own(session.id), &worker.now);
    let Some((id, handle)) = publish.id.zip(session.stored()) else {
        link.on_dropped(topic, why, &mut client.outbound.drops, now);
        return Ok(());
    };
    match (client.inbound.admit(qos, id)?, why) {
        (Some(answer), Obstacle::Rejected(rejection)) => {
            link.on_dead_letter(topic, &rejection, now);
            let message = Message::new(Parts {
                qos,
                retain,
                expires_at: publish.expiry_secs.map(|secs| now.timestamp.after_secs(secs)),
                topic: topic.as_bytes(),
                publisher: &[],
                properties: publish.properties.as_bytes(),
                payload,
            });
            let packet_id = (qos == QoS::ExactlyOnce).then_some(id);
            worker.store_dead_letter(
                handle,
                answer,
                RejectedIncoming { message, rejection, packet_id },
            );
        }
        (Some(answer), _) => client.inbound.push_answer(answer),
        (None, _) => {}
    }
    worker.send_answers(session.id);
    Ok(())
}
