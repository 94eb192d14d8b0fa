//! Work that is done in slices, or waits for its turn, still loses nothing and keeps its order.

use futures_util::future::{join, join_all};
use futures_util::{StreamExt, stream};
use keelmq_conformance::wire::{Connect, Publish, Subscribe, Unsubscribe, Version};

use crate::harness::{Broker, Stop, expect_numbers, message, messages, number, padded, persistent};

#[tokio::test]
async fn wide_and_narrow_publishes_of_one_client_keep_their_order() {
    const COUNT: usize = 60;
    let broker = Broker::start("node.workers = 2\nlimits.max_client_memory = '64 MiB'").await;
    let mut crowd = Vec::new();
    for index in 0..400 {
        let connect = Connect::new(Version::V5, format!("crowd-{index}")).persistent(index % 2);
        crowd.push(broker.subscriber(connect, "+/wide", 1).await);
    }
    let mut reader = broker.subscriber(Connect::new(Version::V5, "reader"), "+/+", 1).await;
    let publish = async |name: &str| {
        let topic = |index: usize| format!("{name}/{}", ["wide", "narrow"][index % 2]);
        let all = (0..COUNT).map(|index| padded(message(&topic(index), 1, index), 4000));
        broker.publish(all).await;
    };
    let numbers_from = |name: &str, all: &[Publish]| {
        Vec::from_iter(all.iter().filter(|it| it.topic.starts_with(name)).map(number))
    };
    let read = crowd.iter_mut().map(async |client| {
        let all = client.receive_many(COUNT).await.unwrap();
        for name in ["a", "b"] {
            assert_eq!(numbers_from(name, &all), Vec::from_iter((0..COUNT).step_by(2)));
        }
    });
    join(join_all(read), join(publish("a"), publish("b"))).await;
    let all = reader.receive_many(2 * COUNT).await.unwrap();
    for name in ["a", "b"] {
        assert_eq!(numbers_from(name, &all), Vec::from_iter(0..COUNT));
    }
}

#[tokio::test]
async fn a_publish_that_waits_for_its_turn_counts_although_its_client_has_left() {
    let broker = Broker::start("").await;
    for index in 0..2000 {
        broker.subscriber(persistent(Version::V5, &format!("away-{index}")), "all", 1).await;
    }
    let mut reader = broker.subscriber(Connect::new(Version::V5, "reader"), "all", 1).await;
    let mut writer = broker.client("writer").await;
    messages("all", 1, 0..100).zip(1..).for_each(|(message, id)| writer.queue(message.id(id)));
    writer.flush().await.unwrap();
    writer.hang_up().await.unwrap();
    expect_numbers(&mut reader, 0..100).await;
}

#[tokio::test]
async fn a_publish_that_is_stored_in_slices_is_in_every_queue_once_it_is_acknowledged() {
    const SESSIONS: usize = 14_000;
    let mut broker = Broker::start("").await;
    let connect = |index| persistent(Version::V5, &format!("away-{index}"));
    let leave = async |index| {
        broker.subscriber(connect(index), "all", 1).await.disconnect().await.unwrap();
    };
    stream::iter(0..SESSIONS).for_each_concurrent(200, leave).await;
    let mut reader = broker.subscriber(connect(0), "one", 1).await;
    broker.publish((0..6).map(|index| message(["all", "one"][index % 2], 1, index))).await;
    expect_numbers(&mut reader, 0..6).await;
    reader.disconnect().await.unwrap();
    broker.publish([message("all", 1, 6)]).await;
    broker.restart(Stop::Kill).await;
    assert_eq!(broker.status().await.queued, 4 * SESSIONS as u64 - 3);
}

#[tokio::test]
async fn delayed_messages_for_many_queues_all_arrive_although_the_broker_stops_meanwhile() {
    const COUNT: usize = 200;
    let mut broker = Broker::start("").await;
    let connect = |index| persistent(Version::V5, &format!("away-{index}"));
    for index in 0..1000 {
        broker.subscriber(connect(index), "all", 1).await;
    }
    let mut first = broker.connect(connect(0)).await;
    let mut writer = broker.client("writer").await;
    for (sent, awaited) in [(0..COUNT, 0..COUNT), (COUNT..2 * COUNT, COUNT..COUNT + 1)] {
        writer.publish_all(messages("$delayed/1/all", 1, sent)).await.unwrap();
        expect_numbers(&mut first, awaited).await;
    }
    broker.restart(Stop::Term).await;
    expect_numbers(&mut broker.connect(connect(999)).await, 0..2 * COUNT).await;
}

#[tokio::test]
async fn thousands_of_filters_in_one_packet_all_take_effect() {
    const COUNT: usize = 3000;
    let broker = Broker::start("").await;
    let filter = |index: usize| format!("t/{index}");
    broker.publish([message(&filter(COUNT - 1), 1, 0).retain()]).await;
    for expiry_secs in [0, 60] {
        let connect = Connect::new(Version::V5, "many").persistent(expiry_secs);
        let mut client = broker.connect(connect.clone()).await;
        let all = (1..COUNT).fold(Subscribe::new(filter(0), 1), |all, it| all.and(filter(it), 1));
        assert_eq!(client.subscribe_with(all).await.unwrap().reasons, [1; COUNT]);
        expect_numbers(&mut client, 0..1).await;
        if expiry_secs > 0 {
            client.disconnect().await.unwrap();
            client = broker.connect(connect).await;
        }
        broker.publish((0..COUNT).map(|index| message(&filter(index), 0, index))).await;
        expect_numbers(&mut client, 0..COUNT).await;

        let most = (2..COUNT).fold(Unsubscribe::new(filter(1)), |all, it| all.and(filter(it)));
        assert_eq!(client.unsubscribe_with(most).await.unwrap().reasons, [0; COUNT - 1]);
        broker.publish((1..COUNT).map(|index| message(&filter(index), 1, index))).await;
        broker.expect_no_more(&mut client, &filter(0), 1).await;
    }
}
