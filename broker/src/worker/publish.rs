//! The path of a publish: to its direct recipients, to the store, and back as an acknowledgement.

use keelmq_protocol::{Answer, AnswerKind, Grant, PacketId, QoS, Reason, Violation};
use keelmq_storage::bridge::RejectedIncoming;
use keelmq_storage::drops::DropCause;
use keelmq_storage::ids::{ConnectionId, SessionHandle};
use keelmq_storage::message::Message;
use keelmq_storage::request::{Publish, Receipt, Request};
use keelmq_storage::route::{Delay, Targets};

use super::clients::Held;
use super::{Address, Mail, Worker};
use crate::config::QueueOverflow;
use crate::outbound::Publication;
use crate::routes::Envelope;

/// A connection is not read from while the store has this much of its publishes to commit.
const MAX_STORING_BYTES: usize = 512 << 10;

/// Past this sum for a worker, each of its connections stores one publish at a time.
const MAX_WORKER_STORING_BYTES: usize = 16 << 20;

/// Nor is it read from while this many acknowledgements wait for their turn.
const MAX_OWED: usize = 4096;

/// A task that has made copies of this weight lets their recipients write before it goes on.
const MAX_BURST_BYTES: usize = 16 << 20;

const DISK_FULL: Violation = Violation::new(
    Reason::QuotaExceeded,
    "the broker's disk is too full to store the message (storage.min_free_space)",
);

const QUEUE_TOO_LARGE: Violation = Violation::new(
    Reason::QuotaExceeded,
    "the message is owed to a queue that takes most of the broker's disk; `keelmq status` names it",
);

const QUEUE_FULL: Violation = Violation::new(
    Reason::QuotaExceeded,
    "a subscriber's queue is full (limits.max_queue_size, limits.max_queue_messages)",
);

/// A valid PUBLISH from one of this worker's connections.
pub struct Incoming<'a> {
    pub from: ConnectionId,
    pub topic: &'a str,
    pub publication: Publication<'a>,
    /// `None` at QoS 0.
    pub answer: Option<Answer>,
    /// The packet id to store with it, if a persistent session publishes at QoS 2.
    pub claim: Option<(SessionHandle, PacketId)>,
}

impl Worker {
    /// An error is a refusal, after which nobody has the message.
    #[inline]
    pub fn publish(&mut self, incoming: &Incoming<'_>) -> Result<(), Violation> {
        let Incoming { from, topic, ref publication, answer, claim } = *incoming;
        let (qos, retain) = (publication.parts.qos, publication.parts.retain);
        let envelope = Envelope { topic, qos, retain, sender: Some(from) };
        if retain {
            return self.publish_retained(incoming, envelope);
        }
        let targets = self.node.routes.read().find(envelope, &mut self.recipients);
        self.clients.count_barred(&self.recipients);
        // With nothing to store, a message still follows those that are held through the store.
        let must_follow =
            answer.is_some() && self.may_hold() && self.clients.own(from).inbound.owed() > 0;
        if !targets.is_empty() || claim.is_some() || must_follow {
            self.store(incoming, targets)?;
        } else if let Some(mut answer) = answer {
            if self.recipients.list.is_empty() && answer.kind == AnswerKind::PubAck {
                answer.ack.reason = Reason::NoMatchingSubscribers;
            }
            self.clients.own(from).inbound.owe(answer);
            self.send_answers(from);
        }
        self.fan_out(publication);
        Ok(())
    }

    /// Stores a message that is to be published later. An error is a refusal.
    pub fn delay(&mut self, incoming: &Incoming<'_>, delay: Delay) -> Result<(), Violation> {
        self.recipients.list.clear();
        self.store(incoming, Targets { delay: Some(Box::new(delay)), ..Targets::default() })
    }

    /// Sends a message of the broker's own to those who are listening, and stores nothing.
    pub fn announce(&mut self, topic: &str, message: &Message) {
        let envelope = Envelope { topic, qos: QoS::AtMostOnce, retain: true, sender: None };
        self.node.routes.read().find(envelope, &mut self.recipients);
        self.fan_out(&Publication::of(message));
        self.end_turn();
    }

    /// Submits under the lock that a new subscription needs. So a subscriber that is not among
    /// the recipients reads the retained messages after this update. The copies for other workers
    /// are posted under it too, unless they are held, so that a page need not repeat them.
    fn publish_retained(
        &mut self,
        incoming: &Incoming<'_>,
        envelope: Envelope<'_>,
    ) -> Result<(), Violation> {
        let shared = self.node.routes.clone();
        let routes = shared.read();
        let targets = routes.find(envelope, &mut self.recipients);
        self.clients.count_barred(&self.recipients);
        self.store(incoming, targets)?;
        self.submit_requests();
        let elsewhere = self.recipients.list.extract_if(.., |(to, _)| to.worker() != self.index);
        let elsewhere = Vec::from_iter(elsewhere);
        self.send_to(&elsewhere, &incoming.publication);
        self.courier.post_early();
        drop(routes);
        self.fan_out(&incoming.publication);
        Ok(())
    }

    fn store(&mut self, incoming: &Incoming<'_>, mut targets: Targets) -> Result<(), Violation> {
        let Incoming { from, topic, ref publication, answer, claim } = *incoming;
        let takes_space =
            targets.queues() || (targets.retain && !publication.parts.payload.is_empty());
        if takes_space && self.node.store.is_low_on_space() {
            self.clients.count_drop(DropCause::DiskFull);
            // At QoS 0 nobody is told, so those who are listening still get the message.
            if answer.is_some() || targets.relays.is_empty() {
                return answer.map_or(Ok(()), |_| Err(DISK_FULL));
            }
            targets = Targets { relays: targets.relays, ..Targets::default() };
        }
        if let Some(closed) = &self.closed
            && closed.remove_from(&mut targets, topic, &publication.parts, &self.gate)
        {
            self.clients.count_drop(DropCause::DiskFull);
            if answer.is_some() {
                return Err(QUEUE_TOO_LARGE);
            }
        }
        let held = answer.and_then(|_| self.hold(publication));
        let receipt = self.await_outcome(from, answer, held, publication.weight());
        let message = publication.message().clone();
        self.request(Request::Publish(Publish { message, targets, claim, receipt }));
        Ok(())
    }

    /// Acknowledges a message that a bridge cannot publish, once it is among its dead letters.
    #[cold]
    pub fn set_aside(&mut self, handle: SessionHandle, answer: Answer, rejected: RejectedIncoming) {
        let from = handle.connection;
        if self.node.store.is_low_on_space() {
            let inbound = &mut self.clients.own(from).inbound;
            let ticket = inbound.defer(answer, None);
            inbound.refuse(ticket, DISK_FULL);
            return self.send_answers(from);
        }
        let weight = Publication::of(&rejected.message).weight();
        let receipt = self.await_outcome(from, Some(answer), None, weight);
        self.request(Request::DeadLetterIncoming(handle, rejected.into(), receipt));
    }

    /// Answers a PUBREL. `handle` is given if the packet id is stored.
    #[inline]
    pub fn release(&mut self, from: ConnectionId, id: PacketId, handle: Option<SessionHandle>) {
        let inbound = &mut self.clients.own(from).inbound;
        let answer = inbound.release(id);
        if let Some(handle) = handle.filter(|_| answer.ack.reason == Reason::Success) {
            let receipt = self.await_outcome(from, Some(answer), None, 0);
            self.request(Request::Complete(handle, id, receipt));
        } else {
            inbound.owe(answer);
            self.send_answers(from);
        }
    }

    /// Frees a packet id, if it is taken, without a PUBREL.
    #[cold]
    pub fn forget_claim(&mut self, from: ConnectionId, (handle, id): (SessionHandle, PacketId)) {
        if self.clients.own(from).inbound.release(id).ack.reason == Reason::Success {
            let receipt = self.await_outcome(from, None, None, 0);
            self.request(Request::Complete(handle, id, receipt));
        }
    }

    /// Frees a packet id as a PUBREL does, with no answer.
    pub fn forget(&mut self, from: ConnectionId, id: PacketId, handle: Option<SessionHandle>) {
        if let Some(handle) = handle.filter(|_| self.clients.own(from).inbound.forget(id)) {
            let receipt = self.await_outcome(from, None, None, 0);
            self.request(Request::Complete(handle, id, receipt));
        }
    }

    /// Whether a connection must wait for the store before it is read from again.
    #[inline]
    pub fn is_waiting_for_disk(&mut self, id: ConnectionId) -> bool {
        let is_busy = self.storing_bytes > MAX_WORKER_STORING_BYTES;
        let client = self.clients.own(id);
        client.storing_bytes > if is_busy { 0 } else { MAX_STORING_BYTES }
            || client.inbound.owed() > MAX_OWED
    }

    #[inline]
    pub fn has_had_its_turn(&self) -> bool {
        self.burst_bytes > MAX_BURST_BYTES
    }

    #[inline]
    pub(super) fn on_outcome(&mut self, receipt: Receipt, is_accepted: bool) {
        self.storing_bytes -= receipt.bytes as usize;
        self.stopwatch.stop(receipt);
        let Some(client) = self.clients.get(receipt.connection) else { return };
        client.storing_bytes -= receipt.bytes as usize;
        client.wake();
        match receipt.ticket {
            Some(ticket) if is_accepted => client.inbound.settle(ticket),
            Some(ticket) => client.inbound.refuse(ticket, QUEUE_FULL),
            None => return,
        }
        self.send_answers(receipt.connection);
    }

    /// Sends the acknowledgements whose turn has come, and the messages that were held for them.
    #[inline]
    pub fn send_answers(&mut self, id: ConnectionId) {
        loop {
            let client = self.clients.own(id);
            let Some((mut answer, held)) = client.inbound.poll_answer() else { return };
            if let Some(detail) = answer.ack.reason_string {
                if client.outbound.is_uplink() {
                    // An upstream would drop what is refused. Unanswered, it sends it again.
                    client.is_muted |= answer.ack.reason == Reason::QuotaExceeded;
                } else if !client.is_v5() {
                    client.is_muted = true;
                    client.dismiss(Violation::new(answer.ack.reason, detail));
                }
                // MQTT-3.1.2-29
                answer.ack.reason_string.take_if(|_| !client.wants_reason_strings);
            }
            if !client.is_muted {
                client.outbound.reply(&answer.packet());
            }
            if let Some(held) = held {
                self.send_to(&held.recipients, &Publication::of(&held.message));
            }
        }
    }

    #[inline]
    fn await_outcome(
        &mut self,
        connection: ConnectionId,
        answer: Option<Answer>,
        held: Option<Box<Held>>,
        bytes: usize,
    ) -> Receipt {
        self.storing_bytes += bytes;
        let client = self.clients.own(connection);
        client.storing_bytes += bytes;
        let ticket = answer.map(|answer| client.inbound.defer(answer, held));
        let receipt = Receipt { connection, ticket, bytes: bytes as u32 };
        self.stopwatch.start(receipt);
        receipt
    }

    /// Whether there are direct recipients for a message that the store could refuse.
    #[inline]
    fn may_hold(&self) -> bool {
        self.config.limits.queue_overflow == QueueOverflow::Reject
            && !self.recipients.list.is_empty()
    }

    #[inline]
    fn hold(&mut self, publication: &Publication<'_>) -> Option<Box<Held>> {
        self.may_hold().then(|| {
            let recipients = self.recipients.list.drain(..).collect();
            Box::new(Held { message: publication.message().clone(), recipients })
        })
    }

    #[inline]
    fn fan_out(&mut self, publication: &Publication<'_>) {
        let recipients = std::mem::take(&mut self.recipients.list);
        self.send_to(&recipients, publication);
        self.recipients.list = recipients;
    }

    #[inline]
    fn send_to(&mut self, recipients: &[(ConnectionId, Grant)], publication: &Publication<'_>) {
        let weight = publication.weight();
        self.burst_bytes = self.burst_bytes.saturating_add(weight.saturating_mul(recipients.len()));
        for (to, grant) in recipients {
            if to.worker() == self.index {
                self.clients.offer(*to, publication, grant);
            } else {
                let mail = Mail::Publish(*to, publication.message().clone(), grant.clone());
                self.courier.add(*to, mail, weight);
            }
        }
    }
}
