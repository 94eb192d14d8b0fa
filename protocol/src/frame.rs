//! The fixed header, which says what a packet is and where it ends.

use crate::wire::{PADDED_VARINT, split_varint};
use crate::{Fault, Version, Violation, kind};

pub(crate) const TYPE_BITS: u8 = 0xF0;
pub(crate) const DUP: u8 = 0x08;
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
pub(crate) fn split(frame: &[u8], version: Version) -> Result<(u8, &[u8]), Violation> {
    const WRONG_LENGTH: Violation =
        Violation::malformed("the packet is not as long as its header says");
    let (&first, rest) = frame.split_first().ok_or(WRONG_LENGTH)?;
    check_first_byte(first)?;
    let whole = split_varint(rest)?.filter(|(remaining, body)| *remaining as usize == body.len());
    let (_, body) = whole.ok_or(WRONG_LENGTH)?;
    match rest[..rest.len() - body.len()] {
        // Small devices write every length in two bytes, which only MQTT 5 forbids.
        [_, .., 0] if version_of(frame, version) == Version::V5 => Err(PADDED_VARINT),
        _ => Ok((first, body)),
    }
}

/// The first byte of any packet but a PUBLISH, as one of the constants in [`kind`].
pub(crate) fn kind_of(frame: &[u8], version: Version) -> Result<u8, Fault<'_>> {
    let (first, flagged) = (frame[0], [kind::PUBREL, kind::SUBSCRIBE, kind::UNSUBSCRIBE]);
    let kind = flagged.into_iter().find(|kind| (kind ^ first) & TYPE_BITS == 0);
    let kind = kind.unwrap_or(first & TYPE_BITS);
    // MQTT 3.1 leaves these flags unused, apart from DUP on a repeat.
    if first == kind || version_of(frame, version) == Version::V31 {
        return Ok(kind);
    }
    // [MQTT-2.1.3-1], [MQTT-3.6.1-1], [MQTT-3.8.1-1], [MQTT-3.10.1-1]
    Err(Violation::malformed("the fixed header's reserved flags are wrong").into())
}

/// A CONNECT names its own version. Any other packet has that of its connection.
#[cold]
fn version_of(frame: &[u8], of_connection: Version) -> Version {
    crate::Connect::version_of(frame).unwrap_or(of_connection)
}

/// Refuses what no version allows.
#[inline]
fn check_first_byte(first: u8) -> Result<(), Violation> {
    match first {
        0x00..0x10 => Err(Violation::malformed("packet type 0 is reserved")),
        _ if first & (TYPE_BITS | 0b0110) == kind::PUBLISH | 0b0110 => Err(QOS_3), // [MQTT-3.3.1-4]
        _ => Ok(()),
    }
}
