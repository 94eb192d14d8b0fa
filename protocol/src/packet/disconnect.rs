use crate::property::{MISPLACED, id, put_property, put_reason_string};
use crate::wire::{Reader, put_packet, put_sized};
use crate::{Fault, Reason, Version, kind};

/// The last packet of a connection. In MQTT 3 it is empty, and only a client may send it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Disconnect<'a> {
    pub reason: Reason,
    /// Only a client may send this [MQTT-3.14.2-2].
    pub session_expiry_secs: Option<u32>,
    pub server_reference: Option<&'a str>,
    pub reason_string: Option<&'a str>,
}

impl<'a> Disconnect<'a> {
    pub(super) fn decode(reader: &mut Reader<'a>, version: Version) -> Result<Self, Fault<'a>> {
        let mut disconnect = Self::default();
        if version != Version::V5 || reader.is_empty() {
            return Ok(disconnect);
        }
        disconnect.reason = reader.reason(kind::DISCONNECT)?;
        if reader.is_empty() {
            return Ok(disconnect);
        }
        reader.properties(|id, value| {
            match id {
                id::SESSION_EXPIRY => disconnect.session_expiry_secs = Some(value.u32()?),
                id::SERVER_REFERENCE => disconnect.server_reference = Some(value.string()?),
                id::REASON_STRING => disconnect.reason_string = Some(value.string()?),
                _ => return Err(MISPLACED),
            }
            Ok(())
        })?;
        Ok(disconnect)
    }

    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) {
        put_packet(out, kind::DISCONNECT, |out| {
            if version != Version::V5 || *self == Self::default() {
                return;
            }
            // The length of no properties is optional, but some clients fail without it.
            out.push(self.reason.code());
            put_sized(out, |out| {
                put_property(out, id::SESSION_EXPIRY, self.session_expiry_secs);
                put_property(out, id::SERVER_REFERENCE, self.server_reference);
                put_reason_string(out, self.reason_string);
            });
        });
    }
}
