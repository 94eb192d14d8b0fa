use crate::property::{MISPLACED, put_reason_string};
use crate::wire::{Put, Reader, put_packet, put_sized};
use crate::{Fault, PacketId, Reason, Version, kind};

/// A request to end one or more subscriptions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsubscribe<'a> {
    pub id: PacketId,
    /// Valid strings, which [`Filter::parse`](crate::Filter::parse) has yet to accept as filters.
    pub filters: Vec<&'a str>,
}

/// The answer to an UNSUBSCRIBE.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnsubAck<'a> {
    pub id: PacketId,
    /// One for each filter. MQTT 3 has none.
    pub reasons: Vec<Reason>,
    pub reason_string: Option<&'a str>,
}

impl<'a> Unsubscribe<'a> {
    pub(super) fn decode(reader: &mut Reader<'a>, version: Version) -> Result<Self, Fault<'a>> {
        let id = reader.packet_id()?;
        if version == Version::V5 {
            reader.properties(|_, _| Err(MISPLACED))?;
        }
        // [MQTT-3.10.3-2], which MQTT 3.1 lacks
        let if_empty = (version != Version::V31).then_some("UNSUBSCRIBE has no topic filter");
        let filters = reader.list(if_empty, |reader| reader.string_in("topic filter"))?;
        Ok(Self { id, filters })
    }

    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) {
        put_packet(out, kind::UNSUBSCRIBE, |out| {
            self.id.get().put(out);
            if version == Version::V5 {
                put_sized(out, |_| {});
            }
            self.filters.iter().for_each(|filter| filter.put(out));
        });
    }
}

impl<'a> UnsubAck<'a> {
    pub(super) fn decode(reader: &mut Reader<'a>, version: Version) -> Result<Self, Fault<'a>> {
        let id = reader.packet_id()?;
        if version != Version::V5 {
            return Ok(Self { id, reasons: Vec::new(), reason_string: None });
        }
        let reason_string = reader.reason_string()?;
        let reasons =
            reader.list(Some("UNSUBACK has no reason code"), |it| it.reason(kind::UNSUBACK))?;
        Ok(Self { id, reasons, reason_string })
    }

    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) {
        put_packet(out, kind::UNSUBACK, |out| {
            self.id.get().put(out);
            if version == Version::V5 {
                put_sized(out, |out| put_reason_string(out, self.reason_string));
                out.extend(self.reasons.iter().map(|reason| reason.code()));
            }
        });
    }
}
