//! An application message, in one shared allocation that is also its stored form.

use std::fmt;
use std::sync::Arc;

use keelmq_protocol::QoS;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::Timestamp;

/// A header, then the topic, the publisher's client id, the properties and the payload.
///
/// The header is the QoS (1 byte), RETAIN (1), the expiry time or zero (8), and the lengths of
/// the topic (2), the client id (2) and the properties (4), all little-endian.
#[derive(Clone, PartialEq, Eq)]
pub struct Message(Arc<[u8]>);

const HEADER_LEN: usize = 18;
/// Each message holds its publisher's client id. Left uncounted, a long one would let tiny
/// messages take many times their quota, and their window's share of memory.
const FREE_ORIGIN_BYTES: usize = 256;
const EXPIRY: std::ops::Range<usize> = 2..10;

/// The parts of a message, borrowed from a packet or from a [`Message`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parts<'a> {
    pub qos: QoS,
    pub retain: bool,
    pub expires_at: Option<Timestamp>,
    pub topic: &'a [u8],
    /// The publisher's client id, for No Local.
    pub origin: &'a [u8],
    /// The wire form of the properties that travel with the message.
    pub properties: &'a [u8],
    pub payload: &'a [u8],
}

impl Parts<'_> {
    /// What the message counts against a quota.
    #[inline]
    pub fn size(&self) -> usize {
        let long_origin = self.origin.len().saturating_sub(FREE_ORIGIN_BYTES);
        self.topic.len() + self.properties.len() + self.payload.len() + long_origin
    }

    #[inline]
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|at| at < now)
    }
}

impl Message {
    /// The topic and the client id are UTF-8 of at most 65,535 bytes, as on the wire.
    pub fn new(parts: Parts<'_>) -> Self {
        let fields = [parts.topic, parts.origin, parts.properties, parts.payload];
        let len = HEADER_LEN + fields.iter().map(|field| field.len()).sum::<usize>();
        let mut bytes: Arc<[u8]> = std::iter::repeat_n(0, len).collect();
        let (header, mut rest) = Arc::make_mut(&mut bytes).split_at_mut(HEADER_LEN);
        header[0] = parts.qos as u8;
        header[1] = parts.retain.into();
        header[EXPIRY].copy_from_slice(&parts.expires_at.map_or(0, |at| at.0).to_le_bytes());
        header[10..12].copy_from_slice(&(parts.topic.len() as u16).to_le_bytes());
        header[12..14].copy_from_slice(&(parts.origin.len() as u16).to_le_bytes());
        header[14..18].copy_from_slice(&(parts.properties.len() as u32).to_le_bytes());
        for part in fields {
            let (field, after) = rest.split_at_mut(part.len());
            field.copy_from_slice(part);
            rest = after;
        }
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
fn split(bytes: &[u8]) -> Option<Parts<'_>> {
    let (header, rest) = bytes.split_first_chunk::<HEADER_LEN>()?;
    let expires_at = u64::from_le_bytes(header[EXPIRY].try_into().ok()?);
    let topic_len = u16::from_le_bytes([header[10], header[11]]);
    let origin_len = u16::from_le_bytes([header[12], header[13]]);
    let properties_len = u32::from_le_bytes([header[14], header[15], header[16], header[17]]);
    let (topic, rest) = rest.split_at_checked(topic_len.into())?;
    let (origin, rest) = rest.split_at_checked(origin_len.into())?;
    let (properties, payload) = rest.split_at_checked(properties_len as usize)?;
    Some(Parts {
        qos: QoS::from_u8(header[0])?,
        retain: header[1] != 0,
        expires_at: (expires_at != 0).then_some(Timestamp(expires_at)),
        topic,
        origin,
        properties,
        payload,
    })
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
