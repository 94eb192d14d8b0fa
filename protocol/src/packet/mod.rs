//! The fifteen control packets, in both directions.

mod ack;
mod auth;
mod connack;
mod connect;
mod disconnect;
mod publish;
mod salvage;
mod subscribe;
mod unsubscribe;

pub use ack::Ack;
pub use auth::Auth;
pub use connack::ConnAck;
pub use connect::{Connect, Will};
pub use disconnect::Disconnect;
pub use publish::{Publish, PublishHead, SubscriptionIds};
pub use subscribe::{RetainHandling, SubAck, Subscribe, SubscriptionOptions};
pub use unsubscribe::{UnsubAck, Unsubscribe};

use crate::frame::{self, TYPE_BITS};
use crate::wire::Reader;
use crate::{Fault, Version, Violation, kind};

/// A control packet that borrows from the frame it was read from.
///
/// Fields that MQTT 3 lacks are left at their defaults when it is decoded, and out when it is
/// encoded. User properties are kept only on messages and wills, apart from a `broker_id`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Packet<'a> {
    Connect(Box<Connect<'a>>),
    ConnAck(Box<ConnAck<'a>>),
    Publish(Publish<'a>),
    PubAck(Ack<'a>),
    PubRec(Ack<'a>),
    PubRel(Ack<'a>),
    PubComp(Ack<'a>),
    Subscribe(Subscribe<'a>),
    SubAck(SubAck<'a>),
    Unsubscribe(Unsubscribe<'a>),
    UnsubAck(UnsubAck<'a>),
    PingReq,
    PingResp,
    Disconnect(Disconnect<'a>),
    Auth(Auth<'a>),
}

impl<'a> Packet<'a> {
    /// Reads exactly one packet, as measured by [`frame_len`](crate::frame_len). A CONNECT names its
    /// own version and ignores `version`. Whether this peer may send it now is the caller's to judge.
    #[inline(always)]
    pub fn decode(frame: &'a [u8], version: Version) -> Result<Self, Violation> {
        Self::decode_in_detail(frame, version).map_err(|fault| fault.violation)
    }

    /// The same, with an error that names the field and the value at fault.
    #[inline(always)]
    pub fn decode_in_detail(frame: &'a [u8], version: Version) -> Result<Self, Fault<'a>> {
        let (first, body) = frame::split(frame, version)?;
        match (first, body) {
            _ if first & TYPE_BITS == kind::PUBLISH => {
                Publish::decode(first, Reader(body), version)
            }
            (kind::PUBACK, [_, _]) => Ok(Self::PubAck(Ack::new(Reader(body).packet_id()?))),
            (kind::PUBREC, [_, _]) => Ok(Self::PubRec(Ack::new(Reader(body).packet_id()?))),
            (kind::PUBREL, [_, _]) => Ok(Self::PubRel(Ack::new(Reader(body).packet_id()?))),
            (kind::PUBCOMP, [_, _]) => Ok(Self::PubComp(Ack::new(Reader(body).packet_id()?))),
            _ => Self::decode_other(frame, Reader(body), version)
                .map_err(|it| it.or_in_packet(first)),
        }
    }

    /// Kept out of line, so that what callers inline is only a message and its usual answers.
    fn decode_other(
        frame: &'a [u8],
        mut body: Reader<'a>,
        version: Version,
    ) -> Result<Self, Fault<'a>> {
        let reader = &mut body;
        let packet = match frame::kind_of(frame, version)? {
            kind::CONNECT => Self::Connect(Box::new(Connect::decode(reader)?)),
            kind::CONNACK => Self::ConnAck(Box::new(ConnAck::decode(reader, version)?)),
            kind::PUBACK => Self::PubAck(Ack::decode(reader, version, kind::PUBACK)?),
            kind::PUBREC => Self::PubRec(Ack::decode(reader, version, kind::PUBACK)?),
            kind::PUBREL => Self::PubRel(Ack::decode(reader, version, kind::PUBREL)?),
            kind::PUBCOMP => Self::PubComp(Ack::decode(reader, version, kind::PUBREL)?),
            kind::SUBSCRIBE => Self::Subscribe(Subscribe::decode(reader, version)?),
            kind::SUBACK => Self::SubAck(SubAck::decode(reader, version)?),
            kind::UNSUBSCRIBE => Self::Unsubscribe(Unsubscribe::decode(reader, version)?),
            kind::UNSUBACK => Self::UnsubAck(UnsubAck::decode(reader, version)?),
            kind::PINGREQ => Self::PingReq,
            kind::PINGRESP => Self::PingResp,
            kind::DISCONNECT => Self::Disconnect(Disconnect::decode(reader, version)?),
            kind::AUTH if version == Version::V5 => Self::Auth(Auth::decode(reader)?),
            _ => {
                return Err(Violation::malformed("packet type 15 is reserved before MQTT 5").into());
            }
        };
        if !body.is_empty() {
            let why = Violation::malformed("bytes follow the packet's last field");
            return Err(why.in_number("bytes left over", body.0.len()));
        }
        Ok(packet)
    }

    /// Appends the packet to `out`. A CONNECT is written in its own version, and an AUTH only in MQTT 5.
    ///
    /// # Panics
    /// If a value has no encoding: a field other than the reason string of more than 65,535 bytes,
    /// or a body or subscription identifier above [`MAX_PACKET_SIZE`](crate::MAX_PACKET_SIZE).
    #[inline]
    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        match self {
            Self::Connect(connect) => connect.encode(out),
            Self::ConnAck(connack) => connack.encode(version, out),
            Self::Publish(publish) => publish.encode(version, out),
            Self::PubAck(ack) => ack.encode(kind::PUBACK, version, out),
            Self::PubRec(ack) => ack.encode(kind::PUBREC, version, out),
            Self::PubRel(ack) => ack.encode(kind::PUBREL, version, out),
            Self::PubComp(ack) => ack.encode(kind::PUBCOMP, version, out),
            Self::Subscribe(subscribe) => subscribe.encode(version, out),
            Self::SubAck(suback) => suback.encode(version, out),
            Self::Unsubscribe(unsubscribe) => unsubscribe.encode(version, out),
            Self::UnsubAck(unsuback) => unsuback.encode(version, out),
            Self::PingReq => out.extend_from_slice(&[kind::PINGREQ, 0]),
            Self::PingResp => out.extend_from_slice(&[kind::PINGRESP, 0]),
            Self::Disconnect(disconnect) => disconnect.encode(version, out),
            Self::Auth(auth) if version == Version::V5 => auth.encode(out),
            Self::Auth(_) => {}
        }
    }

    /// Like [`encode`](Self::encode) for a peer that takes at most `max_size` bytes. The reason
    /// string is left out if that makes the packet fit [MQTT-3.4.2-2]. If it still does not, nothing
    /// is written [MQTT-3.1.2-24] and the result is `false`.
    #[inline]
    pub fn encode_within(&self, version: Version, max_size: usize, out: &mut Vec<u8>) -> bool {
        if let Self::Publish(publish) = self
            && publish.head().packet_len(version) > max_size
        {
            return false;
        }
        let start = out.len();
        self.encode(version, out);
        if out.len() - start <= max_size {
            return true;
        }
        out.truncate(start);
        self.without_reason_string()
            .is_some_and(|terse| terse.encode_within(version, max_size, out))
    }

    /// `None` if the packet has no reason string to lose.
    #[cold]
    fn without_reason_string(&self) -> Option<Self> {
        let mut packet = self.clone();
        match &mut packet {
            Self::ConnAck(connack) => connack.reason_string.take(),
            Self::PubAck(ack) | Self::PubRec(ack) | Self::PubRel(ack) | Self::PubComp(ack) => {
                ack.reason_string.take()
            }
            Self::SubAck(suback) => suback.reason_string.take(),
            Self::UnsubAck(unsuback) => unsuback.reason_string.take(),
            Self::Disconnect(disconnect) => disconnect.reason_string.take(),
            Self::Auth(auth) => auth.reason_string.take(),
            _ => None,
        }?;
        Some(packet)
    }

    /// The standard's name for this type of packet, such as "PUBACK".
    pub fn name(&self) -> &'static str {
        match self {
            Self::Connect(_) => "CONNECT",
            Self::ConnAck(_) => "CONNACK",
            Self::Publish(_) => "PUBLISH",
            Self::PubAck(_) => "PUBACK",
            Self::PubRec(_) => "PUBREC",
            Self::PubRel(_) => "PUBREL",
            Self::PubComp(_) => "PUBCOMP",
            Self::Subscribe(_) => "SUBSCRIBE",
            Self::SubAck(_) => "SUBACK",
            Self::Unsubscribe(_) => "UNSUBSCRIBE",
            Self::UnsubAck(_) => "UNSUBACK",
            Self::PingReq => "PINGREQ",
            Self::PingResp => "PINGRESP",
            Self::Disconnect(_) => "DISCONNECT",
            Self::Auth(_) => "AUTH",
        }
    }
}
