//! The few packets of the hot path, read in place and written without allocating.

use crate::bench::Error;

pub const PUBLISH: u8 = 3;
pub const PUBACK: u8 = 4;
pub const PUBREC: u8 = 5;
pub const PUBREL: u8 = 6;
pub const PUBCOMP: u8 = 7;
pub const SUBACK: u8 = 9;
pub const PINGRESP: u8 = 13;
pub const DISCONNECT: u8 = 14;

pub const ACKNOWLEDGEMENT_BYTES: usize = 4;
pub const PINGREQ_PACKET: [u8; 2] = [0xC0, 0];

/// One packet, borrowed from the read buffer.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    header: u8,
    pub body: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Takes the first packet off `input`, unless it is incomplete.
    #[inline]
    pub fn take(input: &mut &'a [u8]) -> Result<Option<Self>, Error> {
        let Some((&header, rest)) = input.split_first() else { return Ok(None) };
        let Some((length, rest)) = varint(rest)? else { return Ok(None) };
        let Some((body, rest)) = rest.split_at_checked(length) else { return Ok(None) };
        *input = rest;
        Ok(Some(Self { header, body }))
    }

    pub fn kind(self) -> u8 {
        self.header >> 4
    }

    pub fn qos(self) -> u8 {
        (self.header >> 1) & 3
    }

    /// The packet id of an acknowledgement. One that carries a failure ends the run.
    #[inline]
    pub fn acknowledged_id(self) -> Result<[u8; 2], Error> {
        match *self.body {
            [_, _, reason @ 0x80..=0xFF, ..] => Err(Error::Refused(reason)),
            [high, low, ..] => Ok([high, low]),
            _ => Err(Error::Protocol("an acknowledgement without a packet id")),
        }
    }

    /// The packet id (zero at QoS 0) and payload of a PUBLISH, unless it is malformed.
    #[inline]
    pub fn publish(self, has_properties: bool) -> Option<([u8; 2], &'a [u8])> {
        let (topic_length, rest) = self.body.split_first_chunk()?;
        let rest = rest.get(usize::from(u16::from_be_bytes(*topic_length))..)?;
        let (id, rest) = if self.qos() == 0 { (&[0; 2], rest) } else { rest.split_first_chunk()? };
        let (properties, rest) = if has_properties { varint(rest).ok()?? } else { (0, rest) };
        Some((*id, rest.get(properties..)?))
    }

    /// What to make of a packet that its receiver has no use for.
    pub fn unsolicited(self) -> Result<(), Error> {
        match self.kind() {
            PINGRESP => Ok(()),
            DISCONNECT => Err(Error::Disconnected(self.body.first().copied().unwrap_or(0))),
            _ => Err(Error::Protocol("a packet that nothing had asked for")),
        }
    }
}

#[inline]
fn varint(bytes: &[u8]) -> Result<Option<(usize, &[u8])>, Error> {
    let mut value = 0;
    for at in 0..4 {
        let Some(byte) = bytes.get(at) else { return Ok(None) };
        value |= usize::from(byte & 0x7F) << (7 * at);
        if byte & 0x80 == 0 {
            return Ok(Some((value, &bytes[at + 1..])));
        }
    }
    Err(Error::Protocol("a length of more than four bytes"))
}

/// A PUBACK, PUBREC, PUBREL or PUBCOMP, in the short form that every version accepts.
pub fn acknowledgement(kind: u8, [high, low]: [u8; 2]) -> [u8; ACKNOWLEDGEMENT_BYTES] {
    let flags = if kind == PUBREL { 2 } else { 0 };
    [kind << 4 | flags, 2, high, low]
}
