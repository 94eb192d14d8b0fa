//! Peeking at a queue, and purging it.

use keelmq_conformance::wire::{Property, Publish, Version};
use serde_json::json;

use crate::column;
use crate::harness::{
    Broker, Stop, each, expect_numbers, message, messages, number, padded, pairs, persistent,
};

#[tokio::test]
async fn a_peek_pages_through_the_queue_and_takes_nothing() {
    let mut broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "#", 1).await;
    broker.publish(messages("jobs", 2, 0..15)).await;
    // These are on disk now, and the next ones in memory.
    broker.restart(Stop::Term).await;
    broker.publish(messages("jobs", 2, 15..25)).await;
    let all = broker.all_pages("backlog/away?limit=4", "messages").await;
    assert_eq!(column(&all, "payload"), json!(Vec::from_iter((0..25).map(|n| format!("{n:06}")))));
    assert!(
        all.iter().all(|it| it["qos"] == 1 && it["inflight"] == false && it["topic"] == "jobs")
    );
    expect_numbers(&mut broker.connect(persistent(Version::V5, "away")).await, 0..25).await;

    let _clean = broker.client("clean").await;
    assert_eq!(broker.request("GET", "backlog/clean", None).await.0, 409);
}

#[tokio::test]
async fn a_payload_is_text_or_base64_and_is_cut_on_request() {
    let broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "#", 1).await;
    let small = [&b"ab\xe6\xb8\xa9"[..], b"\xff\x00", b""].map(|it| Publish::new("a", it).qos(1));
    broker
        .publish(small.into_iter().chain((0..3).map(|n| padded(message("a", 1, n), 600_000))))
        .await;
    let cut = broker.all_pages("backlog/away?max_payload=4", "messages").await;
    assert_eq!(column(&cut, "payload"), json!(["ab", "/wA=", "", "0000", "0000", "0000"]));
    assert_eq!(column(&cut[..3], "encoding"), json!(["utf8", "base64", "utf8"]));
    assert_eq!(column(&cut[..4], "size"), json!([5, 2, 0, 600_000]));
    assert_eq!(column(&cut[..4], "truncated"), json!([true, false, false, true]));
    let whole =
        broker.all_pages(&format!("backlog/away?max_payload={}", u64::MAX), "messages").await;
    assert_eq!(column(&whole, "truncated"), json!([false; 6].to_vec()));
}

#[tokio::test]
async fn a_purge_is_counted_and_survives_a_crash() {
    let mut broker = Broker::start("").await;
    for id in ["purged", "spared"] {
        broker.subscribe_and_leave(persistent(Version::V5, id), "jobs", 1).await;
    }
    broker.publish(messages("jobs", 1, 0..1500)).await;
    broker.restart(Stop::Term).await;
    broker.publish(messages("jobs", 1, 1500..2048)).await;
    let answer = broker.call("DELETE", "backlog/purged").await;
    assert_eq!(answer, json!({ "purged": 2048, "queued": 0 }));
    broker.logged(&["purged a queue", "2048"]).await;
    broker.restart(Stop::Kill).await;

    let session = broker.session("purged").await.unwrap();
    assert_eq!((session.queued_bytes, session.dropped_by_cause["purged"]), (0, 2048));
    assert_eq!(broker.status().await.dropped_by_cause["purged"], 2048);
    expect_numbers(&mut broker.connect(persistent(Version::V5, "spared")).await, 0..2048).await;
    let mut purged = broker.connect(persistent(Version::V5, "purged")).await;
    broker.expect_no_more(&mut purged, "jobs", 1).await;
}

#[test]
fn a_purge_leaves_what_is_in_flight_with_its_packet_ids() {
    each(pairs([1, 2], [false, true]), async |(qos, crashes)| {
        let mut broker = Broker::start("").await;
        let connect = persistent(Version::V5, "slow").with(Property::ReceiveMaximum(2));
        let mut client = broker.subscriber(connect.clone(), "jobs", qos).await;
        broker.publish(messages("jobs", qos, 0..200)).await;
        let mut begun = Vec::new();
        for _ in 0..2 {
            begun.push(client.expect_publish().await.unwrap());
        }
        let answer = broker.call("DELETE", "backlog/slow").await;
        let kept = answer["queued"].as_u64().unwrap() as usize;
        assert!((2..100).contains(&kept) && answer["purged"] == 200 - kept, "{answer}");
        let left = broker.all_pages("backlog/slow?", "messages").await;
        assert_eq!(column(&left, "inflight"), json!(vec![true; kept]));
        broker.publish(messages("jobs", qos, 200..210)).await;

        if crashes {
            broker.restart(Stop::Kill).await;
            client = broker.connect(connect).await;
            for first in &begun {
                let again = client.expect_publish().await.unwrap();
                assert_eq!((again.id, again.dup, number(&again)), (first.id, true, number(first)));
            }
        }
        for message in &begun {
            client.acknowledge(message).await.unwrap();
        }
        expect_numbers(&mut client, 2..kept).await;
        expect_numbers(&mut client, 200..210).await;
        broker.expect_no_more(&mut client, "jobs", qos).await;
    });
}

#[tokio::test]
async fn a_message_after_a_purge_waits_for_a_packet_id_that_is_still_in_use() {
    let broker = Broker::start("storage.durability = 'os'").await;
    let connect = persistent(Version::V5, "slow").with(Property::ReceiveMaximum(2));
    let mut client = broker.subscriber(connect, "jobs", 1).await;
    // The next message would have the packet id of the first.
    broker.publish(messages("jobs", 1, 0..65_535)).await;
    let first = client.expect_publish().await.unwrap();
    let kept = broker.call("DELETE", "backlog/slow").await["queued"].as_u64().unwrap() as usize;
    broker.publish([message("jobs", 1, 65_535)]).await;
    for wanted in 1..kept {
        assert_eq!(number(&client.receive().await.unwrap()), wanted);
    }
    client.ping().await.unwrap();
    let session = broker.session_where("slow", |it| it.queued == 2).await;
    assert_eq!(session.inflight, 1);
    client.acknowledge(&first).await.unwrap();
    let next = client.receive().await.unwrap();
    assert_eq!((number(&next), next.id), (65_535, first.id));
}
