//! The fixed header, which says what a packet is and where it ends.

use crate::Violation;
use crate::wire::split_varint;

pub(crate) const TYPE_BITS: u8 = 0xF0;
pub(crate) const DUP: u8 = 0x08;
pub(crate) const RESERVED_FLAGS: Violation =
    Violation::malformed("the fixed header's reserved flags are wrong");
pub(crate) const QOS_3: Violation = Violation::malformed("a QoS is 3");

/// The length of the first packet in `buf`, header included, or `None` until its fixed header is
/// complete. The packet may be longer than `buf`, and than the caller is willing to accept.
#[inline]
pub fn frame_len(buf: &[u8]) -> Result<Option<usize>, Violation> {
    let Some((&first, rest)) = buf.split_first() else { return Ok(None) };
    check_first_byte(first)?;
    Ok(split_varint(rest)?.map(|(remaining, body)| buf.len() - body.len() + remaining as usize))
}

/// Splits exactly one packet into its first byte and its body.
#[inline]
pub(crate) fn split(frame: &[u8]) -> Result<(u8, &[u8]), Violation> {
    const WRONG_LENGTH: Violation =
        Violation::malformed("the packet is not as long as its header says");
    let (&first, rest) = frame.split_first().ok_or(WRONG_LENGTH)?;
    check_first_byte(first)?;
    match split_varint(rest)? {
        Some((remaining, body)) if remaining as usize == body.len() => Ok((first, body)),
        _ => Err(WRONG_LENGTH),
    }
}

/// Refuses what no version allows.
#[inline]
fn check_first_byte(first: u8) -> Result<(), Violation> {
    match (first >> 4, first & !TYPE_BITS) {
        (3, flags) if flags & 0b0110 == 0b0110 => Err(QOS_3), // [MQTT-3.3.1-4]
        (3, _) => Ok(()),
        (0, _) => Err(Violation::malformed("packet type 0 is reserved")),
        // MQTT 3.1 sets DUP when it repeats a PUBREL, SUBSCRIBE or UNSUBSCRIBE.
        (6 | 8 | 10, flags) if flags & !DUP == 0b0010 => Ok(()),
        (6 | 8 | 10, _) | (_, 1..) => Err(RESERVED_FLAGS), // [MQTT-2.1.3-1]
        (_, 0) => Ok(()),
    }
}
