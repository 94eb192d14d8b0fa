//! Packets to bytes.

use super::writer::Writer;
use super::{Ack, Connect, Packet, Properties, Publish, Reason, Version};

impl Packet {
    /// The packet's bytes.
    ///
    /// # Panics
    /// If a string or binary field is longer than its two-byte length can say.
    pub fn encode(&self, version: Version) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.encode_into(version, &mut bytes);
        bytes
    }

    /// Appends what [`Packet::encode`] returns. A CONNECT uses its own version.
    pub fn encode_into(&self, version: Version, bytes: &mut Vec<u8>) {
        let mut out = Writer { bytes, version };
        match self {
            Self::Connect(connect) => {
                out.version = connect.version;
                out.packet(0x10, |out| out.connect(connect))
            }
            Self::Connack(p) => out.packet(0x20, |out| {
                out.raw(&[p.session_present.into(), p.reason]).properties(&p.properties);
            }),
            Self::Publish(publish) => out.publish(publish),
            Self::Puback(ack) => out.ack(0x40, ack),
            Self::Pubrec(ack) => out.ack(0x50, ack),
            Self::Pubrel(ack) => out.ack(0x62, ack),
            Self::Pubcomp(ack) => out.ack(0x70, ack),
            Self::Subscribe(p) => out.packet(0x82, |out| {
                out.two_bytes(&p.id).properties(&p.properties);
                for (filter, options) in &p.filters {
                    out.string(filter).byte(options);
                }
            }),
            Self::Suback(p) => out.packet(0x90, |out| {
                out.two_bytes(&p.id).properties(&p.properties).raw(&p.reasons);
            }),
            Self::Unsubscribe(p) => out.packet(0xA2, |out| {
                out.two_bytes(&p.id).properties(&p.properties);
                for filter in &p.filters {
                    out.string(filter);
                }
            }),
            Self::Unsuback(p) => out.packet(0xB0, |out| {
                out.two_bytes(&p.id).properties(&p.properties).raw(&p.reasons);
            }),
            Self::Pingreq => out.raw(&[0xC0, 0]),
            Self::Pingresp => out.raw(&[0xD0, 0]),
            Self::Disconnect(reason) => out.reason(0xE0, reason),
            Self::Auth(reason) => out.reason(0xF0, reason),
            Self::Raw(raw) => out.raw(raw),
        };
    }
}

/// Any first byte, a correct remaining length, and any body.
pub fn frame(first_byte: u8, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Writer { bytes: &mut bytes, version: Version::V5 }.packet(first_byte, |out| {
        out.raw(body);
    });
    bytes
}

/// `data` behind its two-byte length, as strings and binary data are written.
pub fn prefixed(data: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    Writer { bytes: &mut bytes, version: Version::V5 }.binary(data.as_ref());
    bytes
}

impl Writer<'_> {
    fn connect(&mut self, connect: &Connect) {
        let (name, level) = match connect.version {
            Version::V31 => ("MQIsdp", 3),
            Version::V311 => ("MQTT", 4),
            Version::V5 => ("MQTT", 5),
        };
        let will = connect.will.as_ref();
        let flags = u8::from(connect.username.is_some()) << 7
            | u8::from(connect.password.is_some()) << 6
            | will.map_or(0, |will| u8::from(will.retain) << 5 | (will.qos & 3) << 3 | 1 << 2)
            | u8::from(connect.clean_start) << 1;
        self.string(name).raw(&[level, flags]).two_bytes(&connect.keep_alive);
        self.properties(&connect.properties).string(&connect.client_id);
        if let Some(will) = will {
            self.properties(&will.properties).string(&will.topic).binary(&will.payload);
        }
        if let Some(username) = &connect.username {
            self.string(username);
        }
        if let Some(password) = &connect.password {
            self.binary(password);
        }
    }

    fn publish(&mut self, publish: &Publish) -> &mut Self {
        let flags = u8::from(publish.dup) << 3 | (publish.qos & 3) << 1 | u8::from(publish.retain);
        self.packet(0x30 | flags, |out| {
            out.string(&publish.topic);
            if publish.qos > 0 {
                out.two_bytes(&publish.id);
            }
            out.properties(&publish.properties).raw(&publish.payload);
        })
    }

    fn ack(&mut self, first_byte: u8, ack: &Ack) -> &mut Self {
        self.packet(first_byte, |out| {
            out.two_bytes(&ack.id).optional_tail(ack.reason, &ack.properties)
        })
    }

    fn reason(&mut self, first_byte: u8, reason: &Reason) -> &mut Self {
        self.packet(first_byte, |out| out.optional_tail(reason.code, &reason.properties))
    }

    /// A reason code and properties, both left out when they say nothing.
    fn optional_tail(&mut self, code: u8, properties: &Properties) {
        if self.version == Version::V5 && (code != 0 || !properties.0.is_empty()) {
            self.byte(&code).properties(properties);
        }
    }

    fn properties(&mut self, properties: &Properties) -> &mut Self {
        if self.version != Version::V5 {
            return self;
        }
        self.with_length(|out| properties.0.iter().for_each(|property| property.write(out)))
    }

    fn packet(&mut self, first_byte: u8, body: impl FnOnce(&mut Self)) -> &mut Self {
        self.byte(&first_byte).with_length(body)
    }
}
