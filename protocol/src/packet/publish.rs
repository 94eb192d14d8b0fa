use smallvec::SmallVec;

use super::subscribe::read_subscription_id;
use crate::frame::{DUP, QOS_3};
use crate::property::{MISPLACED, id, put_property};
use crate::topic::decode_topic;
use crate::wire::{Put, Reader, Varint, varint_len};
use crate::{Fault, Packet, PacketId, Properties, QoS, Reason, Version, Violation, kind};

/// The identifiers of the subscriptions that a message matched.
pub type SubscriptionIds = SmallVec<[u32; 2]>;

/// An application message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Publish<'a> {
    pub dup: bool,
    pub qos: QoS,
    pub retain: bool,
    /// Present exactly when `qos` is 1 or 2.
    pub id: Option<PacketId>,
    /// Empty only if `alias` stands for it.
    pub topic: &'a str,
    pub alias: Option<u16>,
    pub expiry_secs: Option<u32>,
    /// A server must refuse these from a client [MQTT-3.3.4-6].
    pub subscription_ids: SubscriptionIds,
    pub properties: Properties<'a>,
    pub payload: &'a [u8],
}

/// All of a PUBLISH but its payload, made of bytes that were validated when they arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PublishHead<'a> {
    pub dup: bool,
    pub qos: QoS,
    pub retain: bool,
    /// Present exactly when `qos` is 1 or 2.
    pub id: Option<PacketId>,
    pub topic: &'a [u8],
    pub alias: Option<u16>,
    pub expiry_secs: Option<u32>,
    pub subscription_ids: &'a [u32],
    /// From [`Properties::as_bytes`].
    pub properties: &'a [u8],
    pub payload_len: usize,
}

const RETAIN: u8 = 0x01;

impl<'a> Publish<'a> {
    /// Builds the packet in its final place: moving one costs as much as reading it.
    #[inline(always)]
    pub(super) fn decode(
        first: u8,
        mut reader: Reader<'a>,
        version: Version,
    ) -> Result<Packet<'a>, Fault<'a>> {
        let (mut dup, retain) = (first & DUP != 0, first & RETAIN != 0);
        let qos = QoS::from_u8(first >> 1 & 0b11).ok_or(QOS_3)?;
        let topic = reader.binary().map_err(|why| why.in_field("topic"))?;
        let topic = decode_topic(topic).map_err(|why| why.in_text("topic", topic))?;
        let id = match qos {
            // [MQTT-3.3.1-2], which MQTT 3.1 lacks
            QoS::AtMostOnce if std::mem::take(&mut dup) && version != Version::V31 => {
                return Err(Violation::malformed("DUP is set on a QoS 0 message").into());
            }
            QoS::AtMostOnce => None,
            _ => Some(reader.packet_id()?),
        };
        let block = if version == Version::V5 { reader.property_block()? } else { Reader(&[]) };
        let payload = reader.rest();
        let plain = || Self { dup, qos, retain, id, topic, payload, ..Self::default() };
        if block.is_empty() && !topic.is_empty() {
            return Ok(Packet::Publish(plain()));
        }
        plain().with_properties(block).map(Packet::Publish)
    }

    fn with_properties(mut self, block: Reader<'a>) -> Result<Self, Fault<'a>> {
        self.properties = Properties::decode(block, |id, value| {
            match id {
                id::MESSAGE_EXPIRY => self.expiry_secs = Some(value.u32()?),
                id::TOPIC_ALIAS => self.alias = Some(value.u16()?),
                id::SUBSCRIPTION_ID => self.subscription_ids.push(read_subscription_id(value)?),
                _ => return Err(MISPLACED),
            }
            Ok(())
        })?;
        match (self.topic, self.alias) {
            (_, Some(0)) => {
                Err(Violation::new(Reason::TopicAliasInvalid, "the topic alias is 0").into())
            } // [MQTT-3.3.2-8]
            ("", None) => Err(Violation::protocol("the topic is empty and has no alias").into()), // [MQTT-4.7.3-1]
            _ => Ok(self),
        }
    }

    #[inline]
    pub fn head(&self) -> PublishHead<'_> {
        PublishHead {
            dup: self.dup,
            qos: self.qos,
            retain: self.retain,
            id: self.id,
            topic: self.topic.as_bytes(),
            alias: self.alias,
            expiry_secs: self.expiry_secs,
            subscription_ids: &self.subscription_ids,
            properties: self.properties.as_bytes(),
            payload_len: self.payload.len(),
        }
    }

    #[inline]
    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) {
        self.head().encode(version, out);
        out.extend_from_slice(self.payload);
    }
}

impl PublishHead<'_> {
    /// The length of the whole packet, payload included.
    #[inline]
    pub fn packet_len(&self, version: Version) -> usize {
        let remaining = self.remaining_len(version);
        1 + varint_len(remaining) + remaining
    }

    /// Appends everything that precedes the payload.
    ///
    /// # Panics
    /// If the packet cannot be encoded. Subscription identifiers make a message grow on its way, so
    /// check [`packet_len`](Self::packet_len) against [`MAX_PACKET_SIZE`](crate::MAX_PACKET_SIZE) at least.
    #[inline]
    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        debug_assert_eq!(
            self.id.is_some(),
            self.qos != QoS::AtMostOnce,
            "only QoS 1 and 2 have a packet id"
        );
        out.push(
            kind::PUBLISH | u8::from(self.dup) << 3 | (self.qos as u8) << 1 | u8::from(self.retain),
        );
        Varint(self.remaining_len(version)).put(out);
        self.topic.put(out);
        if let Some(id) = self.id {
            id.get().put(out);
        }
        if version == Version::V5 {
            match self.properties_len() {
                0 => out.push(0),
                len => self.put_properties(len, out),
            }
        }
    }

    fn put_properties(&self, len: usize, out: &mut Vec<u8>) {
        Varint(len).put(out);
        put_property(out, id::MESSAGE_EXPIRY, self.expiry_secs);
        put_property(out, id::TOPIC_ALIAS, self.alias);
        for &subscription in self.subscription_ids {
            put_property(out, id::SUBSCRIPTION_ID, Some(Varint(subscription as usize)));
        }
        out.extend_from_slice(self.properties);
    }

    #[inline]
    fn remaining_len(&self, version: Version) -> usize {
        let len = 2 + self.topic.len() + self.id.map_or(0, |_| 2) + self.payload_len;
        if version != Version::V5 {
            return len;
        }
        let properties = self.properties_len();
        len + varint_len(properties) + properties
    }

    #[inline]
    fn properties_len(&self) -> usize {
        let ids: usize = self.subscription_ids.iter().map(|&id| 1 + varint_len(id as usize)).sum();
        self.expiry_secs.map_or(0, |_| 5)
            + self.alias.map_or(0, |_| 3)
            + ids
            + self.properties.len()
    }
}
