//! `limits.queue_qos0`.

use keelmq_conformance::wire::{Connect, Publish, Version};

use crate::harness::{Broker, Cluster, Stop, each, expect_numbers, message, messages, persistent};

const QUEUEING: &str = "limits.queue_qos0 = true";

fn device() -> Connect {
    persistent(Version::V5, "device")
}

#[test]
fn messages_wait_in_order_through_a_crash_and_keep_their_qos() {
    each([0, 1], async |granted| {
        let mut broker = Broker::start(QUEUEING).await;
        broker.subscribe_and_leave(device(), "t", granted).await;
        let sent =
            Vec::from_iter((0..3000).map(|number| message("t", u8::from(number % 3 == 2), number)));
        broker.publish(sent.clone()).await;
        broker.restart(Stop::Kill).await;

        let mut client = broker.connect(device()).await;
        for (got, sent) in client.receive_many(sent.len()).await.unwrap().into_iter().zip(sent) {
            assert_eq!((got.payload, got.qos), (sent.payload, sent.qos.min(granted)));
        }
        broker.expect_no_more(&mut client, "t", 0).await;
        client.disconnect().await.unwrap();
        broker.session_where("device", |session| !session.connected && session.queued == 0).await;
        broker.expect_no_more(&mut broker.connect(device()).await, "t", 0).await;
    });
}

#[tokio::test]
async fn one_that_may_have_been_sent_is_not_sent_again_after_a_crash() {
    let mut broker = Broker::start(&format!("{QUEUEING}\nlimits.max_inflight = 1")).await;
    let mut client = broker.subscriber(device(), "t", 1).await;
    // The second is handed to the connection, and waits there for the first to be acknowledged.
    broker.publish([message("t", 1, 0), message("t", 0, 1), message("t", 1, 2)]).await;
    client.expect_publish().await.unwrap();
    broker.restart(Stop::Kill).await;
    let got = broker.connect(device()).await.receive_many(2).await.unwrap();
    assert_eq!([got[0].text(), got[1].text()], ["000000", "000002"]);
}

#[tokio::test]
async fn retained_messages_and_statistics_arrive_and_a_clean_session_queues_nothing() {
    let broker = Broker::start(&format!("{QUEUEING}\nnode.sys_interval = '20ms'")).await;
    broker.publish([Publish::new("t", "kept").qos(1).retain()]).await;
    let _clean = broker.subscriber(Connect::new(Version::V5, "clean"), "t", 0).await;
    let mut client = broker.subscriber(device(), "t", 0).await;
    assert_eq!(client.receive().await.unwrap(), Publish::new("t", "kept").retain());
    client.subscribe("$SYS/broker/messages/sent", 0).await.unwrap();
    assert!(!client.receive_many(3).await.unwrap()[2].retain);
    client.disconnect().await.unwrap();
    broker.session_where("device", |session| !session.connected).await;
    broker.publish([message("t", 0, 0), message("t", 1, 1)]).await;
    assert_eq!(broker.status().await.queued, 2);
}

#[tokio::test]
async fn a_session_follows_a_change_of_the_setting_from_its_next_connect() {
    let mut broker = Broker::start("").await;
    broker.subscribe_and_leave(device(), "t", 1).await;
    for (toml, first) in [(QUEUEING, 0), ("", 1)] {
        broker.setup.configure(toml);
        broker.restart(Stop::Term).await;
        broker.connect(device()).await.disconnect().await.unwrap();
        broker.session_where("device", |session| !session.connected).await;
        broker.publish([message("t", 0, 0), message("t", 1, 1)]).await;
        let mut client = broker.connect(device()).await;
        expect_numbers(&mut client, first..2).await;
        client.disconnect().await.unwrap();
        broker.session_where("device", |session| session.queued == 0).await;
    }
}

#[tokio::test]
async fn in_a_cluster_each_message_comes_once_whether_its_client_is_there_or_away() {
    let cluster = Cluster::start(3, &format!("{QUEUEING}\nstorage.shards = 4")).await;
    let [first, second, third] = &cluster.nodes[..] else { unreachable!() };
    let mut client = first.subscriber(device(), "t", 0).await;
    second.publish(messages("t", 0, 0..100)).await;
    expect_numbers(&mut client, 0..100).await;
    client.disconnect().await.unwrap();
    first.session_where("device", |session| !session.connected).await;
    second.publish(messages("t", 0, 100..200)).await;
    let mut client = third.connect(device()).await;
    expect_numbers(&mut client, 100..200).await;
    second.expect_no_more(&mut client, "t", 0).await;
}
