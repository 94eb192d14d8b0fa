//! `[[streams]]` and `$replay/FROM/FILTER`.

use std::time::{Duration, SystemTime};

use keelmq_conformance::wire::{Connect, Subscribe, Version};

use crate::harness::{
    Broker, VERSIONS, each, eventually, expect_numbers, message, messages, number, pairs,
    persistent,
};
use crate::site::{SIZES, Site};
use crate::{expect_silence, worker};

pub const STREAM: &str = "[[streams]]\nname = 'telemetry'\nfilter = 'sensors/#'\n";
const ALL: &str = "$replay/earliest/sensors/#";

fn clean(id: &str) -> Connect {
    Connect::new(Version::V5, id)
}

#[test]
fn history_runs_into_live_messages_without_a_seam() {
    each(pairs(VERSIONS, 0..=2), async |(version, qos)| {
        let broker = Broker::start(STREAM).await;
        broker.publish(messages("sensors/a", qos, 0..1500)).await;
        let read = async |connect| {
            let mut reader = broker.subscriber(connect, ALL, qos).await;
            expect_numbers(&mut reader, 0..3000).await;
            expect_silence(&mut reader).await;
        };
        tokio::join!(
            read(Connect::new(version, "clean")),
            read(persistent(version, "kept")),
            broker.publish(messages("sensors/a", qos, 1500..3000)),
        );
    });
}

#[test]
fn a_persistent_reader_keeps_its_position_across_crashes() {
    each(SIZES, async |size| {
        let mut site = Site::start(size, STREAM).await;
        site.node(0).publish(messages("sensors/a", 2, 0..300)).await;
        for round in 0..3 {
            // Subscribing again, as many clients do on each connection, does not start over.
            let mut reader = site.node(round).subscriber(worker("r", 10), ALL, 2).await;
            expect_numbers(&mut reader, round * 150..round * 150 + 150).await;
            reader.disconnect().await.unwrap();
            site.node(1)
                .publish(messages("sensors/a", 2, 300 + round * 100..400 + round * 100))
                .await;
            site.crash().await;
        }
        let mut reader = site.node(0).connect(worker("r", 10)).await;
        expect_numbers(&mut reader, 450..600).await;
        site.node(1).expect_no_more(&mut reader, "sensors/a", 2).await;
        reader.unsubscribe(ALL).await.unwrap();
        reader.subscribe(ALL, 2).await.unwrap();
        expect_numbers(&mut reader, 0..600).await;
        expect_numbers(&mut site.node(1).subscriber(clean("c"), ALL, 1).await, 0..600).await;
    });
}

#[tokio::test]
async fn a_reader_chooses_its_topics_and_its_start() {
    let broker =
        Broker::start(&format!("{STREAM}[[streams]]\nname = 'logs'\nfilter = 'logs/+'")).await;
    broker.publish(messages("sensors/other", 1, 0..9000).chain([message("sensors/a", 1, 0)])).await;
    tokio::time::sleep(Duration::from_millis(50)).await;
    let between = SystemTime::now();
    tokio::time::sleep(Duration::from_millis(50)).await;
    broker
        .publish([message("sensors/a", 1, 1), message("logs/a", 1, 2), message("no/a", 1, 3)])
        .await;

    let time = humantime::format_rfc3339_millis(between).to_string();
    for (from, first) in
        [("earliest", 0), ("1h", 0), ("2000-01-01T00:00:00Z", 0), (&time, 1), ("0s", 2)]
    {
        let filter = format!("$replay/{from}/sensors/a");
        let mut reader = broker.subscriber(clean(from), &filter, 1).await;
        expect_numbers(&mut reader, first..2).await;
        expect_silence(&mut reader).await;
    }
    let mut both = broker.subscriber(clean("both"), &format!("$replay/{time}/+/a"), 1).await;
    let mut found = crate::numbers(&both.receive_many(2).await.unwrap());
    found.sort_unstable();
    assert_eq!(found, [1, 2]);
    expect_silence(&mut both).await;
}

#[tokio::test]
async fn a_replay_that_cannot_work_is_refused_with_the_reason() {
    let broker = Broker::start(STREAM).await;
    let mut client = broker.client("c").await;
    for (filter, words) in [
        ("$replay/earliest", "$replay/FROM/FILTER"),
        ("$replay/earliest/", "$replay/FROM/FILTER"),
        ("$replay/#", "$replay/FROM/FILTER"),
        ("$replay/yesterday/sensors/#", "earliest"),
        ("$replay/2030-01-31T12:00:00/sensors/#", "earliest"),
        ("$replay/18446744073709551615s1000000000ns/sensors/#", "earliest"),
        ("$replay/1h/other/#", "[[streams]]"),
        ("$share/g/$replay/1h/sensors/#", "shared"),
        ("$replay/1h/$share/g/sensors/#", "shared"),
    ] {
        let suback = client.subscribe_with(Subscribe::new(filter, 1)).await.unwrap();
        assert_eq!(suback.reasons, [0x8F], "{filter}");
        assert!(suback.properties.reason_string().unwrap().contains(words), "{filter}");
    }
}

#[tokio::test]
async fn a_reader_that_falls_behind_is_told_how_many_it_missed() {
    // Each message counts 9 bytes of topic and 6 of payload.
    let broker = Broker::start(&format!("{STREAM}max_size = 300")).await;
    broker.subscribe_and_leave(worker("r", 10), "$replay/earliest/sensors/a", 1).await;
    let both = (0..50).flat_map(|n| [message("sensors/a", 1, n), message("sensors/b", 1, n)]);
    broker.publish(both).await;
    let mut reader = broker.connect(worker("r", 10)).await;
    let first = reader.receive().await.unwrap();
    assert_eq!((number(&first), first.properties.user()), (40, vec![("replay-skipped", "40")]));
    assert!(reader.receive().await.unwrap().properties.user().is_empty());
    expect_numbers(&mut reader, 42..50).await;
    assert_eq!(broker.session("r").await.unwrap().dropped_by_cause["retention"], 40);
}

#[tokio::test]
async fn old_messages_leave_a_stream_that_nobody_reads() {
    let broker = Broker::start(&format!("{STREAM}max_age = '1s'")).await;
    broker.publish(messages("sensors/a", 1, 0..5000)).await;
    eventually("an empty stream", async || {
        let mut reader = broker.subscriber(clean("r"), ALL, 1).await;
        reader.recv_within(Duration::from_millis(300)).await.unwrap().map_or(Ok(()), Err)
    })
    .await;
    assert_eq!(broker.status().await.dropped_by_cause.get("retention"), None);
}

/// This is how `0s` looks to the stream when the reader's node has a clock that is ahead.
#[tokio::test]
async fn a_start_that_is_only_just_ahead_misses_nothing() {
    let broker = Broker::start(STREAM).await;
    let from = |ahead| {
        let time = SystemTime::now() + Duration::from_millis(ahead);
        format!("$replay/{}/sensors/#", humantime::format_rfc3339_millis(time))
    };
    let mut early = broker.subscriber(clean("early"), &from(3_600_000), 1).await;
    let mut reader = broker.subscriber(clean("r"), &from(900), 1).await;
    broker.publish(messages("sensors/a", 1, 0..1)).await;
    expect_numbers(&mut reader, 0..1).await;
    expect_silence(&mut early).await;
}
