use crate::property::{MISPLACED, id, put_property, put_reason_string};
use crate::wire::{Reader, put_packet, put_sized};
use crate::{Fault, Reason, Violation, kind};

/// A step of MQTT 5's extended authentication.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Auth<'a> {
    pub reason: Reason,
    /// Absent only from a bare success.
    pub method: Option<&'a str>,
    pub data: Option<&'a [u8]>,
    pub reason_string: Option<&'a str>,
}

impl<'a> Auth<'a> {
    pub(super) fn decode(reader: &mut Reader<'a>) -> Result<Self, Fault<'a>> {
        let mut auth = Self::default();
        if reader.is_empty() {
            return Ok(auth);
        }
        auth.reason = reader.reason(kind::AUTH)?;
        reader.properties(|id, value| {
            match id {
                id::AUTH_METHOD => auth.method = Some(value.string()?),
                id::AUTH_DATA => auth.data = Some(value.binary()?),
                id::REASON_STRING => auth.reason_string = Some(value.string()?),
                _ => return Err(MISPLACED),
            }
            Ok(())
        })?;
        if auth.method.is_none() && auth != Self::default() {
            return Err(Violation::protocol("AUTH names no authentication method").into());
        }
        Ok(auth)
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        put_packet(out, kind::AUTH, |out| {
            if *self == Self::default() {
                return;
            }
            out.push(self.reason.code());
            put_sized(out, |out| {
                put_property(out, id::AUTH_METHOD, self.method);
                put_property(out, id::AUTH_DATA, self.data);
                put_reason_string(out, self.reason_string);
            });
        });
    }
}
