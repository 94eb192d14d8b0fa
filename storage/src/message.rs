//! An application message, in one shared allocation that is also its stored form.

use std::fmt;
use std::iter::repeat_n;
use std::sync::Arc;

use keelmq_protocol::QoS;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::time::Timestamp;

/// A header, then the topic, the publisher's client id, the properties and the payload.
///
/// The header is a byte of flags, whose low bits are the QoS, and the lengths of the topic (2
/// bytes) and the client id (2). The expiry time (8) and the length of the properties (4) follow if
/// their flags are set. Numbers are little-endian.
#[derive(Clone, PartialEq, Eq)]
pub struct Message(Arc<[u8]>);

const QOS: u8 = 0b11;

const RETAIN: u8 = 1 << 2;

const EXPIRES: u8 = 1 << 3;

const HAS_PROPERTIES: u8 = 1 << 4;

/// Each message holds its publisher's client id. Left uncounted, a long one would let tiny
/// messages take many times their quota, and their window's share of memory.
const FREE_PUBLISHER_BYTES: usize = 256;

/// The parts of a message, borrowed from a packet or from a [`Message`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parts<'a> {
    pub qos: QoS,
    pub retain: bool,
    pub expires_at: Option<Timestamp>,
    pub topic: &'a [u8],
    /// The publisher's client id, for No Local.
    pub publisher: &'a [u8],
    /// The wire form of the properties that travel with the message.
    pub properties: &'a [u8],
    pub payload: &'a [u8],
}

impl Parts<'_> {
    /// What the message counts against a quota.
    #[inline]
    pub fn size(&self) -> usize {
        let long_publisher = self.publisher.len().saturating_sub(FREE_PUBLISHER_BYTES);
        self.topic.len() + self.properties.len() + self.payload.len() + long_publisher
    }

    #[inline]
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|at| at < now)
    }
}

impl Message {
    /// The topic and the client id are UTF-8 of at most 65,535 bytes, as on the wire.
    pub fn new(parts: Parts<'_>) -> Self {
        let Parts { qos, retain, expires_at, topic, publisher, properties, payload } = parts;
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let flags = qos as u8
            | flag(RETAIN, retain)
            | flag(EXPIRES, expires_at.is_some())
            | flag(HAS_PROPERTIES, !properties.is_empty());
        let header_len = 5 + flag(8, expires_at.is_some()) + flag(4, !properties.is_empty());
        let body_len = topic.len() + publisher.len() + properties.len() + payload.len();
        let mut bytes: Arc<[u8]> = repeat_n(0, usize::from(header_len) + body_len).collect();

        let mut rest = Arc::make_mut(&mut bytes);
        put(&mut rest, &[flags]);
        put(&mut rest, &(topic.len() as u16).to_le_bytes());
        put(&mut rest, &(publisher.len() as u16).to_le_bytes());
        if let Some(at) = expires_at {
            put(&mut rest, &at.0.to_le_bytes());
        }
        if !properties.is_empty() {
            put(&mut rest, &(properties.len() as u32).to_le_bytes());
        }
        [topic, publisher, properties, payload].into_iter().for_each(|part| put(&mut rest, part));
        Self(bytes)
    }

    #[inline]
    pub fn parts(&self) -> Parts<'_> {
        split(&self.0).expect("checked when the message was made")
    }

    #[inline]
    pub fn topic(&self) -> &str {
        std::str::from_utf8(self.parts().topic).expect("checked when the message was made")
    }

    pub(crate) fn from_stored(bytes: &[u8]) -> Option<Self> {
        std::str::from_utf8(split(bytes)?.topic).ok()?;
        Some(Self(bytes.into()))
    }

    pub(crate) fn as_stored(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Equal for clones of one message, for as long as one of them lives.
    pub(crate) fn address(&self) -> usize {
        self.0.as_ptr().addr()
    }
}

#[inline]
fn split(mut bytes: &[u8]) -> Option<Parts<'_>> {
    let rest = &mut bytes;
    let [flags] = take(rest)?;
    let (topic_len, publisher_len) =
        (u16::from_le_bytes(take(rest)?), u16::from_le_bytes(take(rest)?));
    let expires_at = if flags & EXPIRES == 0 { None } else { Some(take(rest)?) };
    let properties_len = if flags & HAS_PROPERTIES == 0 { [0; 4] } else { take(rest)? };
    Some(Parts {
        qos: QoS::from_u8(flags & QOS)?,
        retain: flags & RETAIN != 0,
        expires_at: expires_at.map(|at| Timestamp(u64::from_le_bytes(at))),
        topic: rest.split_off(..topic_len.into())?,
        publisher: rest.split_off(..publisher_len.into())?,
        properties: rest.split_off(..u32::from_le_bytes(properties_len) as usize)?,
        payload: rest,
    })
}

#[inline]
fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

#[inline]
fn put(rest: &mut &mut [u8], bytes: &[u8]) {
    rest.split_off_mut(..bytes.len()).expect("the message was measured").copy_from_slice(bytes);
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({} bytes)", self.topic(), self.parts().payload.len())
    }
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_stored(<&[u8]>::deserialize(deserializer)?)
            .ok_or_else(|| de::Error::custom("not a message"))
    }
}
