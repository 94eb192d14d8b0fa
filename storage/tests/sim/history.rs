//! What the clients did and saw during a run. The checkers know nothing else.

use std::collections::BTreeMap;

use keelmq_protocol::{PacketId, Terms};
use keelmq_storage::admin::{SessionReport, Totals};
use keelmq_storage::disk::Family;
use keelmq_storage::ids::QueueKey;
use keelmq_storage::message::Message;
use keelmq_storage::policy::Quota;
use keelmq_storage::session::Will;
use keelmq_storage::time::Timestamp;

pub use crate::arrival::{Arrival, Received, SHARED};

/// Orders all that happens. It indexes [`History::times`].
pub type Moment = usize;

#[derive(Clone, Default)]
pub struct History {
    pub quota: Quota,
    /// The broker's time, which a restart can set back to its last commit.
    pub times: Vec<Timestamp>,
    /// By connection id.
    pub connections: Vec<Connection>,
    pub publishes: Vec<Published>,
    /// `None` is an UNSUBSCRIBE.
    pub subscriptions: Vec<Update<Box<str>, Option<Terms>>>,
    /// Whether an inbound packet id is taken: by a QoS 2 PUBLISH, until its PUBREL.
    pub claims: Vec<Update<PacketId, bool>>,
    pub arrivals: Vec<Arrival>,
    /// The last is made when every client has drained its queue.
    pub audits: Vec<Audit>,
    /// What the disk holds when drained, and when every session and retained message is gone too.
    pub left_when_drained: Vec<Family>,
    pub left_when_ended: Vec<Family>,
    pub totals_when_ended: Totals,
}

#[derive(Clone)]
pub struct Connection {
    pub client: usize,
    pub clean_start: bool,
    pub expiry_secs: u32,
    pub will: Option<Will>,
    pub opened: Moment,
    pub accepted: Option<Accepted>,
    /// From here on the engine may count the client as away.
    pub closed: Option<Moment>,
    pub discards_will: bool,
    /// When its disconnect was known to be committed.
    pub disconnected: Option<Moment>,
}

/// A CONNACK.
#[derive(Clone)]
pub struct Accepted {
    pub at: Moment,
    /// `None` unless it is persistent.
    pub session: Option<QueueKey>,
    pub resumed: bool,
    pub subscriptions: BTreeMap<Box<str>, Terms>,
    pub received: Vec<PacketId>,
}

/// One PUBLISH packet from a client.
#[derive(Clone)]
pub struct Published {
    pub message: Message,
    pub backlogs: Vec<QueueKey>,
    /// It is QoS 2 from a persistent session.
    pub claimed: bool,
    /// It came after a takeover of its connection, or was rejected, so it must have no effect.
    pub void: bool,
    pub submitted: Moment,
    pub acked: Option<Moment>,
}

/// A write to one key of a session.
#[derive(Clone)]
pub struct Update<K, V> {
    pub session: QueueKey,
    pub key: K,
    pub value: V,
    pub submitted: Moment,
    pub acked: Option<Moment>,
}

#[derive(Clone)]
pub struct Audit {
    pub at: Moment,
    pub totals: Totals,
    /// By client.
    pub reports: Vec<Option<SessionReport>>,
    pub retained: Vec<Message>,
}

impl History {
    pub fn moment(&mut self, now: Timestamp) -> Moment {
        self.times.push(now);
        self.times.len() - 1
    }

    /// Every PUBLISH that reached a client, with its session and packet id.
    pub fn received(&self) -> impl Iterator<Item = (QueueKey, PacketId, &Received)> {
        let arrivals = self.arrivals.iter();
        arrivals.filter_map(|it| Some((it.session, it.packet_id, it.publish.as_ref()?)))
    }

    /// The connections that the same client opened after this one.
    pub fn successors(&self, connection: usize) -> impl Iterator<Item = &Connection> {
        let client = self.connections[connection].client;
        self.connections[connection + 1..].iter().filter(move |later| later.client == client)
    }

    /// The most seconds that the broker can have seen pass between two moments.
    pub fn longest_secs(&self, from: Moment, to: Moment) -> u64 {
        let times = || self.times[from..=to].iter().map(|time| time.0);
        (times().max().unwrap() - times().min().unwrap()) / 1000
    }

    pub fn last_audit(&self) -> &Audit {
        self.audits.last().unwrap()
    }
}

impl Connection {
    pub fn session(&self) -> Option<QueueKey> {
        self.accepted.as_ref()?.session
    }
}
