//! Reads MQTT's data types: integers, strings and binary data.

use super::Version;

/// Why bytes are not a packet that their sender may send.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub String);

pub(super) fn require(condition: bool, fault: &str) -> Result<(), Malformed> {
    if condition { Ok(()) } else { Err(Malformed(fault.to_owned())) }
}

/// The part of a packet that has not been read yet.
pub(super) struct Reader<'a> {
    pub bytes: &'a [u8],
    pub version: Version,
}

impl<'a> Reader<'a> {
    pub fn until_end<T>(
        &mut self,
        item: impl Fn(&mut Self) -> Result<T, Malformed>,
    ) -> Result<Vec<T>, Malformed> {
        std::iter::from_fn(|| (!self.bytes.is_empty()).then(|| item(self))).collect()
    }

    pub fn take(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.bytes.split_off(..count).ok_or_else(cut_short)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.take(N)?.try_into().map_err(|_| cut_short())
    }

    pub fn byte(&mut self) -> Result<u8, Malformed> {
        self.bytes.split_off_first().copied().ok_or_else(cut_short)
    }

    pub fn two_bytes(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn four_bytes(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn variable(&mut self) -> Result<u32, Malformed> {
        let (value, width) = variable(self.bytes)?.ok_or_else(cut_short)?;
        let padded = matches!(self.take(width)?, [_, .., 0]);
        require(
            !padded || self.version != Version::V5,
            "a variable byte integer is longer than it needs to be",
        )?;
        Ok(value)
    }

    pub fn binary(&mut self) -> Result<Vec<u8>, Malformed> {
        let length = self.two_bytes()?;
        self.take(length.into()).map(<[u8]>::to_vec)
    }

    pub fn string(&mut self) -> Result<String, Malformed> {
        let text = String::from_utf8(self.binary()?)
            .map_err(|_| Malformed("a string is not UTF-8".into()))?;
        require(!text.contains('\0'), "a string contains U+0000")?;
        Ok(text)
    }
}

fn cut_short() -> Malformed {
    Malformed("a field is cut short".into())
}

/// A variable byte integer and its width, or `None` if it is cut short.
pub(super) fn variable(bytes: &[u8]) -> Result<Option<(u32, usize)>, Malformed> {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(4).enumerate() {
        value |= u32::from(byte & 0x7F) << (7 * index);
        if byte & 0x80 == 0 {
            return Ok(Some((value, index + 1)));
        }
    }
    require(bytes.len() < 4, "a variable byte integer is longer than four bytes")?;
    Ok(None)
}
