use serde::{Deserialize, Serialize};

use crate::frame::QOS_3;
use crate::property::{MISPLACED, REPEATED, id, put_property, put_reason_string};
use crate::topic::SHARE_PREFIX;
use crate::wire::{Put, Reader, Varint, nonzero, put_packet, put_sized};
use crate::{Fault, PacketId, QoS, Reason, Version, Violation, kind};

/// A request for one or more subscriptions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subscribe<'a> {
    pub id: PacketId,
    pub subscription_id: Option<u32>,
    /// Valid strings, which [`Filter::parse`](crate::Filter::parse) has yet to accept as filters.
    pub filters: Vec<(&'a str, SubscriptionOptions)>,
}

/// How one subscription wants its messages. MQTT 3 has only `qos`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SubscriptionOptions {
    pub qos: QoS,
    pub no_local: bool,
    pub retain_as_published: bool,
    pub retain_handling: RetainHandling,
}

/// When subscribing sends the retained messages that match.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(u8)]
pub enum RetainHandling {
    #[default]
    Always = 0,
    IfNew = 1,
    Never = 2,
}

/// The answer to a SUBSCRIBE.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubAck<'a> {
    pub id: PacketId,
    /// One for each filter: [`Reason::granted`] or a refusal. MQTT 3 has one code for all refusals.
    pub reasons: Vec<Reason>,
    pub reason_string: Option<&'a str>,
}

impl<'a> Subscribe<'a> {
    pub(super) fn decode(reader: &mut Reader<'a>, version: Version) -> Result<Self, Fault<'a>> {
        let id = reader.packet_id()?;
        let mut subscription_id = None;
        if version == Version::V5 {
            reader.properties(|id, value| match id {
                id::SUBSCRIPTION_ID if subscription_id.is_some() => Err(REPEATED),
                id::SUBSCRIPTION_ID => {
                    read_subscription_id(value).map(|id| subscription_id = Some(id))
                }
                _ => Err(MISPLACED),
            })?;
        }
        // [MQTT-3.8.3-2], which MQTT 3.1 lacks
        let if_empty = (version != Version::V31).then_some("SUBSCRIBE has no topic filter");
        let filters = reader.list(if_empty, |reader| {
            let (filter, field) = (reader.string_in("topic filter")?, "subscription options");
            let byte = reader.u8().map_err(|why| why.in_field(field))?;
            let options = SubscriptionOptions::decode(byte, version)
                .map_err(|why| why.in_byte(field, byte))?;
            if options.no_local && filter.starts_with(SHARE_PREFIX) {
                let why = Violation::protocol("No Local is set on a shared subscription"); // [MQTT-3.8.3-4]
                return Err(why.in_text("topic filter", filter));
            }
            Ok((filter, options))
        })?;
        Ok(Self { id, subscription_id, filters })
    }

    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) {
        put_packet(out, kind::SUBSCRIBE, |out| {
            self.id.get().put(out);
            if version == Version::V5 {
                let subscription_id = self.subscription_id.map(|id| Varint(id as usize));
                put_sized(out, |out| put_property(out, id::SUBSCRIPTION_ID, subscription_id));
            }
            for (filter, options) in &self.filters {
                filter.put(out);
                out.push(options.encode(version));
            }
        });
    }
}

pub(super) fn read_subscription_id(value: &mut Reader) -> Result<u32, Violation> {
    nonzero(value.varint()?, "a subscription identifier is 0")
}

impl SubscriptionOptions {
    /// Reads the byte that follows a filter in a SUBSCRIBE.
    pub fn decode(byte: u8, version: Version) -> Result<Self, Violation> {
        // MQTT 3.1 gives no value to the bits that it does not use.
        let byte = if version == Version::V31 { byte & 0b11 } else { byte };
        let reserved = if version == Version::V5 { 0b1100_0000 } else { 0b1111_1100 };
        if byte & reserved != 0 {
            return Err(Violation::malformed("reserved subscription options are set")); // [MQTT-3.8.3-5]
        }
        let qos = match QoS::from_u8(byte & 0b11) {
            Some(qos) => qos,
            None if version == Version::V5 => {
                return Err(Violation::protocol("a subscription asks for QoS 3"));
            }
            None => return Err(QOS_3),
        };
        let retain_handling = match byte >> 4 {
            0 => RetainHandling::Always,
            1 => RetainHandling::IfNew,
            2 => RetainHandling::Never,
            _ => return Err(Violation::protocol("Retain Handling is 3")),
        };
        Ok(Self {
            qos,
            no_local: byte & 0b0100 != 0,
            retain_as_published: byte & 0b1000 != 0,
            retain_handling,
        })
    }

    fn encode(self, version: Version) -> u8 {
        if version != Version::V5 {
            return self.qos as u8;
        }
        self.qos as u8
            | u8::from(self.no_local) << 2
            | u8::from(self.retain_as_published) << 3
            | (self.retain_handling as u8) << 4
    }
}

impl<'a> SubAck<'a> {
    pub(super) fn decode(reader: &mut Reader<'a>, version: Version) -> Result<Self, Fault<'a>> {
        let id = reader.packet_id()?;
        let reason_string = if version == Version::V5 { reader.reason_string()? } else { None };
        let if_empty = (version != Version::V31).then_some("SUBACK has no reason code");
        let reasons = reader.list(if_empty, |reader| match reader.u8()? {
            // [MQTT 3.1.1, MQTT-3.9.3-2]
            0x81.. if version != Version::V5 => {
                Err(Violation::protocol("the SUBACK return code is reserved").into())
            }
            code => Ok(Reason::decode(code, kind::SUBACK)?),
        })?;
        Ok(Self { id, reasons, reason_string })
    }

    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) {
        put_packet(out, kind::SUBACK, |out| {
            self.id.get().put(out);
            if version == Version::V5 {
                put_sized(out, |out| put_reason_string(out, self.reason_string));
                out.extend(self.reasons.iter().map(|reason| reason.code()));
            } else {
                out.extend(
                    self.reasons
                        .iter()
                        .map(|reason| reason.code().min(Reason::UnspecifiedError.code())),
                );
            }
        });
    }
}
