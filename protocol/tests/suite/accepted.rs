//! Valid packets, byte for byte.

use keelmq_protocol::*;

use crate::{ALL, ID, SINCE_311, V3, V5, V31, V311, encoded, wire};

#[track_caller]
fn reads(versions: &[Version], words: &str, packet: &Packet) {
    let bytes = wire(words);
    for &version in versions {
        assert_eq!(frame_len(&bytes), Ok(Some(bytes.len())));
        assert_eq!(Packet::decode(&bytes, version).as_ref(), Ok(packet), "MQTT {version}: {words}");
    }
}

#[track_caller]
fn writes(versions: &[Version], words: &str, packet: &Packet) {
    for &version in versions {
        assert_eq!(encoded(packet, version), wire(words), "MQTT {version}: {words}");
    }
}

#[track_caller]
fn both(versions: &[Version], words: &str, packet: &Packet) {
    reads(versions, words, packet);
    writes(versions, words, packet);
}

fn connect<'a>(version: Version, change: impl FnOnce(&mut Connect<'a>)) -> Packet<'a> {
    let mut connect = Connect { version, client_id: "c", ..Connect::default() };
    change(&mut connect);
    Packet::Connect(Box::new(connect))
}

fn connack(session_present: bool, reason: Reason) -> Packet<'static> {
    Packet::ConnAck(Box::new(ConnAck { session_present, reason, ..ConnAck::default() }))
}

#[test]
fn connect_names_its_own_version() {
    for (words, version, bridge) in [
        ("10 [ 'MQIsdp 03 02 0000 'c ]", Version::V31, false),
        ("10 [ 'MQIsdp 83 02 0000 'c ]", Version::V31, true),
        ("10 [ 'MQTT 04 02 0000 'c ]", Version::V311, false),
        ("10 [ 'MQTT 84 02 0000 'c ]", Version::V311, true),
        ("10 [ 'MQTT 05 02 0000 [ ] 'c ]", Version::V5, false),
    ] {
        both(ALL, words, &connect(version, |c| c.bridge = bridge));
        assert_eq!(Connect::version_of(&wire(words)), Some(version));
    }
    assert_eq!(Connect::version_of(&wire("10 7f 'MQTT 05 ff")), Some(Version::V5));
    assert_eq!(Connect::version_of(&wire("10 [ 'MQTT 06 ]")), Some(Version::V5));
    for words in ["", "10", "10 [ 'MQTT ]", "10 [ 'MQTT 02 ]", "30 [ 'MQTT 05 ]"] {
        assert_eq!(Connect::version_of(&wire(words)), None, "{words}");
    }
}

#[test]
fn connect_carries_every_field() {
    let properties = Properties::build([Property::ContentType("t")]).unwrap();
    let (qos, expiry_secs) = (QoS::ExactlyOnce, Some(9));
    let will = Will {
        topic: "w",
        payload: b"off",
        qos,
        retain: true,
        delay_secs: 8,
        expiry_secs,
        properties,
    };
    let full = Connect {
        version: Version::V5,
        bridge: false,
        clean_start: false,
        keep_alive_secs: 65_535,
        client_id: "c",
        will: Some(will),
        username: Some("u"),
        password: Some(&[0xFF, 0]),
        session_expiry_secs: Some(1),
        receive_maximum: Some(2),
        maximum_packet_size: Some(3),
        topic_alias_maximum: Some(4),
        request_response_information: Some(true),
        request_problem_information: Some(false),
        auth_method: Some("m"),
        auth_data: Some(b"d"),
        broker_id: None,
    };
    let words = "10 [ 'MQTT 05 f4 ffff [ 11 00000001 21 0002 27 00000003 22 0004 19 01 17 00 15 'm 16 'd ] \
                 'c [ 18 00000008 02 00000009 03 't ] 'w 'off 'u 0002 ff00 ]";
    both(ALL, words, &Packet::Connect(Box::new(full.clone())));
    let old = Packet::Connect(Box::new(Connect { version: Version::V311, ..full }));
    writes(ALL, "10 [ 'MQTT 04 f4 ffff 'c 'w 'off 'u 0002 ff00 ]", &old);
}

#[test]
fn unusual_connects_are_accepted() {
    let empty_login =
        connect(Version::V311, |c| (c.username, c.password) = (Some(""), Some(&b""[..])));
    both(ALL, "10 [ 'MQTT 04 c2 0000 'c ' ' ]", &empty_login);
    both(ALL, "10 [ 'MQTT 04 02 0000 ' ]", &connect(Version::V311, |c| c.client_id = ""));
    both(
        ALL,
        "10 [ 'MQTT 05 42 0000 [ ] 'c 'p ]",
        &connect(Version::V5, |c| c.password = Some(b"p")),
    );
    both(
        ALL,
        "10 [ 'MQTT 05 00 0000 [ ] ' ]",
        &connect(Version::V5, |c| (c.client_id, c.clean_start) = ("", false)),
    );
    reads(ALL, "10 [ 'MQTT 05 02 0000 [ 26 'k 'v 26 'k 'v ] 'c ]", &connect(Version::V5, |_| {}));
}

#[test]
fn mqtt_31_keeps_its_liberties() {
    reads(V31, "10 [ 'MQIsdp 03 c2 0000 'c ]", &connect(Version::V31, |_| {}));
    reads(
        V31,
        "10 [ 'MQIsdp 03 c2 0000 'c 'u ]",
        &connect(Version::V31, |c| c.username = Some("u")),
    );
    reads(V31, "10 [ 'MQIsdp 03 2b 0000 'c ]", &connect(Version::V31, |_| {}));
    reads(V31, "6a [ 0107 ]", &Packet::PubRel(Ack::new(ID)));
    let filters = vec![("a", SubscriptionOptions::default())];
    reads(
        V31,
        "8a [ 0107 'a 00 ]",
        &Packet::Subscribe(Subscribe { id: ID, subscription_id: None, filters }),
    );
    reads(V31, "aa [ 0107 'a ]", &Packet::Unsubscribe(Unsubscribe { id: ID, filters: vec!["a"] }));
    reads(V31, "20 [ ff 00 ]", &connack(false, Reason::Success));
    writes(V31, "20 [ 00 00 ]", &connack(true, Reason::Success));
}

#[test]
fn connack_is_worded_for_each_version() {
    both(V311, "20 [ 01 00 ]", &connack(true, Reason::Success));
    both(V5, "20 [ 01 00 [ ] ]", &connack(true, Reason::Success));
    both(V3, "20 [ 00 01 ]", &connack(false, Reason::UnsupportedProtocolVersion));
    reads(V5, "20 [ 00 01 ]", &connack(false, Reason::UnsupportedProtocolVersion));
    both(V3, "20 [ 00 02 ]", &connack(false, Reason::ClientIdentifierNotValid));
    both(V3, "20 [ 00 03 ]", &connack(false, Reason::ServerUnavailable));
    both(V3, "20 [ 00 04 ]", &connack(false, Reason::BadUserNameOrPassword));
    both(V3, "20 [ 00 05 ]", &connack(false, Reason::NotAuthorized));
    writes(V3, "20 [ 00 05 ]", &connack(true, Reason::Banned));
    writes(V3, "20 [ 00 03 ]", &connack(false, Reason::UnspecifiedError));
    writes(V5, "20 [ 00 8a [ ] ]", &connack(true, Reason::Banned));
    assert_eq!(Reason::MalformedPacket.v3_connack_code(), None);

    let up_to =
        |qos| Packet::ConnAck(Box::new(ConnAck { maximum_qos: Some(qos), ..ConnAck::default() }));
    both(V5, "20 [ 00 00 [ 24 00 ] ]", &up_to(QoS::AtMostOnce));
    both(V5, "20 [ 00 00 [ 24 01 ] ]", &up_to(QoS::AtLeastOnce));
    writes(V5, "20 [ 00 00 [ ] ]", &up_to(QoS::ExactlyOnce));
}

#[test]
fn publish_carries_every_field() {
    let plain = Publish { topic: "a/b", payload: &[0, 0xFF], ..Publish::default() };
    both(V3, "30 [ 'a/b 00ff ]", &Packet::Publish(plain.clone()));
    both(V5, "30 [ 'a/b [ ] 00ff ]", &Packet::Publish(plain.clone()));
    let aliased = Publish { alias: Some(1), ..Publish::default() };
    both(V5, "30 [ ' [ 23 0001 ] ]", &Packet::Publish(aliased));

    let travelling = [
        Property::User("k", "2"),
        Property::PayloadIsUtf8(false),
        Property::ContentType("t"),
        Property::ResponseTopic("r"),
        Property::CorrelationData(&[0]),
        Property::User("k", "1"),
    ];
    let properties = Properties::build(travelling).unwrap();
    assert!(properties.iter().eq(travelling));
    let full = Packet::Publish(Publish {
        dup: true,
        qos: QoS::ExactlyOnce,
        retain: true,
        id: Some(ID),
        alias: Some(5),
        expiry_secs: Some(6),
        subscription_ids: [1, 128, 268_435_455].into_iter().collect(),
        properties,
        ..plain
    });
    let ordered = "02 00000006 23 0005 0b 01 0b 8001 0b ffffff7f 26 'k '2 01 00 03 't 08 'r 09 0001 00 26 'k '1";
    let mixed = "26 'k '2 0b 01 01 00 03 't 23 0005 0b 8001 08 'r 09 0001 00 02 00000006 26 'k '1 0b ffffff7f";
    both(V5, &format!("3d [ 'a/b 0107 [ {ordered} ] 00ff ]"), &full);
    reads(V5, &format!("3d [ 'a/b 0107 [ {mixed} ] 00ff ]"), &full);
    writes(V3, "3d [ 'a/b 0107 00ff ]", &full);
}

#[test]
fn topics_arrive_byte_for_byte() {
    for topic in [
        "z/Living room 1.0",
        "/a",
        "a//b",
        "a/",
        "/",
        " ",
        "\u{feff}a",
        "küche/温度/𪛔",
        "$x",
        "\u{1}\u{ffff}",
    ] {
        let words = format!("30 [ {:04x} {} ]", topic.len(), hex::encode(topic));
        both(V3, &words, &Packet::Publish(Publish { topic, ..Publish::default() }));
    }
}

#[test]
fn acks_take_their_shortest_form() {
    type Wrap = fn(Ack<'static>) -> Packet<'static>;
    let kinds: [(&str, Wrap, &str, Reason); 4] = [
        ("40", Packet::PubAck, "10", Reason::NoMatchingSubscribers),
        ("50", Packet::PubRec, "97", Reason::QuotaExceeded),
        ("62", Packet::PubRel, "92", Reason::PacketIdentifierNotFound),
        ("70", Packet::PubComp, "92", Reason::PacketIdentifierNotFound),
    ];
    for (first, wrap, code, reason) in kinds {
        both(ALL, &format!("{first} [ 0107 ]"), &wrap(Ack::new(ID)));
        for rest in ["00", "00 [ ]", "00 [ 26 'k 'v ]"] {
            reads(V5, &format!("{first} [ 0107 {rest} ]"), &wrap(Ack::new(ID)));
        }
        both(
            V5,
            &format!("{first} [ 0107 {code} ]"),
            &wrap(Ack { id: ID, reason, reason_string: None }),
        );
        let explained = wrap(Ack { id: ID, reason, reason_string: Some("why") });
        both(V5, &format!("{first} [ 0107 {code} [ 1f 'why ] ]"), &explained);
        writes(V3, &format!("{first} [ 0107 ]"), &explained);
    }
}

#[test]
fn subscriptions_and_their_answers() {
    let (qos, retain_handling) = (QoS::AtLeastOnce, RetainHandling::Never);
    let first =
        SubscriptionOptions { qos, no_local: true, retain_as_published: false, retain_handling };
    let (qos, retain_handling) = (QoS::ExactlyOnce, RetainHandling::IfNew);
    let second =
        SubscriptionOptions { qos, no_local: false, retain_as_published: true, retain_handling };
    let filters = vec![("a/#", first), ("not#valid", second)];
    let subscribe = Packet::Subscribe(Subscribe { id: ID, subscription_id: Some(300), filters });
    both(V5, "82 [ 0107 [ 0b ac02 ] 'a/# 25 'not#valid 1a ]", &subscribe);
    writes(V3, "82 [ 0107 'a/# 01 'not#valid 02 ]", &subscribe);

    let reasons = vec![Reason::Success, Reason::granted(QoS::ExactlyOnce), Reason::NotAuthorized];
    let suback = Packet::SubAck(SubAck { id: ID, reasons, reason_string: Some("why") });
    both(V5, "90 [ 0107 [ 1f 'why ] 00 02 87 ]", &suback);
    writes(V3, "90 [ 0107 00 02 80 ]", &suback);

    let unsubscribe = Packet::Unsubscribe(Unsubscribe { id: ID, filters: vec!["a", "+"] });
    both(V5, "a2 [ 0107 [ ] 'a '+ ]", &unsubscribe);
    both(V3, "a2 [ 0107 'a '+ ]", &unsubscribe);

    let reasons = vec![Reason::Success, Reason::NoSubscriptionExisted];
    let unsuback = Packet::UnsubAck(UnsubAck { id: ID, reasons, reason_string: None });
    both(V5, "b0 [ 0107 [ ] 00 11 ]", &unsuback);
    writes(V3, "b0 [ 0107 ]", &unsuback);
}

#[test]
fn pings_disconnects_and_auth() {
    both(ALL, "c0 00", &Packet::PingReq);
    both(ALL, "d0 00", &Packet::PingResp);
    both(ALL, "e0 00", &Packet::Disconnect(Disconnect::default()));
    let with_will =
        Disconnect { reason: Reason::DisconnectWithWillMessage, ..Disconnect::default() };
    reads(V5, "e0 [ 04 ]", &Packet::Disconnect(with_will));
    both(V5, "e0 [ 04 [ ] ]", &Packet::Disconnect(with_will));
    let (session_expiry_secs, server_reference, reason_string) = (Some(1), Some("b"), Some("why"));
    let full = Disconnect {
        reason: Reason::ServerMoved,
        session_expiry_secs,
        server_reference,
        reason_string,
    };
    both(V5, "e0 [ 9d [ 11 00000001 1c 'b 1f 'why ] ]", &Packet::Disconnect(full));
    writes(V3, "e0 00", &Packet::Disconnect(full));

    both(V5, "f0 00", &Packet::Auth(Auth::default()));
    let auth = Auth {
        reason: Reason::ContinueAuthentication,
        method: Some("m"),
        data: Some(b"d"),
        reason_string,
    };
    both(V5, "f0 [ 18 [ 15 'm 16 'd 1f 'why ] ]", &Packet::Auth(auth));
    writes(V3, "", &Packet::Auth(auth));
}

#[test]
fn a_frame_has_a_length_as_soon_as_its_header_is_complete() {
    for (header, remaining) in [
        ("30 7f", 127),
        ("30 8001", 128),
        ("30 ff7f", 16_383),
        ("30 808001", 16_384),
        ("30 ffff7f", 2_097_151),
        ("30 80808001", 2_097_152),
        ("30 ffffff7f", MAX_PACKET_SIZE),
    ] {
        let header = wire(header);
        assert_eq!(frame_len(&header), Ok(Some(header.len() + remaining)));
        (0..header.len()).for_each(|len| assert_eq!(frame_len(&header[..len]), Ok(None)));

        for (&version, around_payload) in SINCE_311.iter().zip([3, 4]) {
            let head = PublishHead {
                topic: b"a",
                payload_len: remaining - around_payload,
                ..PublishHead::default()
            };
            let mut out = Vec::new();
            head.encode(version, &mut out);
            assert!(out.starts_with(&header));
            assert_eq!(head.packet_len(version), header.len() + remaining);
        }
    }
    assert_eq!(frame_len(&wire("c0 00 c0 00")), Ok(Some(2)));
}

#[test]
fn a_reason_string_gives_way_to_the_peers_size_limit() {
    let ack =
        Packet::PubAck(Ack { id: ID, reason: Reason::NotAuthorized, reason_string: Some("why") });
    for (max_size, words) in
        [(12, "40 [ 0107 87 [ 1f 'why ] ]"), (11, "40 [ 0107 87 ]"), (5, "40 [ 0107 87 ]"), (4, "")]
    {
        let mut out = wire("c0 00");
        assert_eq!(ack.encode_within(Version::V5, max_size, &mut out), !words.is_empty());
        assert_eq!(out, wire(&format!("c0 00 {words}")));
    }
}

#[test]
fn a_reason_string_is_cut_to_what_a_string_can_be() {
    let explained = |text| Packet::PubAck(Ack { reason_string: Some(text), ..Ack::new(ID) });
    let long = "é".repeat(40_000);
    for (given, sent) in [(long.as_str(), &long[..65_534]), ("a\0b", "a")] {
        let bytes = encoded(&explained(given), Version::V5);
        assert_eq!(Packet::decode(&bytes, Version::V5), Ok(explained(sent)));
    }
}
