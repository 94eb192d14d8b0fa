//! What holds for every packet, and for any bytes at all.

use keelmq_protocol::{Connect, Packet, frame_len};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::generate::version_and_packet;
use crate::{ALL, encoded, seeded};

/// Bytes are either refused with an error code, or mean a packet that can be passed on.
fn is_refused_or_stable(bytes: &[u8]) {
    let frame = frame_len(bytes).ok().flatten().and_then(|len| bytes.get(..len)).unwrap_or(bytes);
    let announced = Connect::version_of(frame);
    for &version in ALL {
        match Packet::decode(frame, version) {
            Ok(Packet::Connect(connect)) if announced != Some(connect.version) => {
                panic!("announced {announced:?}")
            }
            Ok(packet) => {
                assert_eq!(Packet::decode(&encoded(&packet, version), version), Ok(packet))
            }
            Err(violation) => assert!(violation.reason.is_error()),
        }
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn a_packet_decodes_to_what_was_encoded((version, packet) in version_and_packet()) {
        let mut stream = b"earlier".to_vec();
        packet.encode(version, &mut stream);
        let frame = stream.strip_prefix(b"earlier").unwrap();
        prop_assert_eq!(frame_len(frame), Ok(Some(frame.len())));
        if let Packet::Publish(publish) = &packet {
            prop_assert_eq!(publish.head().packet_len(version), frame.len());
        }
        prop_assert_eq!(Packet::decode(frame, version), Ok(packet));
    }

    #[test]
    fn a_packet_that_is_too_large_loses_its_reason_string_or_is_not_sent((version, packet) in version_and_packet()) {
        let (full, mut out) = (encoded(&packet, version), Vec::new());
        prop_assert!(packet.encode_within(version, full.len(), &mut out));
        prop_assert_eq!(&out, &full);

        out.clear();
        let has_reason_string = |packet: &Packet| format!("{packet:?}").contains("reason_string: Some");
        prop_assert_eq!(packet.encode_within(version, full.len() - 1, &mut out), has_reason_string(&packet));
        if has_reason_string(&packet) {
            prop_assert!(out.len() < full.len() && !has_reason_string(&Packet::decode(&out, version)?));
        } else {
            prop_assert!(out.is_empty());
        }
    }

    #[test]
    fn damaged_packets_never_panic(
        (version, packet) in version_and_packet(),
        damage in vec((any::<Index>(), prop_oneof![0..0x30u8, any::<u8>()]), 1..6),
    ) {
        let mut bytes = encoded(&packet, version);
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
            is_refused_or_stable(&bytes);
        }
    }

    #[test]
    fn arbitrary_bytes_never_panic(first: u8, body in vec(prop_oneof![0..3u8, any::<u8>()], 0..24)) {
        is_refused_or_stable(&body);
        for first in [first, first & 0xF0, first & 0xF0 | 2] {
            is_refused_or_stable(&[&[first, body.len() as u8], &body[..]].concat());
        }
    }
}
