//! Each way to break a packet, and the code that it earns.

use keelmq_protocol::{Packet, Properties, Property, Version, frame_len};

use crate::{ALL, SINCE_311, V3, V5, V311, wire};

/// Rows of versions, bytes, reason code, and words of the explanation, which show that the packet
/// was refused for the fault it was given.
#[track_caller]
fn refuses(rows: &[(&[Version], &str, u8, &str)]) {
    for &(versions, words, code, cause) in rows {
        for &version in versions {
            let violation = Packet::decode(&wire(words), version).expect_err(words);
            let as_expected = violation.reason.code() == code && violation.detail.contains(cause);
            assert!(as_expected, "MQTT {version}: {words} gave \"{violation}\"");
        }
    }
}

#[test]
fn a_bad_fixed_header_is_refused_before_its_body_arrives() {
    let invalid = wire("00 01 02 03 04 05 06 07 08 09 0a 0b 0c 0d 0e 0f 36 37 3e 3f");
    for first in 0..=u8::MAX {
        let expected = if invalid.contains(&first) { Err(0x81) } else { Ok(None) };
        assert_eq!(
            frame_len(&[first]).map_err(|violation| violation.reason.code()),
            expected,
            "{first:#04x}"
        );
    }
    assert_eq!(frame_len(&wire("30 ffffffff")).unwrap_err().reason.code(), 0x81);
}

#[test]
fn reserved_flags_are_checked_from_mqtt_3_1_1_on() {
    for (valid, body) in [
        (0x40, "0001"),
        (0x50, "0001"),
        (0x62, "0001"),
        (0x70, "0001"),
        (0x82, "0001 'a 00"),
        (0xA2, "0001 'a"),
        (0xC0, ""),
        (0xE0, ""),
    ] {
        let frame = |first: u8| format!("{first:02x} [ {body} ]");
        for first in (0..16).map(|flags| valid & 0xF0 | flags).filter(|first| *first != valid) {
            refuses(&[(SINCE_311, &frame(first), 0x81, "flags")]);
            let [odd, usual] = [first, valid].map(|first| wire(&frame(first)));
            assert_eq!(
                Packet::decode(&odd, Version::V31),
                Ok(Packet::decode(&usual, Version::V31).unwrap())
            );
        }
    }
    refuses(&[(ALL, "12 [ 'MQTT 04 02 0000 'c ]", 0x81, "flags")]);
    refuses(&[(ALL, "12 [ 'MQTT 05 02 0000 [ ] 'c ]", 0x81, "flags")]);
}

#[test]
fn a_fault_names_its_field_and_its_value_but_no_password() {
    for (words, ending) in [
        ("10 [ 'MQTT 06 02 0000 'c ]", "(protocol level: 6)"),
        ("10 [ 'HTTP 04 02 0000 'c ]", "(protocol name: \"HTTP\")"),
        ("12 [ 'MQTT 04 02 0000 'c ]", "(first byte: 0x12)"),
        ("10 [ 'MQTT 04 03 0000 'c ]", "(connect flags: 0x03)"),
        ("10 [ 'MQTT 04 02 0000 0002 61ff ]", "(client id: \"a\\xff\")"),
        ("10 [ 'MQTT 04 06 0000 'c 'w/# 'p ]", "(will topic: \"w/#\")"),
        ("10 [ 'MQTT 04 c2 0000 'c 0063 'u 'secret ]", "(user name)"),
        ("10 [ 'MQTT 04 c2 0000 'c 'u 0063 'secret ]", "(password)"),
        ("10 [ 'MQTT 04 82 0000 'c 'u 'secret ]", "(bytes left over: 8)"),
        ("10 [ 'MQTT 05 02 0000 [ 21 0000 ] 'c ]", "(property: 0x21)"),
        ("30 [ 'a/+ 00 ]", "(topic: \"a/+\")"),
        ("30 [ 'a [ 11 00000001 ] ]", "(property: 0x11)"),
        ("30 [ 'a 05 01 00 ]", "(property length: 5)"),
        ("40 [ 0001 92 ]", "(reason code: 0x92)"),
        ("82 [ 0001 [ ] 'a 43 ]", "(subscription options: 0x43)"),
        ("a2 [ 0001 [ ] 0002 6100 ]", "(topic filter: \"a\\0\")"),
    ] {
        let fault = Packet::decode_in_detail(&wire(words), Version::V5).unwrap_err().to_string();
        assert!(fault.ends_with(ending), "{words}: {fault}");
    }
}

#[test]
fn bad_frames() {
    refuses(&[
        (ALL, "", 0x81, "as long as"),
        (ALL, "30 05 'a", 0x81, "as long as"),
        (ALL, "c0 00 00", 0x81, "as long as"),
        (ALL, "c0 [ 00 ]", 0x81, "bytes follow"),
        (ALL, "00 00", 0x81, "type 0"),
        (V3, "f0 00", 0x81, "type 15"),
        (V5, "c0 8000", 0x81, "shortest"),
        (V5, "30 84808000 'a 00", 0x81, "shortest"),
        (ALL, "10 8e00 'MQTT 05 02 0000 00 'c", 0x81, "shortest"),
    ]);
}

#[test]
fn bad_connects() {
    refuses(&[
        (ALL, "10 [ 'HTTP 04 02 0000 'c ]", 0x84, "name"),
        (ALL, "10 [ 'MQTT 03 02 0000 'c ]", 0x84, "level"),
        (ALL, "10 [ 'MQTT 06 02 0000 'c ]", 0x84, "level"),
        (ALL, "10 [ 'MQTT 85 02 0000 [ ] 'c ]", 0x84, "level"),
        (ALL, "10 [ 'MQIsdp 04 02 0000 'c ]", 0x84, "level"),
        (ALL, "10 [ 'MQTT 04 03 0000 'c ]", 0x81, "reserved"),
        (ALL, "10 [ 'MQTT 05 03 0000 [ ] 'c ]", 0x81, "reserved"),
        (ALL, "10 [ 'MQTT 04 0a 0000 'c ]", 0x81, "without a will"),
        (ALL, "10 [ 'MQTT 04 22 0000 'c ]", 0x81, "without a will"),
        (ALL, "10 [ 'MQTT 04 1e 0000 'c 'w 'p ]", 0x81, "QoS is 3"),
        (ALL, "10 [ 'MQTT 04 06 0000 'c ]", 0x81, "ends"),
        (ALL, "10 [ 'MQTT 04 06 0000 'c 'w/# 'p ]", 0x90, "wildcard"),
        (ALL, "10 [ 'MQTT 04 06 0000 'c ' 'p ]", 0x90, "empty"),
        (ALL, "10 [ 'MQTT 04 42 0000 'c 'p ]", 0x81, "without a user name"),
        (ALL, "10 [ 'MQTT 04 82 0000 'c ]", 0x81, "ends"),
        (ALL, "10 [ 'MQTT 04 c2 0000 'c 'u ]", 0x81, "ends"),
        (ALL, "10 [ 'MQTT 04 02 0000 'c 'u ]", 0x81, "bytes follow"),
        (ALL, "10 [ 'MQTT 04 00 0000 ' ]", 0x85, "client id"),
        (ALL, "10 [ 'MQIsdp 03 02 0000 ' ]", 0x85, "client id"),
        (ALL, "10 [ 'MQTT 05 02 0000 [ 21 0000 ] 'c ]", 0x82, "Receive Maximum"),
        (ALL, "10 [ 'MQTT 05 02 0000 [ 27 00000000 ] 'c ]", 0x82, "Packet Size"),
        (ALL, "10 [ 'MQTT 05 02 0000 [ 17 02 ] 'c ]", 0x82, "0 or 1"),
        (ALL, "10 [ 'MQTT 05 02 0000 [ 19 02 ] 'c ]", 0x82, "0 or 1"),
        (ALL, "10 [ 'MQTT 05 02 0000 [ 16 'd ] 'c ]", 0x82, "without a method"),
    ]);
}

#[test]
fn bad_publishes() {
    refuses(&[
        (ALL, "36 [ 'a 0001 00 ]", 0x81, "QoS is 3"),
        (SINCE_311, "38 [ 'a 00 ]", 0x81, "DUP"),
        (ALL, "32 [ 'a 0000 00 ]", 0x82, "identifier is 0"),
        (ALL, "32 [ 'a 00 ]", 0x81, "ends"),
        (ALL, "30 [ 0005 61 ]", 0x81, "ends"),
        (ALL, "30 [ 'a/+ 00 ]", 0x90, "wildcard"),
        (ALL, "30 [ 'a/long/topic/# 00 ]", 0x90, "wildcard"),
        (ALL, "30 [ ' 00 ]", 0x82, "no alias"),
        (V5, "30 [ 'a ]", 0x81, "ends"),
        (V5, "30 [ 'a 05 01 00 ]", 0x81, "ends"),
        (V5, "30 [ 'a [ 02 0000 ] 0000 ]", 0x81, "ends"),
        (V5, "30 [ 'a 8000 ]", 0x81, "shortest"),
        (V5, "30 [ 'a [ 23 0000 ] ]", 0x94, "alias is 0"),
        (V5, "30 [ 'a [ 0b 00 ] ]", 0x82, "identifier is 0"),
        (V5, "30 [ 'a [ 0b ffffffff01 ] ]", 0x81, "four bytes"),
        (V5, "30 [ 'a [ 01 02 ] ]", 0x82, "0 or 1"),
        (V5, "30 [ 'a [ 08 'r/+ ] ]", 0x82, "response topic"),
        (V5, "30 [ 'a [ 08 ' ] ]", 0x82, "response topic"),
    ]);
}

#[test]
fn bad_subscribes_and_unsubscribes() {
    refuses(&[
        (V311, "82 [ 0001 ]", 0x82, "no topic filter"),
        (V5, "82 [ 0001 [ ] ]", 0x82, "no topic filter"),
        (V311, "a2 [ 0001 ]", 0x82, "no topic filter"),
        (V5, "a2 [ 0001 [ ] ]", 0x82, "no topic filter"),
        (ALL, "82 [ 0000 ]", 0x82, "identifier is 0"),
        (ALL, "a2 [ 0000 ]", 0x82, "identifier is 0"),
        (V3, "82 [ 0001 'a ]", 0x81, "ends"),
        (V3, "82 [ 0001 'a 03 ]", 0x81, "QoS is 3"),
        (V311, "82 [ 0001 'a 04 ]", 0x81, "reserved"),
        (V5, "82 [ 0001 [ ] 'a 03 ]", 0x82, "QoS 3"),
        (V5, "82 [ 0001 [ ] 'a 30 ]", 0x82, "Retain Handling"),
        (V5, "82 [ 0001 [ ] 'a 40 ]", 0x81, "reserved"),
        (V5, "82 [ 0001 [ ] 'a 80 ]", 0x81, "reserved"),
        (V5, "82 [ 0001 [ ] '$share/g/a 04 ]", 0x82, "No Local"),
        (V5, "82 [ 0001 [ 0b 00 ] 'a 00 ]", 0x82, "identifier is 0"),
    ]);
}

#[test]
fn bad_answers() {
    refuses(&[
        (SINCE_311, "20 [ 02 00 00 ]", 0x81, "reserved"),
        (V311, "20 [ 01 05 ]", 0x82, "session is present"),
        (V5, "20 [ 01 87 [ ] ]", 0x82, "session is present"),
        (V3, "20 [ 00 06 ]", 0x82, "reserved"),
        (V5, "20 [ 00 00 ]", 0x81, "ends"),
        (V5, "20 [ 00 8e [ ] ]", 0x82, "reason code"),
        (V5, "20 [ 00 00 [ 24 02 ] ]", 0x82, "0 or 1"),
        (V5, "20 [ 00 00 [ 21 0000 ] ]", 0x82, "Receive Maximum"),
        (V5, "20 [ 00 00 [ 27 00000000 ] ]", 0x82, "Packet Size"),
        (ALL, "40 [ 0000 ]", 0x82, "identifier is 0"),
        (ALL, "50 [ 00 ]", 0x81, "ends"),
        (V3, "40 [ 0001 00 ]", 0x81, "bytes follow"),
        (V5, "40 [ 0001 00 [ ] 00 ]", 0x81, "bytes follow"),
        (V5, "40 [ 0001 92 ]", 0x82, "reason code"),
        (V5, "62 [ 0001 80 ]", 0x82, "reason code"),
        (V5, "70 [ 0001 ff ]", 0x82, "reason code"),
        (V3, "90 [ 0001 87 ]", 0x82, "reserved"),
        (V5, "90 [ 0001 [ ] 03 ]", 0x82, "reason code"),
        (V5, "90 [ 0001 [ ] ]", 0x82, "no reason code"),
        (V3, "b0 [ 0001 00 ]", 0x81, "bytes follow"),
        (V5, "b0 [ 0001 [ ] 01 ]", 0x82, "reason code"),
        (V3, "e0 [ 00 ]", 0x81, "bytes follow"),
        (V5, "e0 [ 01 ]", 0x82, "reason code"),
        (V5, "f0 [ 80 [ 15 'm ] ]", 0x82, "reason code"),
        (V5, "f0 [ 18 [ ] ]", 0x82, "no authentication method"),
    ]);
}

#[test]
fn every_string_must_be_utf8_without_nul() {
    let places = [
        "10 [ 'MQTT 05 02 0000 [ ] _ ]",
        "10 [ 'MQTT 05 82 0000 [ ] 'c _ ]",
        "10 [ 'MQTT 05 06 0000 [ ] 'c [ ] _ 'p ]",
        "10 [ 'MQTT 05 02 0000 [ 15 _ ] 'c ]",
        "30 [ _ [ ] ]",
        "30 [ 'a [ 03 _ ] ]",
        "30 [ 'a [ 08 _ ] ]",
        "30 [ 'a [ 26 _ 'v ] ]",
        "30 [ 'a [ 26 'k _ ] ]",
        "40 [ 0001 00 [ 1f _ ] ]",
        "82 [ 0001 [ ] _ 00 ]",
        "a2 [ 0001 [ ] _ ]",
        "e0 [ 00 [ 26 'k _ ] ]",
    ];
    let faults = [
        ("0002 6100", "U+0000"),
        ("0003 eda080", "UTF-8"),
        ("0002 c080", "UTF-8"),
        ("0001 e2", "UTF-8"),
    ];
    for place in places {
        for (string, cause) in faults {
            refuses(&[(V5, &place.replace('_', string), 0x81, cause)]);
        }
    }
}

/// Table 2-4 of the standard, against all 256 identifiers.
#[test]
fn a_property_is_accepted_only_where_it_belongs_and_only_once() {
    let places = [
        ("10 [ 'MQTT 05 02 0000 [ _ ] 'c ]", "11 15 16 17 19 21 22 26 27", "26"),
        ("10 [ 'MQTT 05 06 0000 [ ] 'c [ _ ] 'w 'p ]", "01 02 03 08 09 18 26", "26"),
        ("20 [ 00 00 [ _ ] ]", "11 12 13 15 16 1a 1c 1f 21 22 24 25 26 27 28 29 2a", "26"),
        ("30 [ 'a [ _ ] ]", "01 02 03 08 09 0b 23 26", "0b 26"),
        ("40 [ 0001 00 [ _ ] ]", "1f 26", "26"),
        ("50 [ 0001 00 [ _ ] ]", "1f 26", "26"),
        ("62 [ 0001 00 [ _ ] ]", "1f 26", "26"),
        ("70 [ 0001 00 [ _ ] ]", "1f 26", "26"),
        ("82 [ 0001 [ _ ] 'a 00 ]", "0b 26", "26"),
        ("90 [ 0001 [ _ ] 00 ]", "1f 26", "26"),
        ("a2 [ 0001 [ _ ] 'a ]", "26", "26"),
        ("b0 [ 0001 [ _ ] 00 ]", "1f 26", "26"),
        ("e0 [ 00 [ _ ] ]", "11 1c 1f 26", "26"),
        ("f0 [ 18 [ _ ] ]", "15 16 1f 26", "26"),
    ];
    for (place, allowed, repeatable) in places {
        for id in 0..=u8::MAX {
            let value = match id {
                0x02 | 0x11 | 0x18 | 0x27 => "00000001",
                0x13 | 0x21..=0x23 => "0001",
                0x03 | 0x08 | 0x09 | 0x12 | 0x15 | 0x16 | 0x1A | 0x1C | 0x1F => "'x",
                0x26 => "'k 'v",
                _ => "01",
            };
            let method = if wire(allowed).contains(&0x15) && id != 0x15 { "15 'm" } else { "" };
            let once = place.replace('_', &format!("{method} {id:02x} {value}"));
            let twice = place.replace('_', &format!("{method} {id:02x} {value} {id:02x} {value}"));
            if !wire(allowed).contains(&id) {
                refuses(&[(V5, &once, 0x81, "not allowed")]);
            } else if wire(repeatable).contains(&id) {
                Packet::decode(&wire(&twice), Version::V5).expect(&twice);
            } else {
                Packet::decode(&wire(&once), Version::V5).expect(&once);
                refuses(&[(V5, &twice, 0x82, "twice")]);
            }
        }
    }
}

#[test]
fn properties_cannot_be_built_invalid() {
    let code = |properties: &[Property]| {
        Properties::build(properties.iter().copied()).unwrap_err().reason.code()
    };
    assert_eq!(code(&[Property::ContentType("a"), Property::ContentType("b")]), 0x82);
    assert_eq!(code(&[Property::ResponseTopic("#")]), 0x82);
    assert_eq!(code(&[Property::User("k", "\0")]), 0x81);
    assert_eq!(code(&[Property::CorrelationData(&[0; 65_536])]), 0x81);
    assert_eq!(Properties::from_bytes(&wire("23 0001")).unwrap_err().reason.code(), 0x81);
}

#[test]
fn a_payload_is_held_to_its_format_indicator() {
    for (utf8, payload, expected) in
        [(true, "c3a9", Ok(())), (true, "c3", Err(0x99)), (false, "c3", Ok(()))]
    {
        let properties = Properties::build([Property::PayloadIsUtf8(utf8)]).unwrap();
        assert_eq!(
            properties.check(&wire(payload)).map_err(|violation| violation.reason.code()),
            expected
        );
    }
}
