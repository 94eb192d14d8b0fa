//! Messages that say where they came from, as they are sent and as they arrive.

use keelmq_protocol::{PacketId, Properties, Property, Publish, QoS, SubscriptionIds};
use keelmq_storage::ids::QueueKey;
use keelmq_storage::message::Message;

use crate::topics::{DEAD, DELAYED, GROUP_ID};

/// Names one PUBLISH, and travels as its Correlation Data. One client's labels sort in the order in
/// which it sent them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label {
    pub connection: usize,
    /// The index in the history's publishes.
    pub attempt: usize,
    /// The same for a resend.
    pub message: usize,
}

/// What a client means to publish.
#[derive(Clone, Debug)]
pub struct Draft {
    pub id: usize,
    pub topic: String,
    pub qos: QoS,
    pub retain: bool,
    pub expiry_secs: Option<u32>,
    /// The seconds of `$delayed/`, or a will's Will Delay Interval.
    pub delay_secs: Option<u32>,
    pub payload_len: usize,
}

/// A PUBLISH that reached a client, or a retained message that an audit found.
#[derive(Clone, Debug)]
pub struct Received {
    pub label: Label,
    pub topic: String,
    pub qos: QoS,
    /// No subscription asks for Retain As Published, so this means that a SUBSCRIBE has caused it.
    pub is_retained: bool,
    pub dup: bool,
    pub expiry_secs: Option<u32>,
    pub subscription_ids: SubscriptionIds,
    pub payload: Vec<u8>,
    /// Those that a broker has added.
    pub user_properties: Vec<(String, String)>,
    /// Whether the client passed it to its application, rather than take it for a QoS 2 resend.
    pub is_handed_over: bool,
}

/// A persistent session. The two brokers of a bridge give out the same keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionKey {
    pub is_upstream: bool,
    pub key: QueueKey,
}

/// A PUBLISH or PUBREL from a stored queue. No run is long enough to reuse a packet id.
#[derive(Clone)]
pub struct Arrival {
    pub session: SessionKey,
    pub packet_id: PacketId,
    /// `None` is a PUBREL.
    pub publish: Option<Received>,
}

/// How a message came. A session may get it once in each way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    Ordinary,
    Job,
    /// With the id of the subscription.
    Replayed(u32),
    DeadLetter,
}

impl Label {
    /// A will comes after all that its connection published.
    pub fn will(connection: usize) -> Self {
        Self { connection, attempt: usize::MAX, message: usize::MAX - connection }
    }

    pub fn is_will(self) -> bool {
        self.attempt == usize::MAX
    }

    pub fn to_properties(self) -> Properties<'static> {
        let words = [self.connection, self.attempt, self.message].map(usize::to_le_bytes);
        Properties::build([Property::CorrelationData(words.as_flattened())]).unwrap().into_owned()
    }

    fn of(properties: &Properties<'_>) -> Self {
        let Some(Property::CorrelationData(bytes)) = properties.iter().next() else {
            panic!("a message has lost its Correlation Data, or has come out of a tenant");
        };
        let words = bytes.as_chunks().0;
        let [connection, attempt, message] = [0, 1, 2].map(|at| usize::from_le_bytes(words[at]));
        Self { connection, attempt, message }
    }
}

impl Draft {
    pub fn payload(&self) -> Vec<u8> {
        vec![self.id as u8; self.payload_len]
    }

    /// Whether it removes its topic's retained message, at once or by expiring.
    pub fn may_clear(&self) -> bool {
        self.retain && (self.payload_len == 0 || self.expiry_secs.is_some())
    }
}

impl Received {
    pub fn of(publish: &Publish<'_>) -> Self {
        let user = publish.properties.iter().filter_map(|property| match property {
            Property::User(name, value) => Some((name.into(), value.into())),
            _ => None,
        });
        Self {
            label: Label::of(&publish.properties),
            topic: publish.topic.into(),
            qos: publish.qos,
            is_retained: publish.retain,
            dup: publish.dup,
            expiry_secs: publish.expiry_secs,
            subscription_ids: publish.subscription_ids.clone(),
            payload: publish.payload.into(),
            user_properties: user.collect(),
            is_handed_over: true,
        }
    }

    pub fn of_stored(message: &Message) -> Self {
        let (parts, topic) = (message.parts(), message.topic());
        let properties = Properties::from_bytes(parts.properties).unwrap();
        let (qos, payload) = (parts.qos, parts.payload);
        Self::of(&Publish { qos, retain: true, topic, properties, payload, ..Publish::default() })
    }

    pub fn way(&self) -> Way {
        match self.subscription_ids[..] {
            [GROUP_ID] => Way::Job,
            [id] => Way::Replayed(id),
            _ if self.topic.starts_with(DEAD) => Way::DeadLetter,
            _ => Way::Ordinary,
        }
    }

    pub fn is_delayed(&self) -> bool {
        self.topic == DELAYED
    }

    pub fn user_property(&self, name: &str) -> Option<&str> {
        self.user_properties.iter().find(|it| it.0 == name).map(|it| &*it.1)
    }
}
