//! A client that keeps to the standard: it resends what is unacknowledged, and remembers the
//! QoS 2 packet ids that it has received.

use std::collections::BTreeSet;
use std::rc::Rc;

use keelmq_protocol::{PacketId, QoS};
use keelmq_storage::ids::QueueKey;

use crate::Time;
use crate::arrival::{Arrival, Received};
use crate::backlogs::Reaction;
use crate::history::History;
use crate::label::{Draft, Label};
use crate::link::{Down, Socket, Up};

/// So few that a packet id which a shard wrongly remembers soon swallows a message.
const PACKET_IDS: u16 = 12;

#[derive(Default)]
pub struct Client {
    /// Its session never ends. Otherwise it ends with each connection.
    pub is_persistent: bool,
    pub line: Option<Line>,
    /// It reads nothing before this time.
    pub deaf_until: Time,
    /// Some jobs are too much for it.
    pub is_frail: bool,
    session: Option<QueueKey>,
    /// In the order of sending. The draft is given up at PUBREC.
    unacked: Vec<(PacketId, Option<Draft>)>,
    received: BTreeSet<PacketId>,
}

/// The client's end of a connection.
pub struct Line {
    pub node: usize,
    pub connection: usize,
    pub socket: Rc<Socket>,
    pub is_accepted: bool,
    pub subacks_owed: usize,
}

pub fn client_id(client: usize) -> String {
    format!("client-{client}")
}

impl Client {
    pub fn new(is_persistent: bool) -> Self {
        Self { is_persistent, ..Self::default() }
    }

    pub fn is_accepted(&self) -> bool {
        self.line.as_ref().is_some_and(|line| line.is_accepted)
    }

    /// Whether it is connected, and all that it has sent is answered.
    pub fn is_idle(&self) -> bool {
        let is_answered =
            |line: &Line| line.subacks_owed == 0 && line.socket.up.borrow().is_empty();
        self.is_accepted() && self.unacked.is_empty() && self.line.iter().all(is_answered)
    }

    pub fn send(&mut self, packet: Up) {
        if let Some(line) = self.line.as_mut().filter(|line| line.is_accepted) {
            line.subacks_owed += usize::from(matches!(packet, Up::Subscribe(..)));
            line.socket.up.borrow_mut().push_back(packet);
        }
    }

    pub fn publish(&mut self, draft: Draft) {
        let mut ids = (1..=PACKET_IDS).filter_map(PacketId::new);
        let free = ids.find(|id| self.unacked.iter().all(|(taken, _)| taken != id));
        let Some(packet_id) = free.filter(|_| self.is_accepted()) else { return };
        if draft.qos > QoS::AtMostOnce {
            self.unacked.push((packet_id, Some(draft.clone())));
        }
        self.send(Up::Publish(packet_id, draft));
    }

    /// Returns its node if it has something for that to read.
    pub fn read(&mut self, history: &mut History) -> Option<usize> {
        let line = self.line.as_ref().filter(|_| self.deaf_until <= history.now)?;
        let (node, socket) = (line.node, line.socket.clone());
        let packets = socket.down.take();
        let has_read = !packets.is_empty();
        packets.into_iter().for_each(|packet| self.on_packet(packet, history));
        (has_read && !socket.up.borrow().is_empty()).then_some(node)
    }

    fn on_packet(&mut self, packet: Down, history: &mut History) {
        let Some(line) = &mut self.line else { return };
        match packet {
            Down::ConnAck(session) => {
                line.is_accepted = true;
                history.connections[line.connection].is_known_to_client = true;
                self.resume(session);
            }
            Down::Done(packet_id) => self.unacked.retain(|(id, _)| *id != packet_id),
            Down::PubRec(packet_id) => {
                self.unacked.iter_mut().find(|(id, _)| *id == packet_id).unwrap().1 = None;
                self.send(Up::PubRel(packet_id));
            }
            Down::Publish { packet_id, dup, grant, message } => {
                let is_exact = grant.qos == QoS::ExactlyOnce;
                let mut received = Received { message, grant, dup, handed_over: false };
                match self.react(&received, history) {
                    Reaction::Accept => {
                        received.handed_over = !is_exact || self.received.insert(packet_id);
                        self.send(if is_exact { Up::PubRec } else { Up::Done }(packet_id));
                    }
                    Reaction::Refuse => {
                        history.refused.insert(Label::of(&received.message));
                        self.send(Up::Refuse(packet_id));
                    }
                    Reaction::Die => {
                        self.send(Up::Close { discard_will: false });
                        self.line = None;
                    }
                }
                self.note(packet_id, Some(received), history);
            }
            Down::PubRel(packet_id) => {
                self.received.remove(&packet_id);
                self.note(packet_id, None, history);
                self.send(Up::Done(packet_id));
            }
            Down::SubAck => line.subacks_owed -= 1,
            Down::Close => self.line = None,
        }
    }

    fn react(&self, received: &Received, history: &History) -> Reaction {
        let policy = history.policies.queues.first().filter(|_| received.is_shared());
        let Some(policy) = policy else { return Reaction::Accept };
        // At QoS 2 it would come back to the same member for ever.
        let may_die = self.is_frail && received.grant.qos == QoS::AtLeastOnce;
        match Label::of(&received.message).message % 29 {
            0 => Reaction::Refuse,
            1 if may_die && policy.max_deliveries.is_some() => Reaction::Die,
            _ => Reaction::Accept,
        }
    }

    fn resume(&mut self, session: Option<QueueKey>) {
        if session.is_none() || session != self.session {
            self.unacked.clear();
            self.received.clear();
        }
        self.session = session;
        for (id, draft) in self.unacked.clone() {
            self.send(draft.map_or(Up::PubRel(id), |draft| Up::Publish(id, draft)));
        }
    }

    fn note(&self, packet_id: PacketId, publish: Option<Received>, history: &mut History) {
        let session = self.session.expect("only a persistent session has a queue");
        history.arrive(Arrival { session, packet_id, publish });
    }
}
