//! What Mosquitto stores, in whichever format. A date is in seconds since 1970.

use std::num::NonZeroU32;

use keelmq_protocol::{Grant, PacketId, Property, QoS, SubscriptionOptions, Terms, Version};

/// Mosquitto stores a message once, and its other records refer to it by this.
pub type MessageId = i64;

/// What makes a record meaningless.
pub type Problem = &'static str;

/// A store gives each client before its other records, and all of one client's deliveries together.
#[derive(Debug)]
pub enum Record<'a> {
    Client(Client<'a>),
    /// Those of a client that have begun come first.
    Delivery(&'a str, Delivery),
    /// A QoS 2 publish of this client, which Mosquitto passes on only at its PUBREL.
    Unreleased(&'a str, PacketId, MessageId),
    Subscription(&'a str, &'a str, Terms),
    Retained(MessageId),
    /// Its publisher is the client.
    Will(Message<'a>, WillDelay),
}

#[derive(Debug)]
pub struct Client<'a> {
    pub id: &'a str,
    /// `None` if the store does not tell, as is always so before Mosquitto 1.6.11.
    pub login: Option<Login<'a>>,
    /// The Session Expiry Interval.
    pub expiry_secs: u32,
    /// `None` while it is connected, and if it never expires.
    pub expiry_date: Option<u64>,
}

impl Client<'_> {
    /// Mosquitto 1.5 stored no expiry and no login, and a later one that has read its file stores zeros.
    pub fn is_from_before_1_6(&self) -> bool {
        let is_blank = |login: Login<'_>| login.user.is_none() && login.port == 0;
        self.expiry_secs == 0 && self.expiry_date.is_none() && self.login.is_none_or(is_blank)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Login<'a> {
    /// Mosquitto keeps the name that a client has stated, even if nothing has checked it.
    pub user: Option<&'a str>,
    /// That of the listener, or 0 if Mosquitto has forgotten it.
    pub port: u16,
}

#[derive(Debug)]
pub struct Delivery {
    pub message: MessageId,
    pub grant: Grant,
    pub handshake: Handshake,
}

/// How far a delivery has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handshake {
    /// It is in the queue, behind all that are in flight.
    Queued,
    /// It is in flight, at QoS 0.
    None,
    Published(PacketId),
    /// The client has sent PUBREC.
    Released(PacketId),
}

#[derive(Debug)]
pub struct Message<'a> {
    pub topic: &'a str,
    pub publisher: &'a str,
    pub qos: QoS,
    pub retain: bool,
    pub expiry: Option<u64>,
    pub properties: Vec<Property<'a>>,
    pub payload: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub enum WillDelay {
    /// The client was connected.
    Secs(u32),
    Until(u64),
}

/// A message in one client's queue, in the numbers that both formats have for it.
pub struct ClientMessage<'a> {
    pub client_id: &'a str,
    pub message: MessageId,
    pub packet_id: u16,
    pub direction: u8,
    pub state: u8,
    pub qos: u8,
    pub retain: bool,
    pub subscription_id: u32,
}

const INCOMING: u8 = 0;
const OUTGOING: u8 = 1;

/// Mosquitto's states of a message. The others between the first and the last await a PUBACK or a
/// PUBREC, or are about to.
const FIRST_STATE: u8 = 1;
const RESEND_PUBREL: u8 = 6;
const AWAIT_PUBCOMP: u8 = 9;
pub const QUEUED: u8 = 11;

impl<'a> ClientMessage<'a> {
    pub fn into_record(self) -> Result<Record<'a>, Problem> {
        let Self { client_id, message, retain, .. } = self;
        let (qos, id) = (qos(self.qos)?, PacketId::new(self.packet_id).ok_or("a packet id is 0"));
        let handshake = match (self.direction, self.state, qos) {
            (INCOMING, ..) => return Ok(Record::Unreleased(client_id, id?, message)),
            (OUTGOING, QUEUED, _) => Handshake::Queued,
            (OUTGOING, FIRST_STATE..QUEUED, QoS::AtMostOnce) => Handshake::None,
            (OUTGOING, RESEND_PUBREL | AWAIT_PUBCOMP, QoS::ExactlyOnce) => Handshake::Released(id?),
            (OUTGOING, FIRST_STATE..QUEUED, _) => Handshake::Published(id?),
            _ => return Err("a queued message has an unknown direction or state"),
        };
        let subscription_ids = subscription_id(self.subscription_id)?.map(u32::from).into_iter();
        let grant = Grant {
            qos,
            retain,
            subscription_ids: subscription_ids.collect(),
            is_from_backlog: false,
        };
        Ok(Record::Delivery(client_id, Delivery { message, grant, handshake }))
    }
}

/// `options` is as in an MQTT 5 SUBSCRIBE, and an `id` of 0 is none.
pub fn terms(options: u8, id: u32) -> Result<Terms, Problem> {
    let options = SubscriptionOptions::decode(options, Version::V5).map_err(|why| why.detail)?;
    Ok(Terms { options, id: subscription_id(id)?, ..Terms::default() })
}

pub fn qos(number: u8) -> Result<QoS, Problem> {
    QoS::from_u8(number).ok_or("a QoS is above 2")
}

/// A client id, a user name or a topic.
pub fn text(bytes: &[u8]) -> Result<&str, Problem> {
    let is_valid = |text: &&str| text.len() <= u16::MAX.into() && !text.contains('\0');
    str::from_utf8(bytes).ok().filter(is_valid).ok_or("a name or a topic is not valid text")
}

fn subscription_id(id: u32) -> Result<Option<NonZeroU32>, Problem> {
    (id < 1 << 28).then_some(NonZeroU32::new(id)).ok_or("a subscription identifier is too large")
}
