//! Writes MQTT's data types: integers, strings and binary data.

use super::Version;

pub(super) struct Writer<'a> {
    pub bytes: &'a mut Vec<u8>,
    pub version: Version,
}

impl Writer<'_> {
    pub fn with_length(&mut self, body: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.bytes.len();
        body(self);
        let end = self.bytes.len();
        self.variable(&u32::try_from(end - start).expect("a packet is under 4 GiB"));
        let length_bytes = self.bytes.len() - end;
        self.bytes[start..].rotate_right(length_bytes);
        self
    }

    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    pub fn byte(&mut self, value: &u8) -> &mut Self {
        self.bytes.push(*value);
        self
    }

    pub fn two_bytes(&mut self, value: &u16) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn four_bytes(&mut self, value: &u32) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn variable(&mut self, value: &u32) -> &mut Self {
        let mut rest = *value;
        while rest > 0x7F {
            self.bytes.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.byte(&(rest as u8))
    }

    pub fn binary(&mut self, value: &[u8]) -> &mut Self {
        let length = u16::try_from(value.len()).expect("a field holds at most 65,535 bytes");
        self.two_bytes(&length).raw(value)
    }

    pub fn string(&mut self, value: &str) -> &mut Self {
        self.binary(value.as_bytes())
    }
}
