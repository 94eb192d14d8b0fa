//! `$delayed/SECONDS/TOPIC`.

use std::time::{Duration, Instant};

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Property, Publish, Version, Will};

use crate::harness::{
    Broker, VERSIONS, each, expect_numbers, message, messages, number, pairs, persistent,
};
use crate::site::{SIZES, Site};

#[test]
fn a_message_is_published_at_its_time_and_not_before() {
    each(pairs(VERSIONS, 0..=2), async |(version, qos)| {
        let broker = Broker::start("").await;
        let mut subscriber = broker.subscriber(Connect::new(version, "s"), "#", 2).await;
        subscriber.subscribe("$delayed/#", 2).await.unwrap();
        let (mut publisher, started) =
            (broker.connect(persistent(version, "p")).await, Instant::now());
        let later = |(secs, index)| message(&format!("$delayed/{secs}/a/b"), qos, index);
        publisher.publish_all([(3, 2), (1, 0), (1, 1)].map(later)).await.unwrap();
        for (secs, index) in [(1, 0), (1, 1), (3, 2)] {
            let found = subscriber.receive().await.unwrap();
            assert_eq!((&*found.topic, found.qos, number(&found)), ("a/b", qos, index));
            // The broker counts whole milliseconds.
            assert!(started.elapsed() >= Duration::from_millis(secs * 1000 - 1));
        }
    });
}

#[test]
fn each_is_published_once_across_crashes() {
    each(SIZES, async |size| {
        let mut site = Site::start(size, "").await;
        site.node(0).subscribe_and_leave(persistent(Version::V5, "s"), "later", 2).await;
        for round in 0..3 {
            let mut publisher = site.node(round).connect(persistent(Version::V5, "p")).await;
            let batch = messages("$delayed/2/later", 2, round * 600..round * 600 + 600);
            publisher.publish_all(batch).await.unwrap();
            site.crash().await;
        }
        let mut subscriber = site.node(0).connect(persistent(Version::V5, "s")).await;
        expect_numbers(&mut subscriber, 0..1800).await;
        site.node(1).expect_no_more(&mut subscriber, "later", 2).await;
    });
}

#[tokio::test]
async fn retain_and_expiry_take_effect_when_it_is_published() {
    let broker = Broker::start("").await;
    let mut subscriber = broker.subscriber(Connect::new(Version::V5, "s"), "t", 1).await;
    let later = |secs| message(&format!("$delayed/{secs}/t"), 1, secs).retain();
    broker.publish([later(3600), later(6).with(Property::MessageExpiry(5))]).await;
    let found = subscriber.receive().await.unwrap();
    assert_eq!(number(&found), 6);
    assert!(found.properties.message_expiry().is_some_and(|secs| secs <= 5));
    broker.publish([later(0)]).await;
    expect_numbers(&mut subscriber, 0..1).await;
    let mut late = broker.subscriber(Connect::new(Version::V5, "late"), "t", 1).await;
    expect_numbers(&mut late, 0..1).await;
}

#[tokio::test]
async fn a_malformed_delay_is_refused() {
    let broker = Broker::start("").await;
    let mut publisher = broker.client("p").await;
    for rest in ["", "5", "5/", "/t", "x/t", "-1/t", "1.5/t", "4294967296/t", "1/$delayed/1/t"] {
        let publish = Publish::new(format!("$delayed/{rest}"), "x").qos(1);
        assert_eq!(publisher.try_publish(publish.clone()).await.unwrap(), 0x90, "{rest}");
        let mut old = broker.connect(Connect::new(Version::V311, "old")).await;
        old.send(publish.id(1)).await.unwrap();
        assert!(old.until_closed().await.unwrap().is_empty(), "{rest}");
    }
    assert_eq!(publisher.try_publish(message("$delayed/4294967295/t", 1, 0)).await.unwrap(), 0);
    assert_eq!(publisher.try_publish(message("$delayed/1/$SYS/x", 1, 0)).await.unwrap(), 0x87);

    let mut client = Client::open(&broker.target(), Version::V5).await.unwrap();
    let connect = Connect::new(Version::V5, "w").will(Will::new("$delayed/1/t", "x"));
    assert_eq!(client.handshake(connect).await.unwrap().reason, 0x90);
}
