//! A client that keeps to the standard: it resends what is unacknowledged, and remembers the
//! QoS 2 packet ids that it has received.

use std::collections::BTreeSet;

use keelmq_protocol::{PacketId, QoS};
use keelmq_storage::ids::QueueKey;
use keelmq_storage::session::Connect;

use crate::history::{Arrival, Received};
use crate::label::Draft;
use crate::link::{Context, Down, Link, Up};

/// So few that a packet id which the engine wrongly remembers soon swallows a message.
pub const PACKET_IDS: u16 = 12;

#[derive(Default)]
pub struct Client {
    pub expiry_secs: u32,
    pub link: Option<Link>,
    /// The connection that it has left, which the broker may still be running.
    pub old_link: Option<Link>,
    is_accepted: bool,
    session: Option<QueueKey>,
    /// In the order of sending. The draft is given up at PUBREC.
    unacked: Vec<(PacketId, Option<Draft>)>,
    received: BTreeSet<PacketId>,
}

pub fn client_id(client: usize) -> String {
    format!("client-{client}")
}

impl Client {
    pub fn new(expiry_secs: u32) -> Self {
        Self { expiry_secs, ..Self::default() }
    }

    pub fn connect(&mut self, index: usize, connect: Connect, cx: &mut Context) {
        self.leave(cx);
        self.link = Some(Link::open(index, connect, cx));
    }

    /// Abandons the connection without a word. Its packets may still reach the broker.
    pub fn leave(&mut self, cx: &mut Context) {
        self.is_accepted = false;
        if let Some(mut link) = self.link.take() {
            link.supersede(cx);
            self.old_link = Some(link);
        }
    }

    pub fn send(&mut self, packet: Up) {
        if let Some(link) = self.link.as_mut().filter(|_| self.is_accepted) {
            link.up.push_back(packet);
        }
    }

    pub fn publish(&mut self, draft: Draft) {
        let mut ids = (1..=PACKET_IDS).filter_map(PacketId::new);
        let free = ids.find(|id| self.unacked.iter().all(|(taken, _)| taken != id));
        let Some(packet_id) = free.filter(|_| self.is_accepted) else { return };
        if draft.qos > QoS::AtMostOnce {
            self.unacked.push((packet_id, Some(draft.clone())));
        }
        self.send(Up::Publish(packet_id, draft));
    }

    /// Reads up to `budget` packets.
    pub fn read(&mut self, budget: usize, cx: &mut Context) {
        for _ in 0..budget {
            let Some(packet) = self.link.as_mut().and_then(|link| link.down.pop_front()) else {
                return;
            };
            self.on_packet(packet, cx);
        }
    }

    fn on_packet(&mut self, packet: Down, cx: &mut Context) {
        match packet {
            Down::ConnAck(session) => self.resume(session),
            Down::Done(packet_id) => self.unacked.retain(|(id, _)| *id != packet_id),
            Down::PubRec(packet_id) => {
                self.unacked.iter_mut().find(|(id, _)| *id == packet_id).unwrap().1 = None;
                self.send(Up::PubRel(packet_id));
            }
            Down::Publish { packet_id, dup, grant, message } => {
                let is_exact = grant.qos == QoS::ExactlyOnce;
                let handed_over = !is_exact || self.received.insert(packet_id);
                self.note(packet_id, Some(Received { message, grant, dup, handed_over }), cx);
                self.send(if is_exact { Up::PubRec(packet_id) } else { Up::Done(packet_id) });
            }
            Down::PubRel(packet_id) => {
                self.received.remove(&packet_id);
                self.note(packet_id, None, cx);
                self.send(Up::Done(packet_id));
            }
        }
    }

    fn resume(&mut self, session: Option<QueueKey>) {
        if session.is_none() || session != self.session {
            self.unacked.clear();
            self.received.clear();
        }
        (self.session, self.is_accepted) = (session, true);
        for (id, draft) in self.unacked.clone() {
            self.send(draft.map_or(Up::PubRel(id), |draft| Up::Publish(id, draft)));
        }
    }

    fn note(&self, packet_id: PacketId, publish: Option<Received>, cx: &mut Context) {
        let session = self.session.expect("only a persistent session has a queue");
        cx.history.arrivals.push(Arrival { session, packet_id, publish });
    }
}
