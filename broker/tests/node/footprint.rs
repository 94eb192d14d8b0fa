//! What the broker costs in writes, memory and disk. The soak runs the last three at full size.

use std::time::Duration;

use keelmq_conformance::wire::{Connect, Property, Version};
use tokio::time::sleep;

use crate::harness::{
    Broker, MIB, VERSIONS, eventually, expect_numbers, files, message, messages, padded, pairs,
    persistent,
};
use crate::workloads::{Backlog, Visit, acknowledged_traffic, client_churn};

/// Longer than the broker puts off any write.
const QUIET: Duration = Duration::from_secs(7);

#[tokio::test]
async fn idling_and_traffic_among_clean_sessions_write_nothing() {
    let broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "stored", 1).await;
    let mut idle = broker.subscriber(persistent(Version::V5, "idle"), "other", 1).await;
    broker.publish([message("stored", 1, 0).retain().with(Property::MessageExpiry(9999))]).await;
    let snapshot = || files(&broker.setup.data_dir());
    let settled = eventually("the writes to end", async || {
        let before = snapshot();
        sleep(QUIET).await;
        if snapshot() == before { Ok(before) } else { Err("more writes") }
    })
    .await;

    let mut watcher = broker.subscriber(Connect::new(Version::V5, ""), "$SYS/events/#", 1).await;
    for (version, qos) in pairs(VERSIONS, 0..=2) {
        let mut reader = broker.subscriber(Connect::new(version, "reader"), "stored", qos).await;
        expect_numbers(&mut reader, 0..1).await;
        reader.subscribe("clean/#", qos).await.unwrap();
        let mut writer = broker.connect(Connect::new(version, "writer")).await;
        writer.publish_all(messages("clean/a", qos, 0..100)).await.unwrap();
        expect_numbers(&mut reader, 0..100).await;
        reader.unsubscribe("clean/#").await.unwrap();
        writer.disconnect().await.unwrap();
        idle.ping().await.unwrap();
    }
    broker.status().await;
    watcher.receive_many(18).await.unwrap();
    for path in ["sessions/away", "sessions?sort=oldest_age", "backlog/away", "retained/tree"] {
        broker.call("GET", path).await;
    }
    let bearer = format!("Bearer {}", broker.token());
    assert_eq!(broker.http_get("/metrics", Some(&bearer)).await.0, 200);
    sleep(QUIET).await;
    assert_eq!(snapshot(), settled);
}

#[tokio::test]
async fn a_backlog_waits_on_disk_and_drains_in_order() {
    let cost = Backlog { sessions: 4, messages_each: 2000, payload_bytes: 40_000 }.run().await;
    assert!(cost.peak_rss_bytes < 256 * MIB, "{cost:?}");
}

#[tokio::test]
async fn subscribers_that_fetch_one_large_message_share_it() {
    let broker = Broker::start("storage.shards = 1").await;
    let ids = Vec::from_iter((0..40).map(|index| format!("device-{index}")));
    for id in &ids {
        broker.subscribe_and_leave(persistent(Version::V5, id), "firmware", 1).await;
    }
    broker.publish([padded(message("firmware", 1, 0), 15_000_000).retain()]).await;
    // None of them reads, so the broker holds the message for all at once.
    let mut devices = Vec::new();
    for id in &ids {
        devices.push(broker.connect(persistent(Version::V5, id)).await);
        devices.push(broker.subscriber(Connect::new(Version::V5, ""), "firmware", 0).await);
    }
    broker.status().await;
    assert!(broker.peak_rss_bytes() < 400 * MIB, "{} MiB", broker.peak_rss_bytes() / MIB);
    expect_numbers(&mut devices[0], 0..1).await;
}

#[tokio::test]
async fn acknowledged_traffic_levels_off() {
    acknowledged_traffic(20_000, 10_000).await.assert_level(32);
}

#[tokio::test]
async fn client_ids_that_come_once_level_off() {
    // Ids this long make a leak stand out soon. Stored ones would first have to fill the caches.
    client_churn(2000, 20_000, &[Visit::Clean]).await.assert_level(16);
}
