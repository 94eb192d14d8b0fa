//! What clients make the broker hold stays within `limits.max_client_memory`.

use futures_util::future::{join, join_all};
use futures_util::{StreamExt, stream};
use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Packet, Property, Version, Will, frame};

use crate::harness::{
    Broker, MIB, Setup, eventually, expect_numbers, message, messages, number, padded, persistent,
};

const BUDGET: u64 = 32 * MIB;
const LARGE_BYTES: usize = 4 << 20;

async fn start() -> Broker {
    Broker::start("[limits]\nmax_client_memory = '32 MiB'\nmax_packet_size = '5 MiB'").await
}

/// The allocator keeps some of what was freed, and the store has its own memory.
fn assert_grew_within_budget(broker: &Broker, rss_before: u64) {
    let growth = broker.peak_rss_bytes() - rss_before;
    assert!(growth < 3 * BUDGET, "the broker grew by {} MiB", growth / MIB);
}

/// Sends all but the last byte, as far as the broker reads it, and stays connected.
fn stall(mut client: Client, mut packet: Vec<u8>) {
    packet.pop();
    tokio::spawn(async move {
        _ = client.send(packet).await;
        std::future::pending::<()>().await;
    });
}

async fn until_evicted(broker: &Broker, count: u64) {
    eventually("evictions", async || {
        let evicted = broker.metric("connections_evicted_total").await;
        (evicted >= count).then_some(()).ok_or(evicted)
    })
    .await;
}

async fn pass_large_message(broker: &Broker) {
    let mut reader = broker.subscriber(persistent(Version::V5, "reader"), "large", 1).await;
    let large = padded(message("large", 1, 0), LARGE_BYTES);
    join(broker.publish([large]), expect_numbers(&mut reader, 0..1)).await;
}

#[tokio::test]
async fn stalled_uploads_give_way_to_one_that_goes_on() {
    let broker = start().await;
    let before = broker.rss_bytes();
    for number in 0..80 {
        let client = broker.client(&format!("uploader-{number}")).await;
        stall(client, frame(0x30, &vec![1; LARGE_BYTES + 1000]));
    }
    until_evicted(&broker, 1).await;
    assert_grew_within_budget(&broker, before);
    pass_large_message(&broker).await;
    broker.logged(&["uploader-", "limits.max_client_memory"]).await;
}

#[tokio::test]
async fn unfinished_connects_take_little_and_keep_nobody_out() {
    let broker = start().await;
    let before = broker.rss_bytes();
    for _ in 0..400 {
        let client = Client::open(&broker.target(), Version::V5).await.unwrap();
        stall(client, frame(0x10, &vec![1; 500_000]));
    }
    until_evicted(&broker, 1).await;
    assert!(broker.metric("client_memory_bytes").await <= BUDGET / 16);
    assert_grew_within_budget(&broker, before);
    let will = Will::new("wills", vec![0; 60_000]);
    broker.connect(Connect::new(Version::V5, "testator").will(will)).await;
    pass_large_message(&broker).await;
}

#[tokio::test]
async fn more_uploads_than_fit_at_once_all_finish() {
    let broker = start().await;
    let before = broker.rss_bytes();
    // All is encoded beforehand, or the first would stall while the test is busy with the last.
    let (upload, mut clients) = (padded(message("void", 1, 0), LARGE_BYTES).id(1), Vec::new());
    for _ in 0..60 {
        let mut client = broker.client("").await;
        client.queue(upload.clone());
        clients.push(client);
    }
    for answer in join_all(clients.iter_mut().map(Client::recv)).await {
        assert!(matches!(answer, Ok(Packet::Puback(_))), "{answer:?}");
    }
    assert_grew_within_budget(&broker, before);
}

#[tokio::test]
async fn stalled_readers_share_the_budget_and_a_prompt_one_misses_nothing() {
    // The last kind acknowledges nothing, but its queue is on disk.
    for (qos, expiry_secs) in [(0, 0), (1, 0), (1, 60)] {
        let broker = start().await;
        let mut stalled = Vec::new();
        for number in 0..50 {
            let connect = Connect::new(Version::V5, format!("stalled-{number}"));
            stalled.push(broker.subscriber(connect.persistent(expiry_secs), "flood", qos).await);
        }
        let before = broker.rss_bytes();
        let mut prompt = broker.subscriber(Connect::new(Version::V5, "prompt"), "flood", qos).await;
        for numbers in (0..1200).step_by(10).map(|first| first..first + 10) {
            let burst = messages("flood", qos, numbers.clone()).map(|it| padded(it, 10_000));
            prompt.publish_all(burst).await.unwrap();
            expect_numbers(&mut prompt, numbers).await;
        }
        assert!(broker.metric("client_memory_bytes").await <= BUDGET);
        if expiry_secs == 0 {
            assert_grew_within_budget(&broker, before);
        } else {
            let mut back = broker.connect(persistent(Version::V5, "stalled-0")).await;
            expect_numbers(&mut back, 0..1200).await;
        }
    }
}

#[tokio::test]
async fn a_large_message_counts_once_for_all_its_readers() {
    let broker = start().await;
    broker.publish([padded(message("large", 1, 0), LARGE_BYTES).retain()]).await;
    let (before, mut readers) = (broker.rss_bytes(), Vec::new());
    for number in 0..50 {
        let connect = persistent(Version::V5, &format!("reader-{number}"));
        readers.push(broker.subscriber(connect, "large", 1).await);
    }
    join_all(readers.iter_mut().map(|reader| expect_numbers(reader, 0..1))).await;
    assert_eq!(broker.metric("connections_evicted_total").await, 0);
    assert_grew_within_budget(&broker, before);
}

#[tokio::test]
async fn topic_aliases_count() {
    let broker = start().await;
    let (before, mut clients) = (broker.rss_bytes(), Vec::new());
    for number in 0..60 {
        let mut client = broker.client(&format!("aliaser-{number}")).await;
        for alias in 1..=64 {
            let topic = format!("{alias:060000}");
            client.queue(message(&topic, 0, 0).with(Property::TopicAlias(alias)));
        }
        client.queue(Packet::Pingreq);
        _ = client.recv().await;
        clients.push(client);
    }
    until_evicted(&broker, 50).await;
    assert_grew_within_budget(&broker, before);
}

#[tokio::test]
async fn a_fleet_with_large_wills_gets_in_and_leaves_the_budget_free() {
    let broker = start().await;
    let connect = async |index| {
        let will = Will::new("wills", padded(message("", 0, index), 60_000).payload).qos(1);
        broker.connect(Connect::new(Version::V5, format!("testator-{index}")).will(will)).await
    };
    let testators =
        stream::iter(0..800).map(connect).buffer_unordered(200).collect::<Vec<_>>().await;
    assert!(broker.metric("client_memory_bytes").await < MIB);
    let mut heir = broker.subscriber(persistent(Version::V5, "heir"), "wills", 1).await;
    drop(testators);
    let mut numbers = Vec::new();
    heir.receive_each(800, |will| numbers.push(number(&will))).await.unwrap();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..800));
}

#[tokio::test]
async fn a_budget_without_room_for_the_largest_packets_stops_the_start() {
    let error = Setup::new("limits.max_client_memory = '63 MiB'").refusal().await;
    assert!(error.contains("limits.max_client_memory") && error.contains("64.0 MiB"), "{error}");
}
