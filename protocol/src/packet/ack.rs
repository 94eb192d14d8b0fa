use crate::property::put_reason_string;
use crate::wire::{Put, Reader, put_packet, put_sized};
use crate::{Fault, PacketId, Reason, Version};

/// The body of a PUBACK, PUBREC, PUBREL or PUBCOMP. MQTT 3 has only the id, and so cannot refuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack<'a> {
    pub id: PacketId,
    pub reason: Reason,
    pub reason_string: Option<&'a str>,
}

impl<'a> Ack<'a> {
    /// A plain success.
    #[inline]
    pub const fn new(id: PacketId) -> Self {
        Self { id, reason: Reason::Success, reason_string: None }
    }

    /// `codes_of` is the packet type whose reason codes apply.
    #[inline]
    pub(super) fn decode(
        reader: &mut Reader<'a>,
        version: Version,
        codes_of: u8,
    ) -> Result<Self, Fault<'a>> {
        let mut ack = Self::new(reader.packet_id()?);
        if version == Version::V5 && !reader.is_empty() {
            ack.reason = reader.reason(codes_of)?;
            if !reader.is_empty() {
                ack.reason_string = reader.reason_string()?;
            }
        }
        Ok(ack)
    }

    #[inline]
    pub(super) fn encode(&self, first: u8, version: Version, out: &mut Vec<u8>) {
        let [high, low] = self.id.get().to_be_bytes();
        match (version, self.reason, self.reason_string) {
            (Version::V31 | Version::V311, ..) | (_, Reason::Success, None) => {
                out.extend_from_slice(&[first, 2, high, low]);
            }
            (_, reason, None) => out.extend_from_slice(&[first, 3, high, low, reason.code()]),
            _ => self.encode_in_full(first, out),
        }
    }

    fn encode_in_full(&self, first: u8, out: &mut Vec<u8>) {
        put_packet(out, first, |out| {
            self.id.get().put(out);
            out.push(self.reason.code());
            put_sized(out, |out| put_reason_string(out, self.reason_string));
        });
    }
}
