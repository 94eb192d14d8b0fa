//! MQTT's data types as bytes: integers, strings and binary data.

use crate::{Fault, PacketId, Reason, Violation};

/// The largest packet size to announce or accept. It is the largest Remaining Length: the
/// standard allows five bytes more in all, but widely used clients refuse a larger figure.
pub const MAX_PACKET_SIZE: usize = 268_435_455;

/// The most bytes that a string or a binary field can hold.
pub(crate) const MAX_FIELD_LEN: usize = u16::MAX as usize;

/// The most filters in one packet. A client can send one in four bytes, but acting on it takes
/// locks and a log record.
const MAX_LIST_LEN: u32 = 65_535;

pub(crate) const CONTAINS_NUL: Violation = Violation::malformed("a string contains U+0000");
pub(crate) const PADDED_VARINT: Violation =
    Violation::malformed("a variable byte integer is not in its shortest form"); // [MQTT-1.5.5-1]
const TRUNCATED: Violation = Violation::malformed("the packet ends in the middle of a field");

/// The part of a packet that has not been read yet.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Violation> {
        self.0.split_off(..len).ok_or(TRUNCATED)
    }

    #[inline]
    pub fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Violation> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8, Violation> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16, Violation> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32, Violation> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn varint(&mut self) -> Result<u32, Violation> {
        let (value, rest) = split_varint(self.0)?.ok_or(TRUNCATED)?;
        let len = std::mem::replace(&mut self.0, rest).len() - rest.len();
        if len > varint_len(value as usize) { Err(PADDED_VARINT) } else { Ok(value) }
    }

    pub fn bool(&mut self) -> Result<bool, Violation> {
        match self.u8()? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(Violation::protocol("a property that must be 0 or 1 is neither")),
        }
    }

    #[inline]
    pub fn packet_id(&mut self) -> Result<PacketId, Violation> {
        const ZERO: Violation = Violation::protocol("the packet identifier is 0"); // [MQTT-2.2.1-3]
        PacketId::new(self.u16()?).ok_or(ZERO)
    }

    #[inline]
    pub fn binary(&mut self) -> Result<&'a [u8], Violation> {
        let len = self.u16()?;
        self.take(len.into())
    }

    pub fn string(&mut self) -> Result<&'a str, Violation> {
        string(self.binary()?)
    }

    /// Like [`Self::string`], and an error names the `field`.
    ///
    /// If its length is wrong, the field takes in the next one, which may be a password. So an error
    /// quotes it only up to the first control character, as which the next field's length begins.
    pub fn string_in(&mut self, field: &'static str) -> Result<&'a str, Fault<'a>> {
        let bytes = self.binary().map_err(|why| why.in_field(field))?;
        let quoted = || bytes.split_inclusive(u8::is_ascii_control).next().unwrap_or_default();
        string(bytes).map_err(|why| why.in_text(field, quoted()))
    }

    /// Reads the reason code of a packet of this `kind`.
    #[inline]
    pub fn reason(&mut self, kind: u8) -> Result<Reason, Fault<'a>> {
        let code = self.u8()?;
        Reason::decode(code, kind).map_err(|why| why.in_byte("reason code", code))
    }

    /// Reads items up to the end of the packet. An item can be eight times the size of
    /// its bytes, so they are checked and counted first, and no more than that is allocated.
    /// `if_empty` is the error for no items, unless that is allowed.
    pub fn list<T>(
        &mut self,
        if_empty: Option<&'static str>,
        read: impl Fn(&mut Self) -> Result<T, Fault<'a>>,
    ) -> Result<Vec<T>, Fault<'a>> {
        let (mut ahead, mut count) = (*self, 0u32);
        while !ahead.is_empty() {
            read(&mut ahead)?;
            count += 1;
            if count > MAX_LIST_LEN {
                let detail = "the packet has more than 65,535 topic filters";
                return Err(Violation::new(Reason::QuotaExceeded, detail).into());
            }
        }
        if_empty.map_or(Ok(count), |detail| nonzero(count, detail))?;
        let mut items = Vec::with_capacity(count as usize);
        while !self.is_empty() {
            items.push(read(self)?);
        }
        Ok(items)
    }
}

fn string(bytes: &[u8]) -> Result<&str, Violation> {
    if bytes.contains(&0) {
        return Err(CONTAINS_NUL); // [MQTT-1.5.4-2]
    }
    utf8(bytes)
}

/// Refuses surrogates and overlong forms [MQTT-1.5.4-1], and keeps a byte order mark [MQTT-1.5.4-3].
#[inline]
pub(crate) fn utf8(bytes: &[u8]) -> Result<&str, Violation> {
    str::from_utf8(bytes).map_err(|_| Violation::malformed("a string is not well-formed UTF-8"))
}

/// Passes on a number for which the standard forbids zero.
pub(crate) fn nonzero<T: Copy + Into<u32>>(value: T, detail: &'static str) -> Result<T, Violation> {
    if value.into() == 0 { Err(Violation::protocol(detail)) } else { Ok(value) }
}

/// A Variable Byte Integer and what follows it, or `None` if `bytes` ends first.
#[inline]
pub(crate) fn split_varint(bytes: &[u8]) -> Result<Option<(u32, &[u8])>, Violation> {
    let mut value = 0;
    for index in 0..4 {
        let Some(&byte) = bytes.get(index) else { return Ok(None) };
        value |= u32::from(byte & 0x7F) << (7 * index);
        if byte < 0x80 {
            return Ok(Some((value, &bytes[index + 1..])));
        }
    }
    Err(Violation::malformed("a variable byte integer is longer than four bytes"))
}

#[inline]
pub(crate) fn varint_len(value: usize) -> usize {
    match value {
        0..0x80 => 1,
        0x80..0x4000 => 2,
        0x4000..0x20_0000 => 3,
        _ => 4,
    }
}

/// A value with one encoding: integers are big-endian, strings and bytes follow their length.
pub(crate) trait Put: Copy {
    fn put(self, out: &mut Vec<u8>);
}

/// A number that is written as a Variable Byte Integer.
#[derive(Clone, Copy)]
pub(crate) struct Varint(pub usize);

impl Put for Varint {
    #[inline]
    fn put(self, out: &mut Vec<u8>) {
        let mut value = self.0;
        assert!(value <= MAX_PACKET_SIZE, "{value} does not fit a variable byte integer");
        while value >= 0x80 {
            out.push(value as u8 | 0x80);
            value >>= 7;
        }
        out.push(value as u8);
    }
}

impl Put for bool {
    fn put(self, out: &mut Vec<u8>) {
        out.push(self.into());
    }
}

impl Put for u16 {
    #[inline]
    fn put(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.to_be_bytes());
    }
}

impl Put for u32 {
    #[inline]
    fn put(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.to_be_bytes());
    }
}

impl Put for &[u8] {
    #[inline]
    fn put(self, out: &mut Vec<u8>) {
        u16::try_from(self.len()).expect("an MQTT field holds at most 65,535 bytes").put(out);
        out.extend_from_slice(self);
    }
}

impl Put for &str {
    fn put(self, out: &mut Vec<u8>) {
        self.as_bytes().put(out);
    }
}

/// Writes what `body` writes, preceded by its length as a Variable Byte Integer.
pub(crate) fn put_sized(out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    body(out);
    let len = out.len() - start;
    Varint(len).put(out);
    out[start..].rotate_left(len);
}

/// Writes a whole packet, given its first byte and its body.
pub(crate) fn put_packet(out: &mut Vec<u8>, first: u8, body: impl FnOnce(&mut Vec<u8>)) {
    out.push(first);
    put_sized(out, body);
}
