//! Characters that are legal in a string, but that client libraries hang up on.
//!
//! A server that passed them on would let one publisher block a subscriber's session for good, since
//! the message is sent again at each connection (MQTT 5, section 5.4.9).

/// Whether `text` holds a control character or a non-character (MQTT 5, section 1.5.4).
#[inline]
pub fn has_disallowed_character(text: &str) -> bool {
    !is_printable_ascii(text.as_bytes()) && text.chars().any(is_disallowed)
}

/// Paho for Python also fails on a byte order mark, in a property but not in a topic.
#[inline]
pub fn is_safe_in_property(text: &str) -> bool {
    is_printable_ascii(text.as_bytes())
        || !text.chars().any(|character| is_disallowed(character) || character == '\u{feff}')
}

fn is_disallowed(character: char) -> bool {
    let code = u32::from(character);
    character.is_control() || matches!(code, 0xFDD0..=0xFDEF) || code & 0xFFFE == 0xFFFE
}

/// Looks at eight bytes at a time, since every publish comes through here.
#[inline]
fn is_printable_ascii(bytes: &[u8]) -> bool {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let is_printable = |chunk: &[u8; 8]| {
        let word = u64::from_ne_bytes(*chunk);
        // One of the two sets the top bit of a byte unless it is from 0x20 to 0x7E.
        (word.wrapping_sub(ONES * 0x20) | word.wrapping_add(ONES)) & (ONES * 0x80) == 0
    };
    match bytes.last_chunk() {
        Some(last) => is_printable(last) && bytes.as_chunks().0.iter().all(is_printable),
        None => bytes.iter().all(|byte| matches!(byte, 0x20..=0x7E)),
    }
}
