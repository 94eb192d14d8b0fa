//! What a client can still use of a packet that breaks the rules.
//!
//! Servers pass on messages that they should have refused, and answer with codes that the packet
//! may not carry. A client that hung up over those would be sent the same again, for ever.

use crate::frame::{self, DUP, TYPE_BITS};
use crate::wire::Reader;
use crate::{Ack, Packet, Publish, QoS, Reason, Version, kind};

impl<'a> Packet<'a> {
    /// For a frame that [`decode`](Self::decode) has refused. Of a PUBLISH it reads enough to
    /// acknowledge it, and a topic that is good only for a log. A PUBACK or PUBREC may have any error.
    pub fn salvage(frame: &'a [u8]) -> Option<Self> {
        let (first, body) = frame::split(frame, Version::V311).ok()?;
        match first & TYPE_BITS {
            kind::PUBLISH => envelope(first, Reader(body)).map(Self::Publish),
            kind::PUBACK => refusal(Reader(body)).map(Self::PubAck),
            kind::PUBREC => refusal(Reader(body)).map(Self::PubRec),
            _ => None,
        }
    }
}

fn envelope(first: u8, mut body: Reader<'_>) -> Option<Publish<'_>> {
    let (dup, qos) = (first & DUP != 0, QoS::from_u8(first >> 1 & 0b11)?);
    let topic = body.binary().ok()?.utf8_chunks().next().map_or("", |start| start.valid());
    let id = (qos > QoS::AtMostOnce).then(|| body.packet_id()).transpose().ok()?;
    Some(Publish { dup, qos, id, topic, ..Publish::default() })
}

fn refusal(mut body: Reader<'_>) -> Option<Ack<'_>> {
    let (id, code) = (body.packet_id().ok()?, body.u8().ok()?);
    let reason = Reason::from_code(code).unwrap_or(Reason::UnspecifiedError);
    (code >= 0x80).then(|| Ack { id, reason, reason_string: body.reason_string().ok().flatten() })
}
