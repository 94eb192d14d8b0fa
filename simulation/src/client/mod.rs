//! An MQTT 5 client that keeps to the standard: it resends what is unacknowledged, and remembers the
//! QoS 2 packet ids that it has received.

mod link;
mod unacked;

use std::collections::BTreeSet;
use std::num::NonZero;

use keelmq_protocol::{
    Ack, ConnAck, Connect, Disconnect, Packet, PacketId, Publish, QoS, Reason, Subscribe,
    SubscriptionOptions, Terms, Unsubscribe, Version, Will,
};

pub use self::link::Link;
use self::unacked::Unacked;
use crate::history::{
    Arrival, Connection, Draft, History, Label, Received, SessionKey, Update, Way,
};
use crate::socket::Socket;
use crate::time::Time;
use crate::topics::subscription_id;

/// So few that a packet id which a shard wrongly remembers soon swallows a message.
pub const PACKET_IDS: u16 = 12;

/// The packet id of every SUBSCRIBE and UNSUBSCRIBE. The broker answers those in order.
const SUBSCRIBE_ID: u16 = u16::MAX;

pub const PASSWORD: &[u8] = b"secret";

#[derive(Default)]
pub struct Client {
    /// Its Session Expiry Interval. With 0 it connects with Clean Start.
    pub expiry_secs: u32,
    /// Whether it uses the broker at the far end of the bridge.
    pub is_upstream: bool,
    /// It reads nothing before this time.
    pub deaf_until: Time,
    /// Some jobs make it hang up.
    pub is_frail: bool,
    pub link: Option<Link>,
    /// Connections that it no longer uses, and that the broker has yet to close.
    abandoned: Vec<Link>,
    session: Option<SessionKey>,
    /// In the order of sending.
    unacked: Vec<Unacked>,
    received: BTreeSet<PacketId>,
}

/// What a CONNECT has beyond the client's habits.
#[derive(Clone, Default)]
pub struct ConnectOptions {
    pub will: Option<Draft>,
    /// Overrides the Session Expiry Interval, and sets Clean Start.
    pub clean_start_with_expiry: Option<u32>,
    /// Its Receive Maximum. The default is the broker's limit.
    pub window: Option<u16>,
    pub intrusion: Option<Intrusion>,
}

/// Someone else tries to connect with the client's id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intrusion {
    WrongPassword,
    OtherUser,
}

pub fn client_id(client: usize) -> String {
    format!("client-{client}")
}

impl Client {
    pub fn new(expiry_secs: u32) -> Self {
        Self { expiry_secs, ..Self::default() }
    }

    pub fn is_accepted(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.is_accepted)
    }

    /// Whether it is connected, and all that it has sent is answered.
    pub fn is_idle(&self) -> bool {
        let is_answered =
            |it: &Link| it.subscribes.is_empty() && it.pings.is_empty() && it.socket.is_flushed();
        self.is_accepted() && self.unacked.is_empty() && self.link.iter().all(is_answered)
    }

    /// Its previous connection is left open, without a word. `index` is the client's own.
    pub fn connect(
        &mut self,
        index: usize,
        (node, socket): (usize, Socket),
        options: ConnectOptions,
        history: &mut History,
    ) {
        let ConnectOptions { will, clean_start_with_expiry, window, intrusion } = options;
        let (connection, opened) = (history.connections.len(), history.moment());
        let expiry_secs = clean_start_with_expiry.unwrap_or(self.expiry_secs);
        let clean_start = clean_start_with_expiry.is_some() || expiry_secs == 0;
        let (pings, subscribes, input) = Default::default();
        let link = Link { node, connection, is_accepted: false, socket, input, pings, subscribes };
        let (id, payload) = (client_id(index), will.as_ref().map(Draft::payload));
        link.send(Packet::Connect(Box::new(Connect {
            version: Version::V5,
            clean_start,
            keep_alive_secs: 0,
            client_id: &id,
            will: will.as_ref().zip(payload.as_deref()).map(|(will, payload)| Will {
                topic: &will.topic,
                payload,
                qos: will.qos,
                retain: will.retain,
                delay_secs: will.delay_secs.unwrap_or(0),
                expiry_secs: will.expiry_secs,
                properties: Label::will(connection).to_properties(),
            }),
            username: Some(if intrusion == Some(Intrusion::OtherUser) { "other" } else { &id }),
            password: Some(if intrusion == Some(Intrusion::WrongPassword) {
                b"?"
            } else {
                PASSWORD
            }),
            session_expiry_secs: Some(expiry_secs),
            receive_maximum: window,
            ..Connect::default()
        })));
        history.connections.push(Connection {
            client: index,
            node,
            is_upstream: self.is_upstream,
            is_intruder: intrusion.is_some(),
            clean_start,
            expiry_secs,
            will,
            opened,
            ..Connection::default()
        });
        self.abandoned.extend(if intrusion.is_some() {
            Some(link)
        } else {
            self.link.replace(link)
        });
    }

    /// Sends a DISCONNECT if it discards the will, and otherwise hangs up.
    pub fn disconnect(&mut self, discard_will: bool, history: &mut History) {
        if let Some(link) = self.link.take().filter(|link| discard_will && link.is_accepted) {
            history.connections[link.connection].discards_will = true;
            link.send(Packet::Disconnect(Disconnect::default()));
            // It reads on, to learn whether the broker had closed the connection first.
            self.abandoned.push(Link { is_accepted: false, ..link });
        }
    }

    /// Closes the connections that it has stopped using.
    pub fn close_abandoned(&mut self) {
        self.abandoned.clear();
    }

    /// `None` unsubscribes.
    pub fn subscribe(
        &mut self,
        filter: &str,
        options: Option<SubscriptionOptions>,
        history: &mut History,
    ) {
        let Some(link) = self.link.as_mut().filter(|link| link.is_accepted) else { return };
        let (id, subscription_id) = (PacketId::new(SUBSCRIBE_ID).unwrap(), subscription_id(filter));
        link.send(match options {
            Some(options) => Packet::Subscribe(Subscribe {
                id,
                subscription_id,
                filters: vec![(filter, options)],
            }),
            None => Packet::Unsubscribe(Unsubscribe { id, filters: vec![filter] }),
        });
        let id = subscription_id.and_then(NonZero::new);
        let value = options.map(|options| Terms { options, id, ..Terms::default() });
        let (connection, key, sent) = (link.connection, filter.into(), history.moment());
        link.subscribes.push_back(history.subscriptions.len());
        history.subscriptions.push(Update { connection, key, value, sent, acked: None });
    }

    /// Does nothing unless it is connected and has a free packet id.
    pub fn publish(&mut self, draft: Draft, history: &mut History) {
        let mut ids = (1..=PACKET_IDS).filter_map(PacketId::new);
        let free = ids.find(|id| self.unacked.iter().all(|it| it.packet_id != *id));
        let Some((packet_id, link)) = free.zip(self.link.as_ref().filter(|it| it.is_accepted))
        else {
            return;
        };
        let is_acknowledged = draft.qos > QoS::AtMostOnce;
        let mut unacked = Unacked::new(packet_id, Some(draft));
        unacked.send(link, false, history);
        self.unacked.extend(is_acknowledged.then_some(unacked));
    }

    /// Sends a PUBREL for each packet id, as if it had a QoS 2 message open under each.
    pub fn release_all_packet_ids(&mut self, history: &mut History) {
        let Some(link) = self.link.as_ref().filter(|link| link.is_accepted) else { return };
        for packet_id in (1..=PACKET_IDS).filter_map(PacketId::new) {
            let unacked = Unacked::new(packet_id, None);
            self.unacked.push_mut(unacked).send(link, false, history);
        }
    }

    /// The answer proves that the broker has served the connection after this moment.
    pub fn ping(&mut self, history: &mut History) {
        self.link.iter_mut().for_each(|link| link.ping(history));
    }

    /// Pings on this connection, if it is one of the client's and still open.
    pub fn ping_on(&mut self, connection: usize, history: &mut History) {
        let links = self.link.iter_mut().chain(&mut self.abandoned);
        links.filter(|link| link.connection == connection).for_each(|link| link.ping(history));
    }

    /// Handles all that has arrived.
    pub fn read(&mut self, history: &mut History) {
        if history.now < self.deaf_until {
            return;
        }
        self.abandoned.retain_mut(|link| link.read_abandoned(history));
        let Some(link) = &mut self.link else { return };
        let is_open = link.socket.receive(&mut link.input);
        let input = std::mem::take(&mut link.input);
        let mut rest = &input[..];
        while let Some(packet) = self.link.as_ref().and_then(|link| link.next_packet(&mut rest)) {
            self.on_packet(packet, history);
        }
        self.link.take_if(|_| !is_open);
        self.link.iter_mut().for_each(|link| link.input = rest.into());
    }

    fn on_packet(&mut self, packet: Packet<'_>, history: &mut History) {
        let Some(link) = &mut self.link else { return };
        match packet {
            Packet::ConnAck(connack) => self.on_connack(&connack, history),
            Packet::Publish(publish) => self.on_publish(&publish, history),
            Packet::PubAck(ack) | Packet::PubRec(ack) | Packet::PubComp(ack) => {
                let at = self.unacked.iter().position(|it| it.packet_id == ack.id);
                let at = at.expect("the broker answers a packet id that is not in use");
                if self.unacked[at].on_answer(ack, link, history) {
                    self.unacked.remove(at);
                }
            }
            Packet::PubRel(ack) => {
                self.received.remove(&ack.id);
                link.send(Packet::PubComp(Ack::new(ack.id)));
                let arrival = |session| Arrival { session, packet_id: ack.id, publish: None };
                history.arrivals.extend(self.session.map(arrival));
            }
            Packet::SubAck(_) | Packet::UnsubAck(_) => {
                let index = link.subscribes.pop_front().expect("it has subscribed");
                let is_refused = matches!(packet, Packet::SubAck(it) if it.reasons[0].is_error());
                history.subscriptions[index].acked = (!is_refused).then(|| history.moment());
            }
            Packet::PingResp => link.on_pingresp(history),
            Packet::Disconnect(Disconnect { reason, reason_string, .. }) => {
                let is_fault = matches!(reason, Reason::ProtocolError | Reason::MalformedPacket);
                assert!(!is_fault, "the broker blames a sound client: {reason_string:?}");
                history.connections[link.connection].close_reason = Some(reason);
                self.link = None;
            }
            other => panic!("a broker has sent {}", other.name()),
        }
    }

    fn on_connack(&mut self, connack: &ConnAck<'_>, history: &mut History) {
        let Some(link) = self.link.as_mut().filter(|_| !connack.reason.is_error()) else {
            return self.link = None;
        };
        let at = history.moment();
        let connection = &mut history.connections[link.connection];
        (link.is_accepted, connection.accepted, connection.alive) =
            (true, Some(at), connection.opened);
        let resumed = connection.granted.as_ref().map(|grant| grant.resumed);
        assert_eq!(Some(connack.session_present), resumed, "the CONNACK differs from the store");
        // A CONNECT whose CONNACK was lost may have made a new session, which this one calls present.
        let session = connection.session();
        if session.is_none() || session != self.session {
            self.unacked.clear();
            self.received.clear();
        }
        self.session = session;
        self.unacked.iter_mut().for_each(|unacked| unacked.send(link, true, history));
        // If the broker still answers on an older connection, two have had the client id at once.
        self.abandoned.iter_mut().for_each(|old| old.ping(history));
    }

    fn on_publish(&mut self, publish: &Publish<'_>, history: &mut History) {
        let (Some(link), mut received) = (&self.link, Received::of(publish)) else { return };
        let connection = link.connection;
        history.note_seen(&received);
        if let Some(id) = publish.id {
            let is_exact = publish.qos == QoS::ExactlyOnce;
            let answer = if is_exact { Packet::PubRec } else { Packet::PubAck };
            received.is_handed_over = false;
            match self.react(&received, history) {
                Reaction::Accept => {
                    received.is_handed_over = !is_exact || self.received.insert(id);
                    link.send(answer(Ack::new(id)));
                }
                Reaction::Refuse => {
                    history.refused_jobs.insert(received.label);
                    link.send(answer(Ack { reason: Reason::UnspecifiedError, ..Ack::new(id) }));
                }
                Reaction::HangUp => self.link = None,
            }
        }
        match self.session.zip(publish.id) {
            Some((session, packet_id)) => {
                history.arrivals.push(Arrival { session, packet_id, publish: Some(received) });
            }
            None => history.connections[connection].direct.push(received),
        }
    }

    fn react(&self, received: &Received, history: &History) -> Reaction {
        let policy = history.layout.policies.queues.first().filter(|_| received.way() == Way::Job);
        let Some(policy) = policy else { return Reaction::Accept };
        // At QoS 2 the job would come back to the same member for ever.
        let may_hang_up = self.is_frail && received.qos == QoS::AtLeastOnce;
        match received.label.message % 29 {
            0 => Reaction::Refuse,
            1 if may_hang_up && policy.max_deliveries.is_some() => Reaction::HangUp,
            _ => Reaction::Accept,
        }
    }
}

/// What a client does with a message.
enum Reaction {
    Accept,
    Refuse,
    HangUp,
}
