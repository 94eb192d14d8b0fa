//! Each limit of `[limits]` but those of queues and send buffers.

use std::time::{Duration, Instant};

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{
    Connect, Packet, Property, Publish, Subscribe, Unsubscribe, Version, Will,
};

use crate::harness::{
    Broker, MIB, Setup, VERSIONS, each, eventually, expect_numbers, message, messages, padded,
    pairs, persistent,
};

async fn start(limit: &str) -> Broker {
    Broker::start(&format!("[limits]\n{limit}")).await
}

/// Only MQTT 5 can be told the `code`.
async fn expect_cut_off(client: &mut Client, code: u8) {
    let told = client.expect_closed().await.unwrap().map(|reason| reason.code);
    assert_eq!(told, (client.version() == Version::V5).then_some(code));
}

/// A QoS 1 PUBLISH that takes exactly `bytes` on the wire.
fn packet_of(bytes: usize, version: Version) -> Publish {
    let with_payload = |bytes| padded(message("big", 1, 0), bytes).id(1);
    let overhead = Packet::from(with_payload(bytes)).encode(version).len() - bytes;
    with_payload(bytes - overhead)
}

#[tokio::test]
async fn packets_pass_up_to_the_limit_and_a_byte_more_is_refused_and_logged() {
    const LIMIT: usize = 16 << 20;
    let broker = start("").await;
    let live = broker.subscriber(Connect::new(Version::V311, "live"), "big", 1).await;
    let stored = broker.subscriber(persistent(Version::V5, "stored"), "big", 1).await;
    assert_eq!(stored.connack.properties.maximum_packet_size(), Some(LIMIT as u32));
    let mut readers = [live, stored];
    for bytes in [1_000_000, 3_000_000, 10_000_000, LIMIT] {
        let big = packet_of(bytes, Version::V5);
        broker.publish([big.clone()]).await;
        for reader in &mut readers {
            assert!(reader.receive().await.unwrap().payload == big.payload);
        }
    }
    for version in [Version::V311, Version::V5] {
        let id = format!("greedy-{version:?}");
        let mut greedy = broker.connect(Connect::new(version, &id)).await;
        greedy.queue(packet_of(LIMIT + 1, version));
        expect_cut_off(&mut greedy, 0x95).await;
        broker.logged(&[&id, &(LIMIT + 1).to_string(), "limits.max_packet_size"]).await;
    }
    broker.expect_no_more(&mut readers[1], "big", 1).await;
}

#[tokio::test]
async fn the_smallest_packet_limit_is_exact_and_applies_to_connect() {
    let broker = start("max_packet_size = 32").await;
    for version in VERSIONS {
        let mut client = broker.connect(Connect::new(version, "c")).await;
        client.publish(packet_of(32, version)).await.unwrap();
        client.queue(packet_of(33, version));
        expect_cut_off(&mut client, 0x95).await;
        let wordy = Client::connect(&broker.target(), Connect::new(version, "c".repeat(32))).await;
        assert!(!wordy.unwrap_err().is_timeout());
    }
}

#[tokio::test]
async fn a_declared_length_reserves_no_memory() {
    let broker = start("max_packet_size = '256 MiB'").await;
    let header = vec![0x30, 0x80, 0x80, 0x80, 0x7F, 0, 1, b'a'];
    let mut clients = vec![broker.client("first").await];
    let before = broker.memory_bytes("VmSize");
    for _ in 0..50 {
        let mut client = broker.client("").await;
        // The answer to the ping shows that the header has been read too.
        client.queue(Packet::Pingreq);
        client.queue(header.clone());
        assert_eq!(client.recv().await.unwrap(), Packet::Pingresp);
        clients.push(client);
    }
    // An allocator takes address space a gigabyte at a time. These headers ask for thirteen.
    assert!(broker.memory_bytes("VmSize") < before + 3072 * MIB);
}

#[test]
fn a_topic_or_filter_that_is_too_deep_is_refused() {
    each([1, 128], async |depth| {
        let broker = start(&format!("max_topic_depth = {depth}")).await;
        let (deepest, too_deep) = (vec!["a"; depth].join("/"), vec!["a"; depth + 1].join("/"));
        for version in [Version::V311, Version::V5] {
            let mut client = broker.connect(Connect::new(version, "deep")).await;
            let both = Subscribe::new(&too_deep, 1).and(&deepest, 1);
            let refusal = if version == Version::V5 { 0x8F } else { 0x80 };
            assert_eq!(client.subscribe_with(both).await.unwrap().reasons, [refusal, 1]);
            broker.expect_no_more(&mut client, &deepest, 1).await;
            client.queue(message(&too_deep, 1, 0).id(1));
            if version == Version::V5 {
                let answer = client.recv().await.unwrap();
                assert!(matches!(answer, Packet::Puback(ack) if ack.reason == 0x90));
                client.queue(message(&too_deep, 0, 0));
            }
            expect_cut_off(&mut client, 0x90).await;
            let testator = Connect::new(version, "testator").will(Will::new(&too_deep, "x"));
            assert!(!Client::connect(&broker.target(), testator).await.unwrap_err().is_timeout());
        }
        broker.logged(&["deep", "limits.max_topic_depth"]).await;
    });
}

#[tokio::test]
async fn subscriptions_are_counted_for_each_session() {
    let broker = start("max_subscriptions = 1").await;
    for (version, stays) in pairs([Version::V311, Version::V5], [false, true]) {
        let id = format!("{version:?}-{stays}");
        let connect = if stays { persistent(version, &id) } else { Connect::new(version, id) };
        let refusal = if version == Version::V5 { 0x97 } else { 0x80 };
        let mut client = broker.connect(connect.clone()).await;
        let three = Subscribe::new("a", 0).and("b", 1).and("a", 1);
        assert_eq!(client.subscribe_with(three).await.unwrap().reasons, [0, refusal, 1]);
        if stays {
            client = broker.connect(connect).await;
        }
        let another = client.subscribe_with(Subscribe::new("b", 1)).await.unwrap();
        assert_eq!(another.reasons, [refusal]);
        client.unsubscribe("a").await.unwrap();
        client.subscribe("b", 1).await.unwrap();
        broker.expect_no_more(&mut client, "b", 1).await;
    }
}

#[tokio::test]
async fn long_filters_use_up_a_session_s_room_and_only_the_first_refusal_is_logged() {
    let broker = start("max_subscriptions = 2000").await;
    let long = |n: usize| format!("{n:064000}");
    let mut client = broker.connect(persistent(Version::V5, "a")).await;
    for n in (0..32).chain(0..1) {
        client.subscribe(long(n), 0).await.unwrap();
    }
    client = broker.connect(persistent(Version::V5, "a")).await;
    for n in 32..35 {
        let refused = client.subscribe_with(Subscribe::new(long(n), 0)).await.unwrap();
        assert_eq!(refused.reasons, [0x97]);
    }
    assert_eq!(broker.lines_with(&["refused a subscription", "max_subscriptions"]).len(), 1);
    client.unsubscribe(long(0)).await.unwrap();
    client.subscribe(long(32), 0).await.unwrap();
}

#[tokio::test]
async fn one_packet_holds_at_most_65_535_filters_and_their_repeats_are_owed_once() {
    let broker = start("").await;
    broker.publish(["a", "b"].map(|topic| message(topic, 1, 0).retain())).await;
    let repeats = |count| (1..count).fold(Subscribe::new("a", 0), |packet, _| packet.and("a", 0));
    let mut client = broker.client("a").await;
    let suback = client.subscribe_with(repeats(65_534).and("b", 0)).await.unwrap();
    assert_eq!(suback.reasons, [0; 65_535]);
    for topic in ["a", "b"] {
        assert_eq!(client.receive().await.unwrap().topic, topic);
    }

    let leave = (0..65_535).fold(Unsubscribe::new("a"), |packet, _| packet.and("a"));
    for packet in [Packet::from(repeats(65_536).id(1)), leave.id(1).into()] {
        let mut client = broker.client("b").await;
        client.send(packet).await.unwrap();
        expect_cut_off(&mut client, 0x97).await;
    }
}

#[tokio::test]
async fn a_connection_over_the_limit_is_refused_until_another_leaves() {
    let broker = start("max_connections = 1").await;
    let mut first = broker.client("first").await;
    let second =
        async |version| Client::connect(&broker.target(), Connect::new(version, "b")).await;
    for version in VERSIONS {
        assert!(!second(version).await.unwrap_err().is_timeout());
    }
    broker.logged(&["limits.max_connections"]).await;
    first.ping().await.unwrap();
    first.disconnect().await.unwrap();
    eventually("room for a connection", async || second(Version::V5).await).await;
}

#[tokio::test]
async fn a_connection_that_does_not_finish_its_connect_is_closed() {
    let broker = start("connect_timeout = '1s'").await;
    let mut established = broker.client("established").await;
    let opened = Instant::now();
    let mut silent = Client::open(&broker.target(), Version::V5).await.unwrap();
    let mut dripping = Client::open(&broker.target(), Version::V5).await.unwrap();
    let connect = Packet::from(Connect::new(Version::V5, "d".repeat(80))).encode(Version::V5);
    for byte in connect {
        dripping.queue(vec![byte]);
        match dripping.recv_within(Duration::from_millis(100)).await {
            Ok(answer) => assert_eq!(answer, None),
            Err(_) => break,
        }
    }
    dripping.expect_closed().await.unwrap();
    silent.expect_closed().await.unwrap();
    assert!(opened.elapsed() >= Duration::from_secs(1));
    established.ping().await.unwrap();
}

#[test]
fn a_subscriber_s_window_is_the_smaller_of_its_own_and_max_inflight() {
    each([(1, 100, 1), (5, 100, 5), (5, 2, 2)], async |(limit, asked, window)| {
        let broker = start(&format!("max_inflight = {limit}")).await;
        for connect in [Connect::new(Version::V5, "clean"), persistent(Version::V5, "stored")] {
            let connect = connect.with(Property::ReceiveMaximum(asked));
            let mut reader = broker.subscriber(connect, "window", 1).await;
            broker.publish(messages("window", 1, 0..20)).await;
            let mut open = Vec::new();
            for _ in 0..window {
                open.push(reader.expect_publish().await.unwrap());
            }
            reader.expect_silence(Duration::from_millis(200)).await.unwrap();
            for message in &open {
                reader.acknowledge(message).await.unwrap();
            }
            expect_numbers(&mut reader, window..20).await;
        }
    });
}

#[tokio::test]
async fn an_mqtt_5_publisher_is_held_to_the_receive_maximum() {
    let broker = start("receive_maximum = 1").await;
    let mut eager = broker.client("eager").await;
    assert_eq!(eager.connack.properties.receive_maximum(), Some(1));
    eager.publish_all(messages("a", 2, 0..5)).await.unwrap();
    eager.queue(message("a", 2, 0).id(1));
    eager.expect_pubrec(1).await.unwrap();
    eager.queue(message("a", 2, 0).id(2));
    expect_cut_off(&mut eager, 0x93).await;
}

#[test]
fn topic_aliases_are_limited_in_both_directions() {
    each([0, 1], async |limit| {
        let broker = start(&format!("max_topic_aliases = {limit}")).await;
        let connect = Connect::new(Version::V5, "c").with(Property::TopicAliasMaximum(100));
        let mut client = broker.subscriber(connect, "#", 1).await;
        assert_eq!(client.connack.properties.topic_alias_maximum().unwrap_or(0), limit);
        broker.publish(["a", "b", "a", "b", "c"].map(|topic| message(topic, 1, 0))).await;
        for message in client.receive_many(5).await.unwrap() {
            assert!(message.properties.topic_alias().unwrap_or(0) <= limit);
        }
        client.queue(message("a", 0, 0).with(Property::TopicAlias(limit + 1)));
        expect_cut_off(&mut client, 0x94).await;
    });
}

#[tokio::test]
async fn max_session_expiry_caps_every_version() {
    let broker = start("max_session_expiry = '1s'").await;
    for version in VERSIONS {
        let client = broker.connect(persistent(version, &format!("{version:?}"))).await;
        let announced = client.connack.properties.session_expiry();
        assert_eq!(announced, (version == Version::V5).then_some(1));
        let longer = keelmq_conformance::wire::Reason::new(0).with(Property::SessionExpiry(9999));
        client.disconnect_with(longer).await.unwrap();
    }
    broker.status_where(|status| status.sessions == 0).await;
}

const MAXIMA: [(&str, u64); 17] = [
    ("max_packet_size", 256 << 20),
    ("max_queue_size", 1 << 50),
    ("max_queue_messages", 1_000_000_000_000),
    ("max_inflight", 65_535),
    ("receive_maximum", 65_535),
    ("max_send_buffer", 2 << 30),
    ("max_client_memory", 1 << 40),
    ("max_connections", 100_000_000),
    ("max_subscriptions", 100_000_000),
    ("max_total_subscriptions", 1_000_000_000_000),
    ("max_sessions", 1_000_000_000_000),
    ("max_retained_topics", 1_000_000_000_000),
    ("max_delayed_messages", 1_000_000_000_000),
    ("max_topic_depth", 65_535),
    ("max_topic_aliases", 65_535),
    ("connect_timeout", 3600),
    ("max_session_expiry", 3_155_760_000),
];

#[tokio::test]
async fn a_limit_outside_its_range_stops_the_start_and_is_named() {
    let too_high = MAXIMA.map(|(key, maximum)| (key, maximum + 1));
    let zero = MAXIMA.map(|(key, _)| (key, 0)).into_iter();
    let zero = zero.filter(|(key, _)| *key != "max_topic_aliases");
    let one = [("max_packet_size", 1), ("max_send_buffer", 1)];
    for (key, value) in zero.chain(one).chain(too_high) {
        let setup = Setup::new(&format!("limits.{key} = {value}"));
        let error = setup.refusal().await;
        assert!(error.contains(&format!("limits.{key}")), "{value} gave {error}");
        assert!(!setup.data_dir().exists());
    }
}

#[tokio::test]
async fn every_limit_at_its_maximum_works() {
    let broker = start(&MAXIMA.map(|(key, value)| format!("{key} = {value}\n")).concat()).await;
    let deepest = "/".repeat(65_534);
    let connect = Connect::new(Version::V5, "forever").persistent(u32::MAX);
    let mut client = broker.subscriber(connect.clone(), &deepest, 1).await;
    let announced = &client.connack.properties;
    // Paho refuses a CONNACK that says more than a remaining length can.
    assert!(announced.maximum_packet_size().is_none_or(|bytes| bytes == 268_435_455));
    assert_eq!(announced.receive_maximum().unwrap_or(65_535), 65_535);
    assert_eq!(announced.topic_alias_maximum(), Some(65_535));
    assert_eq!(announced.session_expiry(), Some(3_155_760_000));
    let aliased = message(&deepest, 1, 0).retain().with(Property::TopicAlias(65_535));
    client.publish(aliased).await.unwrap();
    expect_numbers(&mut client, 0..1).await;
    client.unsubscribe(&deepest).await.unwrap();
    client.subscribe(vec!["+"; 32_767].join("/") + "/#", 1).await.unwrap();
    expect_numbers(&mut client, 0..1).await;
    client.disconnect().await.unwrap();

    // More than there are packet ids.
    broker.subscribe_and_leave(connect.clone(), "wide", 1).await;
    broker.publish(messages("wide", 1, 0..70_000)).await;
    expect_numbers(&mut broker.connect(connect).await, 0..70_000).await;
}
