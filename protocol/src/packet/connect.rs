use crate::frame::{QOS_3, TYPE_BITS};
use crate::property::{MISPLACED, id, put_broker_id, put_property};
use crate::wire::{Put, Reader, nonzero, put_packet, put_sized, split_varint};
use crate::{Fault, Properties, QoS, Reason, Version, Violation, kind, validate_topic};

/// The first packet of a connection. An absent property has the standard's default.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Connect<'a> {
    pub version: Version,
    /// The top bit of an MQTT 3 protocol level, by which Mosquitto's bridges announce themselves.
    pub bridge: bool,
    /// Clean Start, or MQTT 3's Clean Session.
    pub clean_start: bool,
    pub keep_alive_secs: u16,
    /// Empty if the server is to assign one.
    pub client_id: &'a str,
    pub will: Option<Will<'a>>,
    pub username: Option<&'a str>,
    pub password: Option<&'a [u8]>,
    pub session_expiry_secs: Option<u32>,
    pub receive_maximum: Option<u16>,
    pub maximum_packet_size: Option<u32>,
    pub topic_alias_maximum: Option<u16>,
    pub request_response_information: Option<bool>,
    pub request_problem_information: Option<bool>,
    pub auth_method: Option<&'a str>,
    pub auth_data: Option<&'a [u8]>,
    /// The user property `keelmq-broker`, which a KeelMQ's bridge sends.
    pub broker_id: Option<&'a str>,
}

/// The message to publish if the connection ends without a normal DISCONNECT.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Will<'a> {
    pub topic: &'a str,
    pub payload: &'a [u8],
    pub qos: QoS,
    pub retain: bool,
    pub delay_secs: u32,
    pub expiry_secs: Option<u32>,
    pub properties: Properties<'a>,
}

const RESERVED: u8 = 0x01;
const CLEAN_START: u8 = 0x02;
const WILL: u8 = 0x04;
const WILL_QOS: u8 = 0x18;
const WILL_RETAIN: u8 = 0x20;
const PASSWORD: u8 = 0x40;
const USERNAME: u8 = 0x80;
const BRIDGE: u8 = 0x80;

pub(super) const ZERO_RECEIVE_MAXIMUM: &str = "Receive Maximum is 0";
pub(super) const ZERO_PACKET_SIZE: &str = "Maximum Packet Size is 0";

impl<'a> Connect<'a> {
    /// The version in which to answer a CONNECT, even if the rest of it is malformed or has not
    /// arrived. A client from a later version than 5 is most likely to understand MQTT 5.
    pub fn version_of(frame: &[u8]) -> Option<Version> {
        let (_, rest) =
            frame.split_first().filter(|(first, _)| *first & TYPE_BITS == kind::CONNECT)?;
        let mut body = Reader(split_varint(rest).ok()??.1);
        let (name, level) = (body.binary().ok()?, body.u8().ok()?);
        let is_later = name == b"MQTT" && level & !BRIDGE >= Version::V5 as u8;
        protocol(name, level).ok().or(is_later.then_some(Version::V5))
    }

    pub(super) fn decode(reader: &mut Reader<'a>) -> Result<Self, Fault<'a>> {
        let name = reader.binary().map_err(|why| why.in_field("protocol name"))?;
        let level = reader.u8()?;
        let (version, bridge) = (protocol(name, level)?, level & BRIDGE != 0);
        let flags = reader.u8()?;
        check_flags(flags, version).map_err(|why| why.in_byte("connect flags", flags))?;
        let (clean_start, keep_alive_secs) = (flags & CLEAN_START != 0, reader.u16()?);
        let mut connect = Self { version, bridge, clean_start, keep_alive_secs, ..Self::default() };
        if version == Version::V5 {
            connect.broker_id =
                reader.properties_and_broker_id(|id, value| connect.read_property(id, value))?;
        }
        connect.client_id = reader.string_in("client id")?;
        if flags & WILL != 0 {
            connect.will = Some(Will::decode(reader, flags, version)?);
        }
        if flags & USERNAME != 0 {
            connect.username = credential(reader.string_in("user name"), version)?;
        }
        if flags & PASSWORD != 0 && (version == Version::V5 || connect.username.is_some()) {
            let password = reader.binary().map_err(|why| why.in_field("password"));
            connect.password = credential(password, version)?;
        }
        connect.check()?;
        Ok(connect)
    }

    fn read_property(&mut self, id: u8, value: &mut Reader<'a>) -> Result<(), Violation> {
        match id {
            id::SESSION_EXPIRY => self.session_expiry_secs = Some(value.u32()?),
            id::RECEIVE_MAXIMUM => {
                self.receive_maximum = Some(nonzero(value.u16()?, ZERO_RECEIVE_MAXIMUM)?)
            }
            id::MAXIMUM_PACKET_SIZE => {
                self.maximum_packet_size = Some(nonzero(value.u32()?, ZERO_PACKET_SIZE)?)
            }
            id::TOPIC_ALIAS_MAXIMUM => self.topic_alias_maximum = Some(value.u16()?),
            id::REQUEST_RESPONSE_INFO => self.request_response_information = Some(value.bool()?),
            id::REQUEST_PROBLEM_INFO => self.request_problem_information = Some(value.bool()?),
            id::AUTH_METHOD => self.auth_method = Some(value.string()?),
            id::AUTH_DATA => self.auth_data = Some(value.binary()?),
            _ => return Err(MISPLACED),
        }
        Ok(())
    }

    fn check(&self) -> Result<(), Fault<'a>> {
        if self.auth_data.is_some() && self.auth_method.is_none() {
            return Err(Violation::protocol("authentication data comes without a method").into());
        }
        let detail = match (self.version, self.client_id, self.clean_start) {
            (Version::V31, "", _) => "MQTT 3.1 needs a client id",
            // [MQTT 3.1.1, MQTT-3.1.3-8]
            (Version::V311, "", false) => "a persistent MQTT 3.1.1 session needs a client id",
            _ => return Ok(()),
        };
        Err(Violation::new(Reason::ClientIdentifierNotValid, detail).in_text("client id", ""))
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let v5 = self.version == Version::V5;
        put_packet(out, kind::CONNECT, |out| {
            (if self.version == Version::V31 { "MQIsdp" } else { "MQTT" }).put(out);
            out.push(self.version as u8 | flag(BRIDGE, self.bridge && !v5));
            out.push(self.flags());
            self.keep_alive_secs.put(out);
            if v5 {
                put_sized(out, |out| self.put_properties(out));
            }
            self.client_id.put(out);
            if let Some(will) = &self.will {
                will.encode(self.version, out);
            }
            for field in [self.username.map(str::as_bytes), self.password].into_iter().flatten() {
                field.put(out);
            }
        });
    }

    fn flags(&self) -> u8 {
        flag(CLEAN_START, self.clean_start)
            | self
                .will
                .as_ref()
                .map_or(0, |will| WILL | (will.qos as u8) << 3 | flag(WILL_RETAIN, will.retain))
            | flag(PASSWORD, self.password.is_some())
            | flag(USERNAME, self.username.is_some())
    }

    fn put_properties(&self, out: &mut Vec<u8>) {
        put_property(out, id::SESSION_EXPIRY, self.session_expiry_secs);
        put_property(out, id::RECEIVE_MAXIMUM, self.receive_maximum);
        put_property(out, id::MAXIMUM_PACKET_SIZE, self.maximum_packet_size);
        put_property(out, id::TOPIC_ALIAS_MAXIMUM, self.topic_alias_maximum);
        put_property(out, id::REQUEST_RESPONSE_INFO, self.request_response_information);
        put_property(out, id::REQUEST_PROBLEM_INFO, self.request_problem_information);
        put_property(out, id::AUTH_METHOD, self.auth_method);
        put_property(out, id::AUTH_DATA, self.auth_data);
        put_broker_id(out, self.broker_id);
    }
}

/// An anonymous MQTT 5 client with a clean start and no keepalive.
impl Default for Connect<'_> {
    fn default() -> Self {
        Self {
            version: Version::V5,
            bridge: false,
            clean_start: true,
            keep_alive_secs: 0,
            client_id: "",
            will: None,
            username: None,
            password: None,
            session_expiry_secs: None,
            receive_maximum: None,
            maximum_packet_size: None,
            topic_alias_maximum: None,
            request_response_information: None,
            request_problem_information: None,
            auth_method: None,
            auth_data: None,
            broker_id: None,
        }
    }
}

impl<'a> Will<'a> {
    fn decode(reader: &mut Reader<'a>, flags: u8, version: Version) -> Result<Self, Fault<'a>> {
        let qos = QoS::from_u8((flags & WILL_QOS) >> 3); // [MQTT-3.1.2-12]
        let qos = qos.ok_or_else(|| QOS_3.in_byte("connect flags", flags))?;
        let mut will = Self { qos, retain: flags & WILL_RETAIN != 0, ..Self::default() };
        if version == Version::V5 {
            will.properties = Properties::decode(reader.property_block()?, |id, value| {
                match id {
                    id::WILL_DELAY => will.delay_secs = value.u32()?,
                    id::MESSAGE_EXPIRY => will.expiry_secs = Some(value.u32()?),
                    _ => return Err(MISPLACED),
                }
                Ok(())
            })?;
        }
        will.topic = reader.string_in("will topic")?;
        validate_topic(will.topic).map_err(|why| why.in_text("will topic", will.topic))?;
        will.payload = reader.binary().map_err(|why| why.in_field("will payload"))?;
        Ok(will)
    }

    fn encode(&self, version: Version, out: &mut Vec<u8>) {
        if version == Version::V5 {
            put_sized(out, |out| {
                put_property(out, id::WILL_DELAY, Some(self.delay_secs).filter(|&secs| secs > 0));
                put_property(out, id::MESSAGE_EXPIRY, self.expiry_secs);
                out.extend_from_slice(self.properties.as_bytes());
            });
        }
        self.topic.put(out);
        self.payload.put(out);
    }
}

fn protocol(name: &[u8], level: u8) -> Result<Version, Fault<'_>> {
    let unsupported = |detail| Violation::new(Reason::UnsupportedProtocolVersion, detail);
    match (name, level) {
        (b"MQIsdp", 0x03 | 0x83) => Ok(Version::V31),
        (b"MQTT", 0x04 | 0x84) => Ok(Version::V311),
        (b"MQTT", 0x05) => Ok(Version::V5),
        // [MQTT-3.1.2-2]
        (b"MQIsdp" | b"MQTT", _) => {
            let detail = "the protocol level is not 3 for MQIsdp, or 4 or 5 for MQTT";
            Err(unsupported(detail).in_number("protocol level", level))
        }
        // [MQTT-3.1.2-1]. If its length is wrong, a name may run on into the password.
        _ => {
            let why = unsupported("the protocol name is neither MQTT nor MQIsdp");
            Err(why.in_text("protocol name", &name[..name.len().min(8)]))
        }
    }
}

/// In MQTT 3.1 the packet's length overrides the flags for a user name and a password. As in
/// Mosquitto, one that cannot be read counts as absent there.
fn credential<T>(read: Result<T, Fault<'_>>, version: Version) -> Result<Option<T>, Fault<'_>> {
    if version == Version::V31 { Ok(read.ok()) } else { read.map(Some) }
}

fn check_flags(flags: u8, version: Version) -> Result<(), Violation> {
    if version != Version::V5 && flags & (USERNAME | PASSWORD) == PASSWORD {
        // [MQTT 3.1.1, MQTT-3.1.2-22]
        return Err(Violation::malformed("a password comes without a user name"));
    }
    if version == Version::V31 {
        // It gives no value to the bits that it does not use.
        return Ok(());
    }
    if flags & RESERVED != 0 {
        return Err(Violation::malformed("the reserved CONNECT flag is set")); // [MQTT-3.1.2-3]
    }
    if flags & WILL == 0 && flags & (WILL_QOS | WILL_RETAIN) != 0 {
        // [MQTT-3.1.2-11], [MQTT-3.1.2-13]
        return Err(Violation::malformed("Will QoS or Will Retain is set without a will"));
    }
    Ok(())
}

fn flag(bit: u8, set: bool) -> u8 {
    if set { bit } else { 0 }
}
