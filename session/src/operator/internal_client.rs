//! A client without a stream or a session, through which the admin API publishes and subscribes.
//!
//! It takes the path of any clean client, so it gets the same guarantees and the same bounds.

use std::task::{Context, Poll};

use keelmq_protocol::{
    Filter, MAX_PACKET_SIZE, Packet, PacketId, QoS, Reason, SubscriptionOptions, Terms, Version,
    Violation, frame_len,
};
use keelmq_storage::identity::{Identity, Principal};
use keelmq_storage::ids::ConnectionId;
use keelmq_storage::message::Message;

use crate::access::Rights;
use crate::outbound::Outbound;
use crate::routes::Subscriber;
use crate::statistics::Counter;
use crate::wire::Encoder;
use crate::worker::{Announcement, Client, Incoming, Kind, Worker};

/// What arrives while this much waits to be taken is dropped.
const MAX_BUFFER_BYTES: usize = 1 << 20;

const UNAVAILABLE: Violation =
    Violation::new(Reason::ServerUnavailable, "this node is not serving clients");

/// It must be ended with [`Self::leave`].
pub struct InternalClient {
    id: ConnectionId,
    pattern: Option<String>,
    announcement: Option<Announcement>,
    /// Why the last of its publishes was not taken.
    refusal: Option<Violation>,
}

/// What has come for the subscription.
pub struct Received {
    /// MQTT 5 PUBLISH packets.
    bytes: Vec<u8>,
    /// The messages that came after them and found no room.
    pub dropped: u64,
}

/// Why messages were not published.
pub enum PublishError {
    /// One was refused, and reached nobody.
    Refused(String),
    /// They may or may not be stored.
    Unknown(Violation),
}

impl InternalClient {
    pub fn new(worker: &mut Worker) -> Self {
        // Its outbound is never opened, so it is neither counted nor listed as a session.
        let encoder = Encoder::new(Version::V5, MAX_PACKET_SIZE, 0);
        let mut outbound = Outbound::new(encoder, 1, MAX_BUFFER_BYTES);
        outbound.rights = Some(Rights::unlimited());
        let principal = Principal { client_id: "".into(), identity: Identity::default() };
        let id = worker.clients.insert(principal, Kind::Internal, outbound, &worker.now);
        Self { id, pattern: None, announcement: None, refusal: None }
    }

    /// Publishes until one is refused. [`Self::poll_published`] gives the outcome.
    pub fn publish(
        &mut self,
        worker: &mut Worker,
        messages: &[Message],
    ) -> Result<(), PublishError> {
        check_service(worker).map_err(PublishError::Unknown)?;
        self.refusal = messages.iter().try_for_each(|it| self.publish_one(worker, it)).err();
        worker.end_turn();
        Ok(())
    }

    /// Ready once a PUBACK would be due for each message, whatever its QoS.
    pub fn poll_published(
        &mut self,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), PublishError>> {
        let client = worker.clients.own(self.id);
        if client.inbound.pending_answers() > 0 {
            client.park(cx.waker());
            return Poll::Pending;
        }
        if let Some(why) = client.close_reason {
            return Poll::Ready(Err(PublishError::Unknown(why)));
        }
        let acks = Received::take(client);
        let refusal = acks.packets().find_map(|packet| match packet {
            Packet::PubAck(ack) if ack.reason.is_error() => ack.reason_string,
            _ => None,
        });
        let refusal = refusal.or(self.refusal.map(|why| why.detail));
        Poll::Ready(refusal.map_or(Ok(()), |why| Err(PublishError::Refused(why.into()))))
    }

    /// Subscribes at QoS 0. [`Self::poll_subscribed`] says when that holds on every node.
    pub fn subscribe(&mut self, worker: &mut Worker, pattern: String) -> Result<(), Violation> {
        check_service(worker)?;
        self.pattern = Some(pattern);
        let options = SubscriptionOptions { retain_as_published: true, ..Default::default() };
        self.announcement = self.route(worker, Some(Terms { options, ..Terms::default() }));
        Ok(())
    }

    pub fn poll_subscribed(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Violation>> {
        let announced = self.announcement.as_mut().map(|it| it.poll(cx).map_err(|_| UNAVAILABLE));
        announced.unwrap_or(Poll::Ready(Err(UNAVAILABLE)))
    }

    /// Ready with messages, or with the reason why no more will come.
    pub fn poll_received(
        &self,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Received, Violation>> {
        let client = worker.clients.own(self.id);
        if let Some(why) = client.close_reason {
            return Poll::Ready(Err(why));
        }
        if client.outbound.encoder.buffer.is_empty() {
            client.park(cx.waker());
            return Poll::Pending;
        }
        Poll::Ready(Ok(Received::take(client)))
    }

    pub fn leave(&self, worker: &mut Worker) {
        self.route(worker, None);
        worker.clients.remove(self.id);
    }

    fn publish_one(&self, worker: &mut Worker, message: &Message) -> Result<(), Violation> {
        Counter::PublishesReceived.add(1);
        let answer = worker.clients.own(self.id).inbound.admit(QoS::AtLeastOnce, PacketId::MIN)?;
        worker.publish(&Incoming::of(self.id, message, answer, None))
    }

    fn route(&self, worker: &mut Worker, terms: Option<Terms>) -> Option<Announcement> {
        let filter = Filter { group: None, pattern: self.pattern.as_ref()? };
        let subscriber = Subscriber { node: None, connection: self.id, session: None };
        let who = &worker.clients.own(self.id).principal;
        worker.shared.routes.write().set(filter, subscriber, who, terms);
        Some(worker.announce_routes())
    }
}

impl Received {
    pub fn packets(&self) -> impl Iterator<Item = Packet<'_>> {
        let mut bytes = &self.bytes[..];
        std::iter::from_fn(move || {
            let len = frame_len(bytes).ok()??;
            Packet::decode(bytes.split_off(..len)?, Version::V5).ok()
        })
    }

    /// Takes up to `count` messages. The count of drops goes with the last of all.
    pub fn split_off_first(&mut self, count: usize) -> Option<Self> {
        let next = |end| frame_len(&self.bytes[end..]).ok().flatten().map_or(end, |len| end + len);
        let end = (0..count).fold(0, |end, _| next(end));
        let bytes = Vec::from_iter(self.bytes.drain(..end));
        let dropped = if self.bytes.is_empty() { std::mem::take(&mut self.dropped) } else { 0 };
        (end > 0).then_some(Self { bytes, dropped })
    }

    fn take(Client { outbound, .. }: &mut Client) -> Self {
        let bytes = outbound.encoder.buffer.take_bytes();
        Self { bytes, dropped: std::mem::take(&mut outbound.drops).total() }
    }
}

fn check_service(worker: &Worker) -> Result<(), Violation> {
    (!worker.is_stopping && worker.is_leased()).then_some(()).ok_or(UNAVAILABLE)
}
