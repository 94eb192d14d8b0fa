//! What the clients did and saw during a run. The checkers know nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelmq_protocol::{PacketId, Terms};
use keelmq_storage::ids::QueueKey;
use keelmq_storage::message::Message;
use keelmq_storage::policy::Policies;
use keelmq_storage::session::Will;

use crate::Time;
use crate::arrival::{Arrival, DELAYED, Received};
use crate::label::Label;

/// Orders all that happens.
pub type Moment = u64;

#[derive(Clone, Default)]
pub struct History {
    pub now: Time,
    pub is_replicated: bool,
    pub policies: Arc<Policies>,
    last_moment: Moment,
    /// By connection id.
    pub connections: Vec<Connection>,
    pub publishes: Vec<Published>,
    /// When a resend of each of these messages was acknowledged without being stored again.
    repeats: BTreeMap<usize, Moment>,
    pub subscriptions: Vec<Subscribed>,
    pub arrivals: Vec<Arrival>,
    /// When each will first reached a queue's client, by connection.
    pub wills_seen: BTreeMap<usize, Moment>,
    /// When each delayed message first did, by index in the publishes.
    pub delayed_seen: BTreeMap<usize, Time>,
    /// The jobs that a member has answered with an error.
    pub refused: BTreeSet<Label>,
    /// The last is made when every client has drained its queue.
    pub audits: Vec<Audit>,
}

#[derive(Clone, Default)]
pub struct Connection {
    pub client: usize,
    pub will: Option<Will>,
    /// Its acceptance, or its CONNECT if its node had lost the lease by then.
    pub will_not_before: Moment,
    pub accepted: Option<Moment>,
    /// If not, its CONNECT may have taken effect after that of a later connection.
    pub is_known_to_client: bool,
    /// `None` unless it is persistent.
    pub session: Option<QueueKey>,
    pub resumed: bool,
    /// The first and the last moment at which its node held a lease and would have acted for it.
    pub live: Option<(Moment, Moment)>,
    /// The last moment at which it had taken its mail, and was not about to be closed.
    pub served_until: Moment,
    pub discards_will: bool,
    pub direct: Vec<Direct>,
}

/// A message that reached a connection without a queue.
#[derive(Clone)]
pub struct Direct {
    pub message: Message,
    /// It was sent because of a SUBSCRIBE.
    pub is_retained: bool,
}

/// One PUBLISH packet from a client.
#[derive(Clone)]
pub struct Published {
    pub message: Message,
    /// When it was read, and how long it is to wait from then.
    pub delay: Option<(Time, Time)>,
    /// It came after a takeover of its connection, so it must have no effect.
    pub void: bool,
    pub submitted: Moment,
    pub acked: Option<Moment>,
}

/// A SUBSCRIBE, or an UNSUBSCRIBE if there are no terms.
#[derive(Clone)]
pub struct Subscribed {
    pub connection: usize,
    pub filter: Box<str>,
    pub terms: Option<Terms>,
    pub submitted: Moment,
    pub acked: Option<Moment>,
}

#[derive(Clone)]
pub struct Audit {
    pub retained: Vec<Message>,
}

impl History {
    pub fn moment(&mut self) -> Moment {
        self.last_moment += 1;
        self.last_moment
    }

    pub fn accept(&mut self, id: usize, session: Option<QueueKey>, resumed: bool) {
        let at = self.moment();
        let connection = &mut self.connections[id];
        (connection.accepted, connection.session, connection.resumed) =
            (Some(at), session, resumed);
    }

    pub fn note_live(&mut self, id: usize, at: Moment) {
        self.connections[id].live.get_or_insert((at, at)).1 = at;
    }

    pub fn acknowledge(&mut self, copy: usize) {
        self.publishes[copy].acked = Some(self.moment());
    }

    /// For a QoS 2 resend whose packet id is stored. Which copy stored it is unknown.
    pub fn acknowledge_repeat(&mut self, message: usize, is_answered: bool) {
        let at = self.moment();
        self.repeats.extend(is_answered.then_some((message, at)));
    }

    pub fn arrive(&mut self, arrival: Arrival) {
        let label = arrival.publish.as_ref().map(|received| Label::of(&received.message));
        if let Some(label) = label.filter(|label| label.is_will()) {
            let at = self.moment();
            self.wills_seen.entry(label.connection).or_insert(at);
        }
        let is_delayed = arrival.publish.iter().any(|it| it.message.topic() == DELAYED);
        if let Some(label) = label.filter(|_| is_delayed) {
            self.delayed_seen.entry(label.copy).or_insert(self.now);
        }
        self.arrivals.push(arrival);
    }

    /// Every PUBLISH that reached a client, with its session and packet id.
    pub fn received(&self) -> impl Iterator<Item = (QueueKey, PacketId, &Received)> {
        let arrivals = self.arrivals.iter();
        arrivals.filter_map(|it| Some((it.session, it.packet_id, it.publish.as_ref()?)))
    }

    /// Each message that was acknowledged: its first copy, and when that or another was.
    pub fn acknowledged(&self) -> Vec<(&Published, Moment)> {
        let mut messages = BTreeMap::new();
        for publish in self.publishes.iter().filter(|publish| !publish.void) {
            let id = Label::of(&publish.message).message;
            let (_, acked) =
                messages.entry(id).or_insert((publish, self.repeats.get(&id).copied()));
            *acked = acked.or(publish.acked);
        }
        messages.into_values().filter_map(|(first, acked)| Some((first, acked?))).collect()
    }

    /// Whether its client has been accepted on a later connection.
    pub fn has_ended(&self, connection: &Connection) -> bool {
        let mut same = self.connections.iter().filter(|other| other.client == connection.client);
        same.any(|other| other.is_known_to_client && other.accepted > connection.accepted)
    }

    /// Whether `label` is the will of a connection that has no known place among its client's.
    pub fn is_stray(&self, label: Label) -> bool {
        label.is_will() && !self.connections[label.connection].is_known_to_client
    }
}
