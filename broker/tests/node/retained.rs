//! Retained messages: many of them, matching, and expiry.

use std::time::Duration;

use keelmq_conformance::wire::{Ack, Connect, Packet, Property, Publish, Subscribe, Version};
use tokio::time::{Instant, sleep, sleep_until};

use crate::harness::{
    Broker, MIB, Stop, each, eventually, message, messages, number, padded, pairs, persistent,
};

const MANY: usize = 100_000;

fn many_retained(payload_bytes: usize) -> impl Iterator<Item = Publish> {
    (0..MANY).map(move |it| padded(message(&format!("many/{it}"), 1, it), payload_bytes).retain())
}

/// The acknowledgements go with the SUBSCRIBE, so more of the backlog comes as the page is read.
#[test]
fn an_old_value_from_a_backlog_does_not_hide_the_retained_one() {
    each(pairs(["t", "$share/g/t"], 0..=1), async |(old_filter, qos)| {
        let broker = Broker::start("").await;
        let session = || persistent(Version::V5, "s").with(Property::ReceiveMaximum(5));
        broker.subscribe_and_leave(session(), old_filter, 1).await;
        broker.publish(messages("t", 1, 0..200).map(Publish::retain)).await;
        // No queue takes this one, so only the page can bring it.
        broker.publish([message("t", 0, 200).retain()]).await;

        let mut client = broker.connect(session()).await;
        for _ in 0..5 {
            let old = client.expect_publish().await.unwrap();
            client.queue(Packet::Puback(Ack::new(old.id)));
        }
        client.subscribe("+", qos).await.unwrap();
        let rest = client.receive_many(196).await.unwrap();
        assert!(rest.iter().any(|it| it.retain && number(it) == 200));
    });
}

/// Other updates keep the store busy, so that reading the page takes longer than publishing.
#[tokio::test]
async fn an_update_that_follows_the_suback_arrives_once() {
    let broker = Broker::start("").await;
    let mut publisher = broker.client("publisher").await;
    let connects = [Connect::new(Version::V5, "clean"), persistent(Version::V5, "stored")];
    for (connect, qos) in pairs(connects, 0..=2) {
        let (id, mut subscriber) = (connect.client_id.clone(), broker.connect(connect).await);
        for round in 0..30 {
            let topic = format!("{id}/{qos}/{round}");
            publisher.publish(message("other", 0, round).retain()).await.unwrap();
            subscriber.subscribe(&topic, qos).await.unwrap();
            publisher.publish(message(&topic, qos, round).retain()).await.unwrap();
            let update = subscriber.receive().await.unwrap();
            assert_eq!((&update.topic, update.retain), (&topic, false));
        }
        broker.expect_no_more(&mut subscriber, &format!("{id}/{qos}/0"), qos).await;
    }
}

#[tokio::test]
async fn a_slow_subscriber_gets_100_000_retained_messages_in_flat_memory() {
    let mut broker = Broker::start("").await;
    broker.publish(many_retained(2000)).await;
    broker.restart(Stop::Term).await;
    let before = broker.rss_bytes();
    each([Connect::new(Version::V311, "clean"), persistent(Version::V5, "stored")], async |who| {
        let mut reader = broker.subscriber(who, "#", 1).await;
        let mut seen = vec![false; MANY];
        let mut tick = |message: Publish| {
            assert!(message.retain && !std::mem::replace(&mut seen[number(&message)], true));
        };
        // Time in which a broker that does not wait for acks would read everything.
        for _ in 0..20 {
            sleep(Duration::from_millis(100)).await;
            tick(reader.receive().await.unwrap());
        }
        reader.receive_each(MANY - 20, tick).await.unwrap();
    });
    let growth = broker.peak_rss_bytes() - before;
    // One copy of them is 200 MB. The store's cache and buffers take about 110 MiB at worst.
    assert!(growth < 150 * MIB, "sending 400 MB took {} MiB", growth / MIB);
}

#[test]
fn clearing_a_topic_leaves_those_above_and_below_it() {
    each(Stop::BOTH, async |stop| {
        let mut broker = Broker::start("").await;
        let kept = ["a", "a/b", "a/b/c", "$hidden/a"].map(|topic| Publish::new(topic, "x"));
        let updates = kept.into_iter().chain([Publish::new("a/b", "")]);
        broker.publish(updates.map(|update| update.qos(1).retain())).await;
        let cases: [(&str, &[&str]); 8] = [
            ("#", &["a", "a/b/c"]),
            ("+/#", &["a", "a/b/c"]),
            ("a/b/c/#", &["a/b/c"]),
            ("a/b/#", &["a/b/c"]),
            ("+/+/c", &["a/b/c"]),
            ("+", &["a"]),
            ("a/+", &[]),
            ("a/b", &[]),
        ];
        for _ in 0..2 {
            for (filter, expected) in cases {
                let mut client = broker.subscriber(Connect::new(Version::V5, ""), filter, 1).await;
                let found = client.receive_many(expected.len()).await.unwrap();
                let mut topics = Vec::from_iter(found.into_iter().map(|message| message.topic));
                topics.sort();
                assert_eq!(topics, expected, "for {filter}");
                client.subscribe("$hidden/a", 1).await.unwrap();
                assert_eq!(client.receive().await.unwrap().topic, "$hidden/a", "for {filter}");
            }
            assert_eq!(broker.status().await.retained, 3);
            broker.restart(stop).await;
        }
    });
}

#[test]
fn the_expiry_of_a_retained_message_runs_on_through_a_restart() {
    each(Stop::BOTH, async |stop| {
        let mut broker = Broker::start("").await;
        let sent = Instant::now();
        broker.publish([message("brief", 1, 0).retain().with(Property::MessageExpiry(10))]).await;
        let stored = Instant::now();
        broker.stop(stop).await;
        sleep_until(stored + Duration::from_secs(2)).await;
        broker.resume().await;

        sleep_until(stored + Duration::from_secs(5)).await;
        let mut early = broker.subscriber(Connect::new(Version::V5, "early"), "brief", 1).await;
        let left = early.receive().await.unwrap().properties.message_expiry().unwrap();
        let at_least = 9u64.saturating_sub(sent.elapsed().as_secs());
        assert!((at_least..=6).contains(&left.into()), "{left} s are left");

        sleep_until(stored + Duration::from_secs(11)).await;
        let mut late = broker.subscriber(Connect::new(Version::V5, "late"), "brief", 1).await;
        broker.expect_no_more(&mut late, "brief", 1).await;
    });
}

#[tokio::test]
async fn messages_that_expire_unseen_give_back_their_space() {
    let broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "many/#", 1).await;
    broker.publish([message("many/lasting", 1, 0).retain()]).await;
    // The first of them may be gone before the last is stored.
    let mut peak = 0;
    let brief = many_retained(200).map(|it| it.with(Property::MessageExpiry(5))).inspect(|it| {
        if number(it).is_multiple_of(1000) {
            peak = peak.max(broker.disk_bytes());
        }
    });
    broker.publish(brief).await;
    assert!(peak > 10 * MIB, "they took only {peak} bytes");
    eventually("the storage to be freed", async || match broker.disk_bytes() {
        bytes if bytes < 4 * MIB => Ok(()),
        bytes => Err(bytes),
    })
    .await;
    broker.status_where(|status| (status.queued, status.retained) == (1, 1)).await;
    assert_eq!(broker.session("away").await.unwrap().dropped_by_cause["expired"], MANY as u64);
}

#[tokio::test]
async fn a_client_is_heard_between_the_pages_of_its_retained_messages() {
    let broker = Broker::start("").await;
    broker.publish((0..200).map(|n| message(&n.to_string(), 1, n).retain())).await;
    let mut client = broker.client("a").await;
    let filters = (1..200).fold(Subscribe::new("0", 0), |all, n| all.and(n.to_string(), 0));
    client.queue(filters.id(1));
    client.send(Packet::Pingreq).await.unwrap();

    let (mut numbers, mut before_pong) = (Vec::new(), None);
    while numbers.len() < 200 {
        match client.recv().await.unwrap() {
            Packet::Publish(message) => numbers.push(number(&message)),
            Packet::Pingresp => before_pong = Some(numbers.len()),
            _ => {}
        }
    }
    assert!(numbers.into_iter().eq(0..200));
    assert_eq!(before_pong, Some(16));
}
