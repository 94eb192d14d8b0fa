//! Packets as one line each. Text from the wire is escaped and cut short; passwords are hidden.

use std::fmt::{self, Display, Formatter};

use super::{Ack, Connect, Packet, Publish, Version};

const SHOWN_BYTES: usize = 48;
const SHOWN_CHARS: usize = 160;

impl Display for Version {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V31 => "3.1",
            Self::V311 => "3.1.1",
            Self::V5 => "5",
        })
    }
}

impl Display for Packet {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connect(p) => connect(f, p),
            Self::Connack(p) => {
                write!(f, "CONNACK reason={:#04x} session_present={}", p.reason, p.session_present)
            }
            Self::Publish(p) => publish(f, p),
            Self::Puback(p) => ack(f, "PUBACK", p),
            Self::Pubrec(p) => ack(f, "PUBREC", p),
            Self::Pubrel(p) => ack(f, "PUBREL", p),
            Self::Pubcomp(p) => ack(f, "PUBCOMP", p),
            Self::Subscribe(p) => {
                write!(f, "SUBSCRIBE id={}", p.id)?;
                p.filters.iter().try_for_each(|(filter, options)| {
                    write!(f, " {} options={options:#04x}", Truncated(filter))
                })
            }
            Self::Suback(p) => write!(f, "SUBACK id={} reasons=[{}]", p.id, Hex(&p.reasons)),
            Self::Unsubscribe(p) => {
                write!(f, "UNSUBSCRIBE id={}", p.id)?;
                p.filters.iter().try_for_each(|filter| write!(f, " {}", Truncated(filter)))
            }
            Self::Unsuback(p) => write!(f, "UNSUBACK id={} reasons=[{}]", p.id, Hex(&p.reasons)),
            Self::Pingreq => f.write_str("PINGREQ"),
            Self::Pingresp => f.write_str("PINGRESP"),
            Self::Disconnect(p) => write!(f, "DISCONNECT reason={:#04x}", p.code),
            Self::Auth(p) => write!(f, "AUTH reason={:#04x}", p.code),
            // The credentials of a hand-made CONNECT come after its first twelve bytes.
            Self::Raw(bytes) if bytes.len() > 12 && bytes[0] >> 4 == 1 => {
                write!(f, "bytes {} ...", Hex(&bytes[..12]))
            }
            Self::Raw(bytes) => write!(f, "bytes {}", Hex(bytes)),
        }?;
        self.properties()
            .into_iter()
            .flat_map(|list| &list.0)
            .try_for_each(|p| write!(f, " {{{}}}", Truncated(p)))
    }
}

fn connect(f: &mut Formatter<'_>, p: &Connect) -> fmt::Result {
    write!(
        f,
        "CONNECT v{} {} clean={} keep_alive={}",
        p.version,
        Truncated(&p.client_id),
        p.clean_start,
        p.keep_alive
    )?;
    if let Some(will) = &p.will {
        write!(
            f,
            " will=({} qos={} retain={} {}",
            Truncated(&will.topic),
            will.qos,
            will.retain,
            Payload(&will.payload)
        )?;
        will.properties
            .0
            .iter()
            .try_for_each(|property| write!(f, " {{{}}}", Truncated(property)))?;
        f.write_str(")")?;
    }
    if let Some(username) = &p.username {
        write!(f, " username={}", Truncated(username))?;
    }
    f.write_str(if p.password.is_some() { " password=***" } else { "" })
}

fn publish(f: &mut Formatter<'_>, p: &Publish) -> fmt::Result {
    write!(f, "PUBLISH {} qos={}", Truncated(&p.topic), p.qos)?;
    if p.qos > 0 {
        write!(f, " id={}", p.id)?;
    }
    let (dup, retain) = (if p.dup { " dup" } else { "" }, if p.retain { " retain" } else { "" });
    write!(f, "{dup}{retain} {}", Payload(&p.payload))
}

fn ack(f: &mut Formatter<'_>, name: &str, ack: &Ack) -> fmt::Result {
    match ack.reason {
        0 => write!(f, "{name} id={}", ack.id),
        reason => write!(f, "{name} id={} reason={reason:#04x}", ack.id),
    }
}

/// The first bytes of a slice in hexadecimal, and its length if there are more.
pub struct Hex<'a>(pub &'a [u8]);

impl Display for Hex<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (index, byte) in self.0.iter().take(SHOWN_BYTES).enumerate() {
            write!(f, "{}{byte:02x}", if index == 0 { "" } else { " " })?;
        }
        if self.0.len() > SHOWN_BYTES { write!(f, " ... ({} bytes)", self.0.len()) } else { Ok(()) }
    }
}

struct Payload<'a>(&'a [u8]);

impl Display for Payload<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "payload=\"{}\"", self.0[..self.0.len().min(SHOWN_BYTES)].escape_ascii())?;
        if self.0.len() > SHOWN_BYTES { write!(f, "... ({} bytes)", self.0.len()) } else { Ok(()) }
    }
}

struct Truncated<T>(T);

impl<T: fmt::Debug> Display for Truncated<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let text = format!("{:?}", self.0);
        let more = if text.chars().nth(SHOWN_CHARS).is_some() { "..." } else { "" };
        write!(f, "{text:.SHOWN_CHARS$}{more}")
    }
}
