//! Persistent sessions, across absences and restarts.

use std::time::Duration;

use keelmq_conformance::wire::{Connect, Version};
use tokio::time::{Instant, sleep_until};

use crate::harness::{
    Broker, MIB, Stop, VERSIONS, each, eventually, expect_numbers, messages, padded, pairs,
    persistent,
};

#[test]
fn a_subscription_outlives_its_client_and_the_broker() {
    each(Stop::BOTH, async |stop| {
        let mut broker = Broker::start("").await;
        let cases = pairs(VERSIONS, [1, 2]);
        let name = |(version, qos): (Version, u8)| format!("{version:?}-{qos}");
        for &(version, qos) in &cases {
            let connect = persistent(version, &name((version, qos)));
            broker.subscribe_and_leave(connect, "news/+", qos).await;
        }
        broker.restart(stop).await;
        broker.publish(messages("news/today", 2, 0..3)).await;
        broker.restart(stop).await;
        for &(version, qos) in &cases {
            let mut client = broker.connect(persistent(version, &name((version, qos)))).await;
            assert_eq!(client.connack.session_present, version != Version::V31);
            let first = client.receive().await.unwrap();
            assert_eq!((&*first.topic, first.qos, first.dup), ("news/today", qos, false));
            expect_numbers(&mut client, 1..3).await;
        }
    });
}

#[test]
fn an_unsubscribe_and_a_clean_start_outlive_the_broker() {
    each(Stop::BOTH, async |stop| {
        let mut broker = Broker::start("").await;
        let mut fickle = broker.subscriber(persistent(Version::V311, "fickle"), "old", 1).await;
        fickle.subscribe("new", 1).await.unwrap();
        fickle.unsubscribe("old").await.unwrap();
        broker.subscribe_and_leave(persistent(Version::V311, "wiped"), "old", 1).await;
        broker.publish(messages("old", 1, 0..3)).await;
        let _wiping = broker.connect(Connect::new(Version::V311, "wiped")).await;
        broker.restart(stop).await;

        broker.publish(messages("old", 1, 3..6)).await;
        assert!(broker.session("wiped").await.is_none());
        let mut fickle = broker.connect(persistent(Version::V311, "fickle")).await;
        broker.expect_no_more(&mut fickle, "new", 1).await;
    });
}

#[test]
fn a_session_expires_across_a_restart_and_its_storage_is_freed() {
    each(Stop::BOTH, async |stop| {
        let mut broker = Broker::start("").await;
        let brief = Connect::new(Version::V5, "brief").persistent(6);
        broker.subscribe_and_leave(persistent(Version::V5, "lasting"), "other", 1).await;
        let unread = broker.subscriber(brief.clone(), "bulk", 1).await;
        broker.publish(messages("bulk", 1, 0..200).map(|it| padded(it, 100_000))).await;
        let is_stored = async || (broker.disk_bytes() > 19 * MIB).then_some(()).ok_or("too little");
        eventually("a checkpoint", is_stored).await;
        unread.disconnect().await.unwrap();
        broker.session_where("brief", |session| !session.connected).await;
        let left = Instant::now();

        sleep_until(left + Duration::from_secs(2)).await;
        broker.restart(stop).await;
        // Had the restart begun the six seconds anew, the session would still be here.
        sleep_until(left + Duration::from_secs(7)).await;
        assert!(!broker.connect(brief).await.connack.session_present);
        assert!(broker.session("lasting").await.is_some());
        let status = broker.status().await;
        assert_eq!((status.queued, status.dropped_by_cause["session_ended"]), (0, 200));
        eventually("the storage to be freed", async || match broker.disk_bytes() {
            bytes if bytes < 4 * MIB => Ok(()),
            bytes => Err(bytes),
        })
        .await;
    });
}

#[test]
fn a_returning_subscriber_gets_its_backlog_and_then_the_live_stream() {
    each(pairs(VERSIONS, [1, 2]), async |(version, qos)| {
        let broker = Broker::start("").await;
        let mut reader = broker.subscriber(persistent(version, "reader"), "stream", qos).await;
        let mut writer = broker.connect(Connect::new(version, "writer")).await;
        // Large enough that part of the backlog has left memory.
        let stream = |numbers| messages("stream", qos, numbers).map(|it| padded(it, 5000));
        writer.publish_all(stream(0..100)).await.unwrap();
        expect_numbers(&mut reader, 0..100).await;
        reader.disconnect().await.unwrap();
        writer.publish_all(stream(100..600)).await.unwrap();

        let comes_back = async {
            let mut reader = broker.connect(persistent(version, "reader")).await;
            expect_numbers(&mut reader, 100..1500).await;
            reader
        };
        let (written, mut reader) = tokio::join!(writer.publish_all(stream(600..1500)), comes_back);
        written.unwrap();
        broker.expect_no_more(&mut reader, "stream", qos).await;
    });
}
