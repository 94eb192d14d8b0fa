//! Invalid packets, made by changing the bytes of valid ones.

use crate::wire::{Packet, Version, frame};

/// Stands in a string for the three bytes that [`with_marked`] puts there.
pub(super) const MARK: &str = "\u{FFFD}";

pub(super) fn with_first_byte(
    packet: impl Into<Packet>,
    version: Version,
    first_byte: u8,
) -> Packet {
    let mut bytes = packet.into().encode(version);
    bytes[0] = first_byte;
    bytes.into()
}

/// Edits what follows the fixed header, and corrects the remaining length.
pub(super) fn with_body(
    packet: impl Into<Packet>,
    version: Version,
    edit: impl FnOnce(&mut Vec<u8>),
) -> Packet {
    let mut header = packet.into().encode(version);
    let continued = header[1..].iter().take_while(|byte| *byte & 0x80 != 0).count();
    let mut body = header.split_off(2 + continued);
    edit(&mut body);
    frame(header[0], &body).into()
}

pub(super) fn with_marked(packet: Packet, version: Version, bytes: &[u8; 3]) -> Packet {
    with_body(packet, version, |body| {
        let at = body.windows(3).position(|window| window == MARK.as_bytes());
        body[at.expect("the case has put a mark in its packet")..][..3].copy_from_slice(bytes);
    })
}
