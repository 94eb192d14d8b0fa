//! The packets, with public fields and builders.

use super::{Properties, Property, Version};

/// A control packet. Reason codes and properties are left out when it is encoded for MQTT 3.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Packet {
    Connect(Box<Connect>),
    Connack(Connack),
    Publish(Publish),
    Puback(Ack),
    Pubrec(Ack),
    Pubrel(Ack),
    Pubcomp(Ack),
    Subscribe(Subscribe),
    Suback(Suback),
    Unsubscribe(Unsubscribe),
    Unsuback(Suback),
    Pingreq,
    Pingresp,
    Disconnect(Reason),
    Auth(Reason),
    /// Bytes sent as they are. The parser never returns this.
    Raw(Vec<u8>),
}

impl Packet {
    /// The packet's properties, if its type has any.
    pub fn properties(&self) -> Option<&Properties> {
        match self {
            Self::Connect(p) => Some(&p.properties),
            Self::Connack(p) => Some(&p.properties),
            Self::Publish(p) => Some(&p.properties),
            Self::Puback(p) | Self::Pubrec(p) | Self::Pubrel(p) | Self::Pubcomp(p) => {
                Some(&p.properties)
            }
            Self::Subscribe(p) => Some(&p.properties),
            Self::Suback(p) | Self::Unsuback(p) => Some(&p.properties),
            Self::Unsubscribe(p) => Some(&p.properties),
            Self::Disconnect(p) | Self::Auth(p) => Some(&p.properties),
            Self::Pingreq | Self::Pingresp | Self::Raw(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Connect {
    /// Decides the protocol name and level, and the layout of the whole connection.
    pub version: Version,
    pub client_id: String,
    pub clean_start: bool,
    pub keep_alive: u16,
    pub will: Option<Will>,
    pub username: Option<String>,
    pub password: Option<Vec<u8>>,
    pub properties: Properties,
}

impl Connect {
    /// A clean session with a keep alive of ten minutes, since a scripted client never pings unasked.
    pub fn new(version: Version, client_id: impl Into<String>) -> Self {
        Self {
            version,
            client_id: client_id.into(),
            clean_start: true,
            keep_alive: 600,
            will: None,
            username: None,
            password: None,
            properties: Properties::default(),
        }
    }

    /// Starts or resumes a session that outlives the connection: in MQTT 5, by `expiry_seconds`.
    pub fn persistent(self, expiry_seconds: u32) -> Self {
        self.clean_start(false).with(Property::SessionExpiry(expiry_seconds))
    }

    pub fn clean_start(self, clean_start: bool) -> Self {
        Self { clean_start, ..self }
    }

    pub fn keep_alive(self, seconds: u16) -> Self {
        Self { keep_alive: seconds, ..self }
    }

    pub fn will(self, will: Will) -> Self {
        Self { will: Some(will), ..self }
    }

    pub fn login(self, username: impl Into<String>, password: impl Into<Vec<u8>>) -> Self {
        Self { username: Some(username.into()), password: Some(password.into()), ..self }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Will {
    pub topic: String,
    pub payload: Vec<u8>,
    pub qos: u8,
    pub retain: bool,
    pub properties: Properties,
}

impl Will {
    pub fn new(topic: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self { topic: topic.into(), payload: payload.into(), ..Self::default() }
    }

    pub fn qos(self, qos: u8) -> Self {
        Self { qos, ..self }
    }

    pub fn retain(self) -> Self {
        Self { retain: true, ..self }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Connack {
    pub session_present: bool,
    /// The return code of MQTT 3, or the reason code of MQTT 5.
    pub reason: u8,
    pub properties: Properties,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Publish {
    pub topic: String,
    pub payload: Vec<u8>,
    pub qos: u8,
    pub retain: bool,
    pub dup: bool,
    /// On the wire only when `qos` is above 0.
    pub id: u16,
    pub properties: Properties,
}

impl Publish {
    pub fn new(topic: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self { topic: topic.into(), payload: payload.into(), ..Self::default() }
    }

    pub fn qos(self, qos: u8) -> Self {
        Self { qos, ..self }
    }

    pub fn id(self, id: u16) -> Self {
        Self { id, ..self }
    }

    pub fn retain(self) -> Self {
        Self { retain: true, ..self }
    }

    pub fn dup(self) -> Self {
        Self { dup: true, ..self }
    }

    /// The payload as text, for comparing and printing.
    pub fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.payload)
    }
}

/// The body of PUBACK, PUBREC, PUBREL and PUBCOMP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ack {
    pub id: u16,
    pub reason: u8,
    pub properties: Properties,
}

impl Ack {
    pub fn new(id: u16) -> Self {
        Self { id, ..Self::default() }
    }

    pub fn reason(self, reason: u8) -> Self {
        Self { reason, ..self }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subscribe {
    pub id: u16,
    /// Each filter with its options byte: the QoS, or-ed with the constants below.
    pub filters: Vec<(String, u8)>,
    pub properties: Properties,
}

impl Subscribe {
    pub const NO_LOCAL: u8 = 0x04;
    pub const RETAIN_AS_PUBLISHED: u8 = 0x08;
    pub const RETAINED_IF_NEW: u8 = 0x10;
    pub const RETAINED_NEVER: u8 = 0x20;

    pub fn new(filter: impl Into<String>, options: u8) -> Self {
        Self::default().and(filter, options)
    }

    pub fn and(mut self, filter: impl Into<String>, options: u8) -> Self {
        self.filters.push((filter.into(), options));
        self
    }

    pub fn id(self, id: u16) -> Self {
        Self { id, ..self }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unsubscribe {
    pub id: u16,
    pub filters: Vec<String>,
    pub properties: Properties,
}

impl Unsubscribe {
    pub fn new(filter: impl Into<String>) -> Self {
        Self::default().and(filter)
    }

    pub fn and(mut self, filter: impl Into<String>) -> Self {
        self.filters.push(filter.into());
        self
    }

    pub fn id(self, id: u16) -> Self {
        Self { id, ..self }
    }
}

/// The body of SUBACK and UNSUBACK. An UNSUBACK of MQTT 3 has no reasons.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Suback {
    pub id: u16,
    pub reasons: Vec<u8>,
    pub properties: Properties,
}

/// The body of DISCONNECT and AUTH.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reason {
    pub code: u8,
    pub properties: Properties,
}

impl Reason {
    pub fn new(code: u8) -> Self {
        Self { code, ..Self::default() }
    }
}

macro_rules! with_properties {
    ($($body:ident),*) => {$(
        impl $body {
            /// Appends a property.
            pub fn with(mut self, property: Property) -> Self {
                self.properties.0.push(property);
                self
            }
        }
    )*};
}

with_properties!(Connect, Will, Connack, Publish, Ack, Subscribe, Unsubscribe, Suback, Reason);

macro_rules! into_packet {
    ($($body:ident),*) => {$(
        impl From<$body> for Packet {
            fn from(body: $body) -> Self {
                Self::$body(body.into())
            }
        }
    )*};
}

into_packet!(Connect, Connack, Publish, Subscribe, Unsubscribe);

impl From<Vec<u8>> for Packet {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Raw(bytes)
    }
}
