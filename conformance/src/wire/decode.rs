//! Bytes to packets.

use super::reader::{Reader, require, variable};
use super::*;

/// The whole length of the packet that `bytes` begins with, once its fixed header is there.
pub fn frame_length(bytes: &[u8]) -> Result<Option<usize>, Malformed> {
    let length = variable(bytes.get(1..).unwrap_or_default())?;
    Ok(length.map(|(remaining, width)| 1 + width + remaining as usize))
}

impl Packet {
    /// Parses exactly one packet from a server, and refuses whatever a server may not send.
    pub fn decode_from_server(frame: &[u8], version: Version) -> Result<Self, Malformed> {
        let packet = Self::decode(frame, version)?;
        server_rules::check(&packet, version)?;
        Ok(packet)
    }

    /// Parses exactly one packet of either direction, checking its layout only.
    pub fn decode(frame: &[u8], version: Version) -> Result<Self, Malformed> {
        let mut input = Reader { bytes: frame, version };
        let first_byte = input.byte()?;
        require(input.variable()? as usize == input.bytes.len(), "the remaining length is wrong")?;
        let packet = match first_byte {
            0x10 => input.connect()?.into(),
            0x20 => input.connack()?.into(),
            0x30..=0x3F => input.publish(first_byte)?.into(),
            0x40 => Self::Puback(input.ack()?),
            0x50 => Self::Pubrec(input.ack()?),
            0x62 => Self::Pubrel(input.ack()?),
            // MQTT 3.1 sets DUP on a repeated PUBREL.
            0x6A if version == Version::V31 => Self::Pubrel(input.ack()?),
            0x70 => Self::Pubcomp(input.ack()?),
            0x82 => Self::Subscribe(Subscribe {
                id: input.two_bytes()?,
                properties: input.properties()?,
                filters: input.until_end(|input| Ok((input.string()?, input.byte()?)))?,
            }),
            0x90 => Self::Suback(input.suback()?),
            0xA2 => Self::Unsubscribe(Unsubscribe {
                id: input.two_bytes()?,
                properties: input.properties()?,
                filters: input.until_end(Reader::string)?,
            }),
            0xB0 => Self::Unsuback(input.suback()?),
            0xC0 => Self::Pingreq,
            0xD0 => Self::Pingresp,
            0xE0 => Self::Disconnect(input.optional_tail()?),
            0xF0 if version == Version::V5 => Self::Auth(input.optional_tail()?),
            _ => {
                return Err(Malformed(format!(
                    "reserved packet type or flags in {first_byte:#04x}"
                )));
            }
        };
        require(input.bytes.is_empty(), "bytes follow the last field")?;
        Ok(packet)
    }
}

impl Reader<'_> {
    fn connect(&mut self) -> Result<Connect, Malformed> {
        self.version = match (self.string()?.as_str(), self.byte()?) {
            ("MQIsdp", 3) => Version::V31,
            ("MQTT", 4) => Version::V311,
            ("MQTT", 5) => Version::V5,
            (name, level) => {
                return Err(Malformed(format!("unknown protocol {name:?}, level {level}")));
            }
        };
        let flags = self.byte()?;
        let flag = |bit: u8| flags & (1 << bit) != 0;
        require(!flag(0) && (flag(2) || flags & 0x38 == 0), "invalid connect flags")?;
        let will = |input: &mut Self| {
            Ok(Will {
                properties: input.properties()?,
                topic: input.string()?,
                payload: input.binary()?,
                qos: flags >> 3 & 3,
                retain: flag(5),
            })
        };
        Ok(Connect {
            version: self.version,
            clean_start: flag(1),
            keep_alive: self.two_bytes()?,
            properties: self.properties()?,
            client_id: self.string()?,
            will: flag(2).then(|| will(self)).transpose()?,
            username: flag(7).then(|| self.string()).transpose()?,
            password: flag(6).then(|| self.binary()).transpose()?,
        })
    }

    fn connack(&mut self) -> Result<Connack, Malformed> {
        let (flags, reason) = (self.byte()?, self.byte()?);
        require(flags <= 1, "reserved CONNACK flags are set")?;
        // A server that has not understood the version refuses it in the layout of MQTT 3.
        let old_layout = self.bytes.is_empty() && reason != 0;
        let properties = if old_layout { Properties::default() } else { self.properties()? };
        Ok(Connack { session_present: flags == 1, reason, properties })
    }

    fn publish(&mut self, flags: u8) -> Result<Publish, Malformed> {
        let qos = flags >> 1 & 3;
        Ok(Publish {
            qos,
            dup: flags & 8 != 0,
            retain: flags & 1 != 0,
            topic: self.string()?,
            id: if qos > 0 { self.two_bytes()? } else { 0 },
            properties: self.properties()?,
            payload: std::mem::take(&mut self.bytes).to_vec(),
        })
    }

    fn ack(&mut self) -> Result<Ack, Malformed> {
        let id = self.two_bytes()?;
        let Reason { code, properties } = self.optional_tail()?;
        Ok(Ack { id, reason: code, properties })
    }

    fn suback(&mut self) -> Result<Suback, Malformed> {
        Ok(Suback {
            id: self.two_bytes()?,
            properties: self.properties()?,
            reasons: self.until_end(Self::byte)?,
        })
    }

    fn optional_tail(&mut self) -> Result<Reason, Malformed> {
        if self.version != Version::V5 || self.bytes.is_empty() {
            return Ok(Reason::default());
        }
        let code = self.byte()?;
        let properties =
            if self.bytes.is_empty() { Properties::default() } else { self.properties()? };
        Ok(Reason { code, properties })
    }

    fn properties(&mut self) -> Result<Properties, Malformed> {
        if self.version != Version::V5 {
            return Ok(Properties::default());
        }
        let length = self.variable()? as usize;
        let mut block = Reader { bytes: self.take(length)?, version: self.version };
        block.until_end(Property::read).map(Properties)
    }
}
