use super::connect::{ZERO_PACKET_SIZE, ZERO_RECEIVE_MAXIMUM};
use crate::property::{MISPLACED, id, put_broker_id, put_property, put_reason_string};
use crate::wire::{Reader, nonzero, put_packet, put_sized};
use crate::{Fault, QoS, Reason, Version, Violation, kind};

/// The server's answer to a CONNECT. An absent property has the standard's default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConnAck<'a> {
    /// Never sent with a refusal, nor in MQTT 3.1.
    pub session_present: bool,
    /// MQTT 3 gets [`Reason::v3_connack_code`], or "server unavailable" where there is none.
    pub reason: Reason,
    pub session_expiry_secs: Option<u32>,
    pub receive_maximum: Option<u16>,
    /// QoS 2 is said by leaving the property out.
    pub maximum_qos: Option<QoS>,
    pub retain_available: Option<bool>,
    pub maximum_packet_size: Option<u32>,
    pub assigned_client_id: Option<&'a str>,
    pub topic_alias_maximum: Option<u16>,
    pub wildcards_available: Option<bool>,
    pub subscription_ids_available: Option<bool>,
    pub shared_available: Option<bool>,
    pub server_keep_alive_secs: Option<u16>,
    pub response_information: Option<&'a str>,
    pub server_reference: Option<&'a str>,
    pub auth_method: Option<&'a str>,
    pub auth_data: Option<&'a [u8]>,
    /// The user property `keelmq-broker`, in answer to a CONNECT that has it.
    pub broker_id: Option<&'a str>,
    pub reason_string: Option<&'a str>,
}

impl<'a> ConnAck<'a> {
    pub(super) fn decode(reader: &mut Reader<'a>, version: Version) -> Result<Self, Fault<'a>> {
        // A server that knows only MQTT 3 refuses version 5 in its own words.
        let version = if reader.0 == [0, 1] { Version::V311 } else { version };
        let session_present = match (version, reader.u8()?) {
            (Version::V31, _) | (_, 0) => false,
            (_, 1) => true,
            _ => return Err(Violation::malformed("reserved CONNACK flags are set").into()), // [MQTT-3.2.2-1]
        };
        let reason = match version {
            Version::V5 => reader.reason(kind::CONNACK)?,
            _ => Reason::from_v3_connack(reader.u8()?)?,
        };
        if session_present && reason.is_error() {
            return Err(Violation::protocol("a refusal says that a session is present").into()); // [MQTT-3.2.2-6]
        }
        let mut connack = Self { session_present, reason, ..Self::default() };
        if version == Version::V5 {
            connack.broker_id =
                reader.properties_and_broker_id(|id, value| connack.read_property(id, value))?;
        }
        Ok(connack)
    }

    fn read_property(&mut self, id: u8, value: &mut Reader<'a>) -> Result<(), Violation> {
        match id {
            id::SESSION_EXPIRY => self.session_expiry_secs = Some(value.u32()?),
            id::RECEIVE_MAXIMUM => {
                self.receive_maximum = Some(nonzero(value.u16()?, ZERO_RECEIVE_MAXIMUM)?)
            }
            id::MAXIMUM_QOS => self.maximum_qos = QoS::from_u8(value.bool()?.into()),
            id::RETAIN_AVAILABLE => self.retain_available = Some(value.bool()?),
            id::MAXIMUM_PACKET_SIZE => {
                self.maximum_packet_size = Some(nonzero(value.u32()?, ZERO_PACKET_SIZE)?)
            }
            id::ASSIGNED_CLIENT_ID => self.assigned_client_id = Some(value.string()?),
            id::TOPIC_ALIAS_MAXIMUM => self.topic_alias_maximum = Some(value.u16()?),
            id::WILDCARDS_AVAILABLE => self.wildcards_available = Some(value.bool()?),
            id::SUBSCRIPTION_IDS_AVAILABLE => self.subscription_ids_available = Some(value.bool()?),
            id::SHARED_AVAILABLE => self.shared_available = Some(value.bool()?),
            id::SERVER_KEEP_ALIVE => self.server_keep_alive_secs = Some(value.u16()?),
            id::RESPONSE_INFO => self.response_information = Some(value.string()?),
            id::SERVER_REFERENCE => self.server_reference = Some(value.string()?),
            id::AUTH_METHOD => self.auth_method = Some(value.string()?),
            id::AUTH_DATA => self.auth_data = Some(value.binary()?),
            id::REASON_STRING => self.reason_string = Some(value.string()?),
            _ => return Err(MISPLACED),
        }
        Ok(())
    }

    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) {
        const V3_SERVER_UNAVAILABLE: u8 = 3;
        put_packet(out, kind::CONNACK, |out| {
            out.push(
                (self.session_present && version != Version::V31 && !self.reason.is_error()).into(),
            );
            if version == Version::V5 {
                out.push(self.reason.code());
                put_sized(out, |out| self.put_properties(out));
            } else {
                out.push(self.reason.v3_connack_code().unwrap_or(V3_SERVER_UNAVAILABLE));
            }
        });
    }

    fn put_properties(&self, out: &mut Vec<u8>) {
        let maximum_qos = self.maximum_qos.filter(|&qos| qos < QoS::ExactlyOnce);
        put_property(out, id::SESSION_EXPIRY, self.session_expiry_secs);
        put_property(out, id::RECEIVE_MAXIMUM, self.receive_maximum);
        put_property(out, id::MAXIMUM_QOS, maximum_qos.map(|qos| qos == QoS::AtLeastOnce));
        put_property(out, id::RETAIN_AVAILABLE, self.retain_available);
        put_property(out, id::MAXIMUM_PACKET_SIZE, self.maximum_packet_size);
        put_property(out, id::ASSIGNED_CLIENT_ID, self.assigned_client_id);
        put_property(out, id::TOPIC_ALIAS_MAXIMUM, self.topic_alias_maximum);
        put_property(out, id::WILDCARDS_AVAILABLE, self.wildcards_available);
        put_property(out, id::SUBSCRIPTION_IDS_AVAILABLE, self.subscription_ids_available);
        put_property(out, id::SHARED_AVAILABLE, self.shared_available);
        put_property(out, id::SERVER_KEEP_ALIVE, self.server_keep_alive_secs);
        put_property(out, id::RESPONSE_INFO, self.response_information);
        put_property(out, id::SERVER_REFERENCE, self.server_reference);
        put_property(out, id::AUTH_METHOD, self.auth_method);
        put_property(out, id::AUTH_DATA, self.auth_data);
        put_broker_id(out, self.broker_id);
        put_reason_string(out, self.reason_string);
    }
}
