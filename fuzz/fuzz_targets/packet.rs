//! No bytes make the decoder panic, and whatever it accepts survives being encoded again.

#![no_main]

use keelmq_protocol::{Connect, Packet, Properties, Version, frame_len};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let whole = frame_len(data).ok().flatten().and_then(|len| data.get(..len));
    // Most mutations spoil the length, so the input is also tried as a first byte and a body.
    for frame in [whole.unwrap_or(data), &framed(data)] {
        for version in [Version::V31, Version::V311, Version::V5] {
            check(frame, version);
        }
    }
});

fn framed(data: &[u8]) -> Vec<u8> {
    let Some((&first, body)) = data.split_first() else { return Vec::new() };
    let (mut frame, mut len) = (vec![first], body.len());
    while len >= 0x80 {
        frame.push(len as u8 | 0x80);
        len >>= 7;
    }
    frame.push(len as u8);
    frame.extend_from_slice(body);
    frame
}

fn check(frame: &[u8], version: Version) {
    let announced = Connect::version_of(frame);
    let packet = match Packet::decode_in_detail(frame, version) {
        Ok(packet) => packet,
        Err(fault) => {
            assert!(!fault.to_string().contains(char::is_control));
            return assert!(fault.violation.reason.is_error());
        }
    };
    let mut again = Vec::new();
    packet.encode(version, &mut again);
    assert_eq!(frame_len(&again), Ok(Some(again.len())));
    assert_eq!(Packet::decode(&again, version).as_ref(), Ok(&packet));

    let mut terse = Vec::new();
    if packet.encode_within(version, again.len() - 1, &mut terse) {
        assert!(terse.len() < again.len());
        assert_eq!(Packet::decode(&terse, version).map(|terse| terse.name()), Ok(packet.name()));
    } else {
        assert!(terse.is_empty());
    }

    match &packet {
        Packet::Connect(connect) => assert_eq!(announced, Some(connect.version)),
        Packet::Publish(publish) => {
            assert_eq!(publish.head().packet_len(version), again.len());
            assert_eq!(
                Properties::build(publish.properties.iter()).as_ref(),
                Ok(&publish.properties)
            );
        }
        _ => {}
    }
}
