//! The versions and ciphers in a client's hello. rustls does not show those of one that it refuses.

use std::fmt;

use tokio_rustls::rustls::CipherSuite;

pub const TLS_1_2: u16 = 0x0303;
pub const TLS_1_3: u16 = 0x0304;

const HANDSHAKE_RECORD: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const RANDOM_BYTES: usize = 32;
const SUPPORTED_VERSIONS: u16 = 43;
const MAX_CIPHERS_SHOWN: usize = 8;

#[derive(Debug, PartialEq)]
pub struct Offer {
    pub newest_version: u16,
    pub ciphers: Vec<CipherSuite>,
}

/// What is left of the input.
struct Reader<'a>(&'a [u8]);

impl Offer {
    /// `None` unless `bytes` start with a hello, of which the end may be missing.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (mut records, mut hello) = (Reader(bytes), Vec::new());
        while let Some([HANDSHAKE_RECORD, 3, _]) = records.take(3) {
            hello.extend(records.list(2)?.0);
        }
        match (bytes, &hello[..]) {
            (_, [CLIENT_HELLO, _, _, _, body @ ..]) => Self::parse_hello(Reader(body)),
            ([0x80..=0xFF, _, CLIENT_HELLO, body @ ..], _) => Self::parse_ssl2_hello(Reader(body)),
            _ => None,
        }
    }

    /// RFC 8446, section 4.1.2.
    fn parse_hello(mut hello: Reader) -> Option<Self> {
        let version = hello.number(2)?;
        hello.take(RANDOM_BYTES)?;
        let _session = hello.list(1)?;
        let ciphers = hello.list(2)?.numbers().map(CipherSuite::from).collect();
        Some(Self { newest_version: newest_listed(hello).unwrap_or(version), ciphers })
    }

    /// RFC 5246, appendix E.2. Its ciphers have three bytes, and those of TLS start with 0.
    fn parse_ssl2_hello(mut hello: Reader) -> Option<Self> {
        let (newest_version, len) = (hello.number(2)?, hello.number(2)?);
        let _other_lengths = hello.take(4)?;
        let of_tls = hello.take(len.into())?.as_chunks().0.iter().filter_map(|it| match *it {
            [0, high, low] => Some(u16::from_be_bytes([high, low]).into()),
            _ => None,
        });
        Some(Self { newest_version, ciphers: of_tls.collect() })
    }

    pub fn version_name(&self) -> String {
        match self.newest_version.to_be_bytes() {
            [0, 2] => "SSL 2".into(),
            [3, 0] => "SSL 3".into(),
            [3, minor] => format!("TLS 1.{}", minor - 1),
            _ => format!("version {:#06x}", self.newest_version),
        }
    }
}

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.ciphers.iter().filter_map(CipherSuite::as_str);
        let names = Vec::from_iter(names.filter(|name| !name.ends_with("_SCSV")));
        let (shown, more) = names.split_at(names.len().min(MAX_CIPHERS_SHOWN));
        write!(f, "{} with ", self.version_name())?;
        match (shown, more.len()) {
            ([], _) => write!(f, "no known cipher"),
            (_, 0) => write!(f, "{}", shown.join(", ")),
            (_, more) => write!(f, "{} and {more} more", shown.join(", ")),
        }
    }
}

/// Looks at what follows the ciphers. A client of TLS 1.3 lists its versions in an extension.
fn newest_listed(mut rest: Reader) -> Option<u16> {
    let _compression = rest.list(1)?;
    let mut extensions = rest.list(2)?;
    loop {
        let (kind, mut body) = (extensions.number(2)?, extensions.list(2)?);
        if kind == SUPPORTED_VERSIONS {
            return body.list(1)?.numbers().filter(|version| *version <= TLS_1_3).max();
        }
    }
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn number(&mut self, len: usize) -> Option<u16> {
        Some(self.take(len)?.iter().fold(0, |number, byte| number << 8 | u16::from(*byte)))
    }

    /// As much as is there of a list whose length comes first, in `len_bytes`.
    fn list(&mut self, len_bytes: usize) -> Option<Self> {
        let len = usize::from(self.number(len_bytes)?);
        self.take(len.min(self.0.len())).map(Self)
    }

    fn numbers(mut self) -> impl Iterator<Item = u16> {
        std::iter::from_fn(move || self.number(2))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// TLS 1.3 after a reserved value, and two ciphers.
    fn hello() -> Vec<u8> {
        let rest = b"\0\0\x04\0\x2f\0\x8c\x01\0\0\x0d\0\x17\0\0\0\x2b\0\x05\x04\x7a\x7a\x03\x04";
        [&b"\x01\0\0\x3a\x03\x03"[..], &[7; RANDOM_BYTES], rest].concat()
    }

    fn in_records(hello: &[u8], size: usize) -> Vec<u8> {
        let record = |part: &[u8]| [&[22, 3, 1, 0, part.len() as u8], part].concat();
        hello.chunks(size).flat_map(record).collect()
    }

    #[test]
    fn a_hello_is_read_from_records_of_any_size() {
        for size in 1..=hello().len() {
            assert_eq!(
                Offer::parse(&in_records(&hello(), size)).unwrap().to_string(),
                "TLS 1.3 with TLS_RSA_WITH_AES_128_CBC_SHA, TLS_PSK_WITH_AES_128_CBC_SHA"
            );
        }
    }

    proptest! {
        #[test]
        fn a_damaged_hello_gives_a_short_line_or_none(
            changes in vec((0..67usize, any::<u8>()), 0..6),
            len in 0..=67usize,
        ) {
            let mut bytes = in_records(&hello(), 255);
            changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            prop_assert!(Offer::parse(&bytes[..len]).is_none_or(|it| it.to_string().len() < 600));
        }
    }
}
