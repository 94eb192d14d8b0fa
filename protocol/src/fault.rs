//! A violation together with the field and the value that have caused it.

use std::fmt;

use crate::Violation;

/// How much of a text is quoted.
const MAX_QUOTED_BYTES: usize = 100;

/// It displays as `the topic contains a wildcard (topic: "a/#")`. It never holds a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault<'a> {
    pub violation: Violation,
    cause: Option<(&'static str, Value<'a>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Value<'a> {
    /// The field is cut short, or is a secret.
    Unquoted,
    /// It may not be UTF-8.
    Text(&'a [u8]),
    Byte(u8),
    Number(usize),
}

impl Violation {
    /// Names the field, and leaves out its value.
    #[cold]
    pub fn in_field<'a>(self, field: &'static str) -> Fault<'a> {
        Fault { violation: self, cause: Some((field, Value::Unquoted)) }
    }

    #[cold]
    pub fn in_text<'a>(
        self,
        field: &'static str,
        text: &'a (impl AsRef<[u8]> + ?Sized),
    ) -> Fault<'a> {
        Fault { violation: self, cause: Some((field, Value::Text(text.as_ref()))) }
    }

    /// For flags and codes, which are shown in hexadecimal.
    #[cold]
    pub fn in_byte<'a>(self, field: &'static str, byte: u8) -> Fault<'a> {
        Fault { violation: self, cause: Some((field, Value::Byte(byte))) }
    }

    #[cold]
    pub fn in_number<'a>(self, field: &'static str, number: impl Into<usize>) -> Fault<'a> {
        Fault { violation: self, cause: Some((field, Value::Number(number.into()))) }
    }
}

impl Fault<'_> {
    /// If no field is named yet, names the packet's first byte, which says what type it has.
    #[cold]
    pub(crate) fn or_in_packet(self, first: u8) -> Self {
        if self.cause.is_some() { self } else { self.violation.in_byte("first byte", first) }
    }
}

impl From<Violation> for Fault<'_> {
    #[cold]
    fn from(violation: Violation) -> Self {
        Self { violation, cause: None }
    }
}

impl fmt::Display for Fault<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.violation.detail)?;
        match self.cause {
            None => Ok(()),
            Some((field, Value::Unquoted)) => write!(f, " ({field})"),
            Some((field, Value::Byte(byte))) => write!(f, " ({field}: 0x{byte:02X})"),
            Some((field, Value::Number(number))) => write!(f, " ({field}: {number})"),
            Some((field, Value::Text(bytes))) => {
                let len = bytes.len().min(MAX_QUOTED_BYTES);
                let more = if len < bytes.len() { "..." } else { "" };
                match str::from_utf8(bytes) {
                    Ok(text) => {
                        write!(f, " ({field}: {:?}{more})", &text[..text.floor_char_boundary(len)])
                    }
                    Err(_) => write!(f, " ({field}: \"{}\"{more})", bytes[..len].escape_ascii()),
                }
            }
        }
    }
}
