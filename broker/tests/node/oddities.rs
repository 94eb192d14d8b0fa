//! Unusual but legal things that devices send.

use keelmq_conformance::wire::{Connect, Publish, Version};

use crate::harness::{Broker, Stop, VERSIONS, pairs, persistent};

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
