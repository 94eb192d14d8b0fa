//! No bytes from a broker make the conformance tools' decoder panic, and whatever it accepts
//! survives being encoded again and prints as one line of plain text.

#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../conformance/src/wire/mod.rs"]
mod wire;

use wire::{Packet, Version, frame, frame_length};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let whole = frame_length(data).ok().flatten().and_then(|length| data.get(..length));
    // Most mutations spoil the length, so the input is also tried as a first byte and a body.
    let framed = data.split_first().map(|(&first, body)| frame(first, body)).unwrap_or_default();
    for bytes in [whole.unwrap_or(data), &framed] {
        for version in [Version::V31, Version::V311, Version::V5] {
            check(bytes, version);
        }
    }
});

fn check(bytes: &[u8], version: Version) {
    let from_server = Packet::decode_from_server(bytes, version);
    let Ok(packet) = Packet::decode(bytes, version) else { return assert!(from_server.is_err()) };
    assert!(from_server.is_err() || from_server.as_ref() == Ok(&packet));
    assert!(!packet.to_string().contains(char::is_control));

    let again = packet.encode(version);
    assert_eq!(frame_length(&again), Ok(Some(again.len())));
    assert_eq!(Packet::decode(&again, version), Ok(packet));
}
