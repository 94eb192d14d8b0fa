//! A subscriber that stops reading costs only itself.

use keelmq_conformance::wire::{Connect, Packet, Version};

use crate::harness::{Broker, MIB, expect_numbers, messages, number, padded, persistent};

const COUNT: usize = 4000;
const PAYLOAD_BYTES: usize = 50_000;

/// Sends 200 MB to `flood`, all of which a subscriber that keeps up must get. Returns how much the
/// broker grew.
async fn flood(broker: &Broker, qos: u8) -> u64 {
    let before = broker.rss_bytes();
    let mut prompt = broker.subscriber(Connect::new(Version::V5, "prompt"), "flood", qos).await;
    let mut writer = broker.client("writer").await;
    for numbers in (0..COUNT).step_by(10).map(|first| first..first + 10) {
        let burst = messages("flood", qos, numbers.clone()).map(|it| padded(it, PAYLOAD_BYTES));
        writer.publish_all(burst).await.unwrap();
        expect_numbers(&mut prompt, numbers).await;
    }
    broker.peak_rss_bytes() - before
}

#[tokio::test]
async fn a_stalled_subscriber_loses_qos_0_and_the_loss_is_counted() {
    let broker = Broker::start("").await;
    let mut stalled = broker.subscriber(Connect::new(Version::V5, "stalled"), "flood", 0).await;
    let growth = flood(&broker, 0).await;
    assert!(growth < 64 * MIB, "the broker grew by {} MiB", growth / MIB);

    let dropped = broker.session("stalled").await.unwrap().dropped_by_cause["slow_consumer"];
    assert_eq!(broker.status().await.dropped_by_cause["slow_consumer"], dropped);
    let kept = stalled.receive_many(COUNT - dropped as usize).await.unwrap();
    assert!(kept.iter().map(number).is_sorted_by(|a, b| a < b));
    broker.expect_no_more(&mut stalled, "flood", 0).await;
}

#[tokio::test]
async fn a_stalled_clean_subscriber_is_disconnected_rather_than_lose_qos_1() {
    let broker = Broker::start("").await;
    let mut stalled = broker.subscriber(Connect::new(Version::V5, "stalled"), "flood", 1).await;
    let growth = flood(&broker, 1).await;
    assert!(growth < 64 * MIB, "the broker grew by {} MiB", growth / MIB);

    broker.logged(&["stalled", "limits.max_send_buffer"]).await;
    for (due, packet) in stalled.until_closed().await.unwrap().iter().enumerate() {
        match packet {
            Packet::Publish(message) => assert_eq!(number(message), due),
            Packet::Disconnect(reason) => assert_eq!(reason.code, 0x97),
            other => panic!("{other}"),
        }
    }
}

#[tokio::test]
async fn a_stalled_persistent_subscriber_falls_back_to_disk() {
    let broker = Broker::start("").await;
    let mut stalled = broker.subscriber(persistent(Version::V5, "stalled"), "flood", 1).await;
    let growth = flood(&broker, 1).await;
    assert!(growth < 150 * MIB, "the broker grew by {} MiB", growth / MIB);
    expect_numbers(&mut stalled, 0..COUNT).await;
}

#[tokio::test]
async fn a_message_larger_than_the_send_buffer_still_arrives() {
    let broker = Broker::start("limits.max_send_buffer = '1 KiB'").await;
    for connect in [Connect::new(Version::V5, "clean"), persistent(Version::V5, "stored")] {
        let mut reader = broker.subscriber(connect, "big", 2).await;
        for qos in 0..=2 {
            broker.publish(messages("big", qos, 0..1).map(|it| padded(it, 100_000))).await;
            expect_numbers(&mut reader, 0..1).await;
            reader.ping().await.unwrap();
        }
    }
}
