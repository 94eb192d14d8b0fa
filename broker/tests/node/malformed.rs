//! A bad packet costs its connection, and one line of the log.

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{
    Connect, Packet, Property, Publish, Subscribe, Version, frame, prefixed,
};

use crate::harness::{Broker, Setup, Stop, VERSIONS, each};

/// Packets with their reason codes.
fn faults(version: Version) -> Vec<(Packet, u8)> {
    let mut faults = vec![
        (vec![0x00, 0].into(), 0x81),
        (vec![0x30, 0xFF, 0xFF, 0xFF, 0xFF, 0x01].into(), 0x81),
        (frame(0x30, &[0, 9, b'a']).into(), 0x81),
        (frame(0x30, &[prefixed(b"\xC0\x80"), vec![0]].concat()).into(), 0x81),
        (Publish::new("a\0b", "").into(), 0x81),
        (Publish::new("a", "").qos(3).id(1).into(), 0x81),
        (Publish::new("a", "").qos(1).id(0).into(), 0x82),
        (Publish::new("a/#", "").into(), 0x90),
        (Connect::new(version, "again").into(), 0x82),
        (Packet::Pingresp, 0x82),
    ];
    if version != Version::V31 {
        faults.extend([
            (frame(0x60, &[0, 1]).into(), 0x81),
            (Subscribe::default().id(1).into(), 0x82),
        ]);
    }
    if version == Version::V5 {
        let with = |property| Publish::new("a", "").with(property);
        faults.extend([
            (with(Property::SessionExpiry(1)).into(), 0x81),
            (with(Property::MessageExpiry(1)).with(Property::MessageExpiry(2)).into(), 0x82),
            (with(Property::SubscriptionId(1)).into(), 0x82),
            (with(Property::TopicAlias(0)).into(), 0x94),
        ]);
    }
    faults
}

#[test]
fn a_malformed_packet_gets_its_code_and_one_log_line() {
    each(VERSIONS, async |version| {
        let mut broker = Broker::start("").await;
        let mut bystander = broker.subscriber(Connect::new(version, "bystander"), "#", 1).await;
        let id = |index| format!("faulty-{index:02}");
        for (index, (packet, code)) in faults(version).into_iter().enumerate() {
            let mut client = broker.connect(Connect::new(version, id(index))).await;
            client.queue(packet.clone());
            client.queue(Publish::new("after/the/fault", "x"));
            let told = client.expect_closed().await.unwrap();
            let told = told.map(|it| (it.code, it.properties.reason_string().is_some()));
            assert_eq!(told, (version == Version::V5).then_some((code, true)), "for {packet}");
        }
        broker.expect_no_more(&mut bystander, "end", 1).await;
        broker.stop(Stop::Term).await;
        for index in 0..faults(version).len() {
            let lines = broker.lines_with(&[&id(index)]);
            assert_eq!(lines.len(), 1, "for {}: {lines:?}", id(index));
        }
    });
}

#[tokio::test]
async fn a_bad_first_packet_is_refused_and_logged_once() {
    let level =
        |level| frame(0x10, &[prefixed("MQTT"), vec![level, 2, 0, 0], prefixed("c")].concat());
    let nameless = Connect::new(Version::V311, "").clean_start(false);
    let windowless = Connect::new(Version::V5, "c").with(Property::ReceiveMaximum(0));
    let foreign = Connect::new(Version::V5, "c").with(Property::AuthMethod("GS2".into()));
    // The length of its user name takes in the password, which must stay out of the log.
    let login = [&b"ann"[..], &prefixed("secret")].concat();
    let overlong = [prefixed("MQTT"), vec![4, 0xC2, 0, 0], prefixed("c"), vec![0, 11], login];
    let cases: [(Version, Packet, Option<u8>, &str); 9] = [
        (Version::V311, b"GET / HTTP/1.1\r\n\r\n".to_vec().into(), None, "first byte: 0x47"),
        (Version::V311, Publish::new("a", "").into(), None, "first byte: 0x30"),
        (Version::V311, vec![0x16, 3, 1, 2, 0, 1].into(), None, "this listener has no TLS"),
        (Version::V311, level(3).into(), Some(1), "protocol level: 3"),
        (Version::V5, level(6).into(), Some(0x84), "protocol level: 6"),
        (Version::V311, nameless.into(), Some(2), "client id"),
        (Version::V311, frame(0x10, &overlong.concat()).into(), None, r#"name: \"ann\\0\")"#),
        (Version::V5, windowless.into(), Some(0x82), "property: 0x21"),
        (Version::V5, foreign.into(), Some(0x8C), "authentication method: \\\"GS2\\\""),
    ];
    for (version, packet, code, cause) in cases {
        let broker = Broker::start("").await;
        let before = broker.log().len();
        let mut client = Client::open(&broker.target(), version).await.unwrap();
        client.queue(packet.clone());
        let told = match &client.until_closed().await.unwrap()[..] {
            [] => None,
            [Packet::Connack(connack)] => Some(connack.reason),
            other => panic!("{packet} got {other:?}"),
        };
        assert_eq!(told, code, "for {packet}");
        let one_more =
            async || Some(broker.log()).filter(|it| it.len() == before + 1).ok_or(&packet);
        let log = crate::harness::eventually("one more log line", one_more).await;
        assert!(log[before].has_all(&["127.0.0.1:", cause]), "{:?}", log[before]);
    }
}

#[test]
fn a_client_id_cannot_forge_a_log_line() {
    each(["text", "json"], async |format| {
        let broker = Setup::new(&format!("log.format = '{format}'")).start().await;
        let mut forger = broker.client("before\n\u{1b}[31m\" after").await;
        forger.send(vec![0, 0]).await.unwrap();
        let line = broker.logged(&["before"]).await;
        assert!(line.has_all(&["after"]) && !line.text.contains('\u{1b}'), "{line:?}");
    });
}
