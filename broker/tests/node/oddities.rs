//! Unusual but legal things that devices send.

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{
    Connect, Packet, Publish, Subscribe, Version, Will, frame, prefixed,
};

use crate::harness::{Broker, Stop, VERSIONS, expect_numbers, messages, pairs, persistent};

#[tokio::test]
async fn any_version_keep_alive_and_password_is_accepted() {
    let broker = Broker::start("").await;
    let passwords: [&[u8]; 2] = [b"", b"\0\xff\xfe\x80"];
    for ((version, keep_alive), password) in pairs(pairs(VERSIONS, [0, u16::MAX]), passwords) {
        let connect = Connect::new(version, "odd").keep_alive(keep_alive).login("user", password);
        let mut client = broker.subscriber(connect, "echo", 1).await;
        assert_eq!(client.connack.properties.server_keep_alive(), None);
        client.publish(Publish::new("echo", password).qos(1)).await.unwrap();
        assert_eq!(client.receive().await.unwrap().payload, password);
    }
}

#[tokio::test]
async fn topics_arrive_byte_for_byte_live_queued_and_retained() {
    let longest = "x".repeat(65_535);
    // The two spellings of "café" differ in normalisation, and U+FEFF must not be stripped.
    let topics = [
        "z/Living room 1.0",
        "/a",
        "a//b",
        "a/",
        "a",
        "A",
        "/",
        " ",
        "温度/🌡",
        "caf\u{e9}",
        "cafe\u{301}",
        "\u{feff}a",
        "a%2Fb\\\"",
        &longest,
    ];
    let mut broker = Broker::start("").await;
    let mut live = Vec::new();
    for version in VERSIONS {
        live.push(broker.subscriber(Connect::new(version, format!("{version:?}")), "#", 1).await);
    }
    let mut exact = broker.connect(persistent(Version::V311, "exact")).await;
    for topic in topics {
        exact.subscribe(topic, 1).await.unwrap();
    }
    exact.disconnect().await.unwrap();
    broker.publish(topics.map(|topic| Publish::new(topic, topic).qos(1).retain())).await;
    for (index, topic) in pairs(0..live.len(), topics) {
        assert_eq!(live[index].receive().await.unwrap().topic, topic);
    }

    broker.restart(Stop::Kill).await;
    let mut exact = broker.connect(persistent(Version::V311, "exact")).await;
    let mut late = broker.client("late").await;
    for topic in topics {
        late.subscribe(topic, 1).await.unwrap();
        for client in [&mut exact, &mut late] {
            let message = client.receive().await.unwrap();
            assert_eq!((&*message.topic, &*message.text()), (topic, topic));
        }
    }
    broker.expect_no_more(&mut exact, "a", 1).await;
}

#[tokio::test]
async fn an_mqtt_3_1_device_may_set_any_flags_that_its_standard_does_not_use() {
    let broker = Broker::start("").await;
    let mut watcher = broker.subscriber(Connect::new(Version::V5, "watcher"), "#", 1).await;
    let mut device = Client::open(&broker.target(), Version::V31).await.unwrap();
    let connect = Connect::new(Version::V31, "old").will(Will::new("will", ""));
    let mut connect = Packet::from(connect).encode(Version::V31);
    connect[0] = 0x12;
    device.send(connect).await.unwrap();
    assert!(matches!(device.recv().await.unwrap(), Packet::Connack(it) if it.reason == 0));

    device.queue(frame(0x80, &[vec![0, 1], prefixed("t"), vec![0xFD]].concat()));
    assert!(matches!(device.recv().await.unwrap(), Packet::Suback(it) if it.reasons == [1]));
    device.queue(frame(0xA0, &[0, 2]));
    assert!(matches!(device.recv().await.unwrap(), Packet::Unsuback(_)));
    device.queue(Publish::new("at/0", "").dup());
    device.queue(Publish::new("at/2", "").qos(2).id(3));
    device.expect_pubrec(3).await.unwrap();
    device.queue(frame(0x60, &[0, 3]));
    device.expect_pubcomp(3).await.unwrap();
    device.queue(frame(0xC2, &[]));
    assert_eq!(device.recv().await.unwrap(), Packet::Pingresp);
    device.queue(frame(0xE2, &[]));
    device.expect_closed().await.unwrap();

    let got = watcher.receive_many(2).await.unwrap();
    assert_eq!(
        [(&*got[0].topic, got[0].dup), (&*got[1].topic, got[1].dup)],
        [("at/0", false), ("at/2", false)]
    );
    broker.expect_no_more(&mut watcher, "end", 1).await;
}

#[tokio::test]
async fn an_mqtt_3_device_may_write_every_length_in_two_bytes() {
    let broker = Broker::start("").await;
    for version in [Version::V31, Version::V311] {
        let padded = |packet: Packet| {
            let bytes = packet.encode(version);
            [&[bytes[0], bytes[1] | 0x80, 0], &bytes[2..]].concat()
        };
        let mut device = Client::open(&broker.target(), version).await.unwrap();
        device.queue(padded(Connect::new(version, "small").into()));
        device.queue(padded(Subscribe::new("t", 0).id(1).into()));
        device.queue(padded(Publish::new("t", "echo").into()));
        assert_eq!(device.receive().await.unwrap().text(), "echo");
    }
}

#[tokio::test]
async fn the_filters_of_other_brokers_work_or_are_refused() {
    let broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V311, "away"), "$queue/jobs/+", 1).await;
    broker.publish(messages("jobs/a", 1, 0..3)).await;
    let mut worker =
        broker.subscriber(Connect::new(Version::V5, "worker"), "$queue/jobs/+", 1).await;
    expect_numbers(&mut worker, 0..3).await;
    assert_eq!(worker.unsubscribe("$queue/jobs/+").await.unwrap().reasons, [0]);

    let foreign = Subscribe::new("$exclusive/t", 1).and("$SharedSubscription/g/t", 1);
    assert_eq!(worker.subscribe_with(foreign).await.unwrap().reasons, [0x8F; 2]);
    broker.logged(&["refused a subscription", "$exclusive/t"]).await;
}
