//! Queues that are full, under each overflow policy.

use std::time::Instant;

use keelmq_conformance::wire::{Connect, Version};

use crate::harness::{Broker, Stop, each, expect_numbers, message, messages, pairs, persistent};

/// A message of these tests counts ten bytes: four of topic and six of payload.
const ROOM_FOR_100: [&str; 2] = ["max_queue_messages = 100", "max_queue_size = 1000"];

async fn start(policy: &str, limit: &str) -> Broker {
    let broker = Broker::start(&format!("[limits]\nqueue_overflow = '{policy}'\n{limit}")).await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "full", 2).await;
    broker
}

#[test]
fn of_150_messages_where_100_fit_exactly_50_are_dropped_or_refused() {
    let policies = ["drop-oldest", "drop-newest", "reject"];
    each(pairs(policies, ROOM_FOR_100.into_iter().zip([1, 2])), async |(policy, (limit, qos))| {
        let mut broker = start(policy, limit).await;
        broker.subscribe_and_leave(persistent(Version::V5, "bystander"), "else", 1).await;
        let mut writer = broker.connect(persistent(Version::V5, "writer")).await;
        for number in 0..150 {
            let code = writer.try_publish(message("full", qos, number)).await.unwrap();
            let expected = if policy == "reject" && number >= 100 { 0x97 } else { 0 };
            assert_eq!(code, expected, "for message {number}");
        }
        let cause = if policy == "reject" { "rejected" } else { "overflow" };
        for _ in 0..2 {
            let away = broker.session("away").await.unwrap();
            assert_eq!((away.queued, away.queued_bytes, away.dropped), (100, 1000, 50));
            assert_eq!(away.dropped_by_cause[cause], 50);
            assert_eq!(broker.session("bystander").await.unwrap().dropped, 0);
            assert_eq!(broker.status().await.dropped_by_cause[cause], 50);
            broker.restart(Stop::Kill).await;
        }
        let mut reader = broker.connect(persistent(Version::V5, "away")).await;
        expect_numbers(&mut reader, if policy == "drop-oldest" { 50..150 } else { 0..100 }).await;
        broker.session_where("away", |session| session.queued == 0).await;
        broker.expect_no_more(&mut reader, "full", qos).await;
    });
}

#[tokio::test]
async fn a_rejected_mqtt_3_publisher_is_disconnected_without_an_ack() {
    let broker = start("reject", ROOM_FOR_100[0]).await;
    broker.publish(messages("full", 1, 0..100)).await;
    for qos in [1, 2] {
        let mut writer = broker.connect(Connect::new(Version::V311, "writer")).await;
        writer.send(message("full", qos, 100).id(1)).await.unwrap();
        assert_eq!(writer.expect_closed().await.unwrap(), None);
    }
    assert_eq!(broker.session("away").await.unwrap().dropped_by_cause["rejected"], 2);
}

#[tokio::test]
async fn a_rejected_message_reaches_nobody_and_its_qos_2_id_stays_free() {
    let broker = start("reject", "max_queue_messages = 1").await;
    broker.publish([message("full", 2, 0)]).await;
    let mut live = broker.subscriber(Connect::new(Version::V5, "live"), "full", 2).await;
    let mut writer = broker.connect(persistent(Version::V5, "writer")).await;
    assert_eq!(writer.try_publish(message("full", 2, 1).id(9).retain()).await.unwrap(), 0x97);
    assert_eq!(broker.status().await.retained, 0);

    let mut reader = broker.connect(persistent(Version::V5, "away")).await;
    expect_numbers(&mut reader, 0..1).await;
    broker.session_where("away", |session| session.queued == 0).await;
    writer.publish(message("full", 2, 2).id(9)).await.unwrap();
    expect_numbers(&mut reader, 2..3).await;
    expect_numbers(&mut live, 2..3).await;
}

#[test]
fn the_smallest_queues_hold_one_message_or_none() {
    each([("max_queue_messages = 1", 1), ("max_queue_size = 1", 0)], async |(limit, held)| {
        let broker = start("drop-oldest", limit).await;
        broker.publish(messages("full", 1, 0..3)).await;
        let away = broker.session("away").await.unwrap();
        assert_eq!((away.queued, away.dropped), (held, 3 - held));
    });
}

#[tokio::test]
async fn a_long_client_id_counts_in_each_message_that_holds_it() {
    let broker = start("drop-newest", "max_queue_size = 25_000").await;
    let mut writer = broker.client(&"w".repeat(10_256)).await;
    writer.publish_all(messages("full", 1, 0..5)).await.unwrap();
    let away = broker.session("away").await.unwrap();
    assert_eq!((away.queued, away.queued_bytes, away.dropped), (2, 20_020, 3));
}

#[test]
fn the_drops_of_many_full_queues_are_logged_in_a_line_that_names_one() {
    each(["drop-oldest", "reject"], async |policy| {
        let broker = start(policy, "max_queue_messages = 1").await;
        for index in 0..40 {
            let session = persistent(Version::V5, &format!("away-{index}"));
            broker.subscribe_and_leave(session, "full", 1).await;
        }
        let (mut writer, started) = (broker.client("writer").await, Instant::now());
        for number in 0..50 {
            writer.try_publish(message("full", 1, number)).await.unwrap();
        }
        let line = broker.logged(&["WARN", "max_queue_messages"]).await;
        assert!(line.has_all(&["session \\\"away"]), "{line:?}");
        assert!(line.fields["messages"].as_u64() > Some(0), "{line:?}");
        let lines = broker.lines_with(&["WARN"]);
        assert!(lines.len() as u64 <= 1 + started.elapsed().as_secs() / 10, "{lines:?}");
    });
}
