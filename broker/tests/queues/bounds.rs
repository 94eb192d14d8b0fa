//! What members and readers cannot make grow.

use std::collections::BTreeSet;

use crate::dead_letters::POLICY;
use crate::harness::{Broker, MIB, each, eventually, message, messages, padded};
use crate::{GROUP, expect_silence, hold, numbers, worker};

const STREAM: &str = "[[streams]]\nname = 's'\nfilter = 'jobs/#'";

#[test]
fn a_large_message_is_not_copied_for_all_its_takers_at_once() {
    const COUNT: usize = 300;
    each(["$share/N/jobs/#", "$replay/Nh/jobs/#"], async |filter| {
        let broker = Broker::start(&format!("storage.shards = 1\n{STREAM}")).await;
        let mut client = broker.connect(worker("w", 10)).await;
        for index in 1..=COUNT {
            client.subscribe(filter.replace('N', &index.to_string()), 1).await.unwrap();
        }
        broker.publish([padded(message("jobs", 1, 0), 512 << 10)]).await;
        for _ in 0..COUNT {
            client.receive().await.unwrap();
        }
        expect_silence(&mut client).await;
        // The copies are 150 MiB, and a commit of them all would hold them four times.
        assert!(broker.peak_rss_bytes() < 400 * MIB, "{} MiB", broker.peak_rss_bytes() / MIB);
    });
}

#[tokio::test]
async fn more_readers_than_one_step_serves_all_get_their_turn() {
    let broker = Broker::start(STREAM).await;
    broker.subscribe_and_leave(worker("r", 100), "$replay/earliest/jobs/rare", 1).await;
    for hours in 1..10 {
        let filter = format!("$replay/{hours}h/jobs/rare");
        broker.subscribe_and_leave(worker("r", 100), &filter, 1).await;
    }
    broker.publish(messages("jobs/common", 1, 0..5000).chain([message("jobs/rare", 1, 7)])).await;
    let mut reader = broker.connect(worker("r", 100)).await;
    assert_eq!(numbers(&reader.receive_many(10).await.unwrap()), [7; 10]);
    expect_silence(&mut reader).await;
}

#[test]
fn subscribing_again_and_again_hoards_nothing() {
    each([GROUP, "$replay/earliest/jobs/#"], async |filter| {
        let broker = Broker::start(STREAM).await;
        broker.subscribe_and_leave(worker("keeper", 50), GROUP, 1).await;
        broker.publish(messages("jobs", 1, 0..500)).await;
        let mut hoarder = broker.connect(worker("hoarder", 10)).await;
        for _ in 0..20 {
            hoarder.subscribe(filter, 1).await.unwrap();
            hoarder.unsubscribe(filter).await.unwrap();
        }
        hold(&mut hoarder, 10).await;
        // Its connection has been handed its window, and 32 more.
        broker.session_where("hoarder", |it| it.queued <= 42).await;
        drop(hoarder);
        let done = broker.connect(worker("keeper", 50)).await.receive_many(500).await.unwrap();
        assert_eq!(BTreeSet::from_iter(numbers(&done)), (0..500).collect());
    });
}

#[tokio::test]
async fn a_backlog_shrinks_to_a_lowered_quota_in_steps() {
    let mut broker = Broker::start(POLICY).await;
    broker.subscribe_and_leave(worker("w", 1), GROUP, 1).await;
    broker.publish(messages("jobs", 1, 0..24).map(|it| padded(it, 1 << 20))).await;
    broker.setup.configure(&format!("limits.max_queue_messages = 2\n{POLICY}"));
    assert!(broker.setup.keelmq(&["reload"]).await.status.success());
    let mut last = 24;
    eventually("the backlog to fit its quota", async || {
        broker.publish(messages("jobs", 1, 0..1)).await;
        let depth = broker.call("GET", "queues/workers").await["depth"].as_u64().unwrap();
        assert!(std::mem::replace(&mut last, depth) <= depth + 5);
        if depth == 2 { Ok(()) } else { Err(depth) }
    })
    .await;
}
