//! One of each thing that Mosquitto stores, and what its clients must find in KeelMQ.

use std::time::Duration;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{
    Ack, Connect, Packet, Property, Publish, Reason, Subscribe, Version, Will,
};

use crate::harness::{Broker, eventually, expect_numbers, message, messages, padded};
use crate::source::Source;

/// What the scene needs in `mosquitto.conf`.
pub const CONFIG: &str = "queue_qos0_messages true";

/// Recorded files have to outlast this.
const A_LIFETIME: u32 = 60 * 365 * 86_400;

const UNRELEASED_ID: u16 = 77;

fn ann(version: Version, id: &str) -> Connect {
    Connect::new(version, id).persistent(A_LIFETIME).login("ann", "ann")
}

fn bob(id: &str) -> Connect {
    ann(Version::V5, id).login("bob", "bob")
}

fn visitor() -> Connect {
    Connect::new(Version::V5, "visitor").login("bob", "bob")
}

fn properties() -> Vec<Property> {
    vec![
        Property::PayloadFormat(1),
        Property::ContentType("text/plain".into()),
        Property::ResponseTopic("answers/7".into()),
        Property::CorrelationData(vec![0, 0xFF, 7]),
        Property::user("site", "Z\u{fc}rich"),
        Property::user("site", "\"7\""),
    ]
}

fn rich(topic: &str) -> Publish {
    let lasting =
        Publish::new(topic, "rich").qos(2).retain().with(Property::MessageExpiry(A_LIFETIME));
    properties().into_iter().fold(lasting, Publish::with)
}

fn brief(topic: &str) -> Publish {
    Publish::new(topic, "brief").qos(1).retain().with(Property::MessageExpiry(1))
}

fn large() -> Publish {
    padded(message("b/large", 1, 0), 5000)
}

fn unreleased() -> Publish {
    message("a/late", 2, 30).id(UNRELEASED_ID)
}

/// Returns a client that has to stay connected until Mosquitto has stopped.
pub async fn play(source: &Source) -> Client {
    for (connect, filter, qos) in [
        (ann(Version::V311, "v3"), "a/#", 1),
        (ann(Version::V31, "zero"), "a/zero", 0),
        (bob("twin"), "b/large", 1),
        (bob("mourner"), "wills/#", 1),
        (bob("worker"), "$share/g/a/late", 1),
        (Connect::new(Version::V5, "brief").persistent(2).login("bob", "bob"), "b/large", 1),
    ] {
        source.subscribe_and_leave(connect, filter, qos).await;
    }
    // It lengthens its session as it leaves.
    let mut v5 =
        source.connect(Connect::new(Version::V5, "v5").persistent(1).login("bob", "bob")).await;
    let options = 2 | Subscribe::NO_LOCAL | Subscribe::RETAIN_AS_PUBLISHED;
    v5.subscribe_with(Subscribe::new("b/+", options).with(Property::SubscriptionId(300)))
        .await
        .unwrap();
    v5.disconnect_with(Reason::new(0).with(Property::SessionExpiry(A_LIFETIME))).await.unwrap();

    let mut publisher = source.connect(visitor()).await;
    publisher.publish_all(messages("a/zero", 1, 0..30)).await.unwrap();
    for it in [rich("b/rich"), brief("b/brief"), large(), Publish::new("r/", "plain").retain()] {
        publisher.publish(it).await.unwrap();
    }
    leave_handshakes_open(source, &mut publisher).await;

    let mut sender = source.connect(ann(Version::V311, "sender")).await;
    sender.send(unreleased()).await.unwrap();
    sender.expect_pubrec(UNRELEASED_ID).await.unwrap();
    sender.hang_up().await.unwrap();

    let mut online = source.connect(bob("online").will(Will::new("wills/a", "gone").qos(1))).await;
    online.subscribe("online", 1).await.unwrap();
    online
}

/// Returns once all that is brief has expired.
pub async fn outlast_the_brief() {
    tokio::time::sleep(Duration::from_secs(2)).await;
}

/// The packet ids 4, 6 and 7 stay in use, and one more message is queued behind them.
async fn leave_handshakes_open(source: &Source, publisher: &mut Client) {
    let mut slow = source.connect(bob("slow")).await;
    slow.subscribe("c", 2).await.unwrap();
    for (number, qos) in [1, 1, 1, 2, 1, 2, 1].into_iter().enumerate() {
        publisher.publish(message("c", qos, number)).await.unwrap();
        let got = slow.expect_publish().await.unwrap();
        assert_eq!(usize::from(got.id), number + 1);
        match got.id {
            4 => slow.send(Packet::Pubrec(Ack::new(4))).await.unwrap(),
            6 | 7 => {}
            _ => slow.acknowledge(&got).await.unwrap(),
        }
    }
    slow.expect_pubrel(4).await.unwrap();
    slow.hang_up().await.unwrap();
    publisher.publish(message("c", 2, 7)).await.unwrap();
}

/// The broker must have the users `ann` and `bob`.
pub async fn check(broker: &Broker) {
    let mut visitor = broker.connect(visitor()).await;
    check_queues(broker, &mut visitor).await;
    check_properties(broker, &mut visitor).await;
    check_open_handshakes(broker, &mut visitor).await;
    check_retained(&mut visitor).await;

    let mut mourner = resume(broker, bob("mourner")).await;
    assert_eq!(mourner.receive().await.unwrap().text(), "gone");
    expect_no_more(&mut visitor, &mut mourner, "wills/a").await;
    expect_no_more(&mut visitor, &mut resume(broker, bob("online")).await, "online").await;
    eventually("the brief session to end", async || {
        broker.session("brief").await.map_or(Ok(()), Err)
    })
    .await;
}

/// Only the SQLite file has shared subscriptions.
pub async fn check_group(broker: &Broker) {
    broker.connect(visitor()).await.publish(message("a/late", 1, 31)).await.unwrap();
    expect_numbers(&mut resume(broker, bob("worker")).await, 30..32).await;
}

async fn resume(broker: &Broker, connect: Connect) -> Client {
    let (is_v31, client) = (connect.version == Version::V31, broker.connect(connect).await);
    assert!(client.connack.session_present || is_v31, "{client:?}");
    client
}

/// This also shows that the subscription is there.
async fn expect_no_more(visitor: &mut Client, client: &mut Client, topic: &str) {
    visitor.publish(Publish::new(topic, "the end").qos(1)).await.unwrap();
    assert_eq!(client.receive().await.unwrap().text(), "the end", "{}", client.transcript());
}

async fn check_queues(broker: &Broker, visitor: &mut Client) {
    let mut v3 = resume(broker, ann(Version::V311, "v3")).await;
    expect_numbers(&mut v3, 0..31).await;
    // It may not have had its PUBREC, and its message is not passed on again.
    let mut sender = resume(broker, ann(Version::V311, "sender")).await;
    sender.publish(unreleased().dup()).await.unwrap();
    expect_no_more(visitor, &mut v3, "a/b").await;

    let mut zero = resume(broker, ann(Version::V31, "zero")).await;
    let got = zero.receive_many(30).await.unwrap();
    assert_eq!(got, Vec::from_iter(messages("a/zero", 0, 0..30)));
    expect_no_more(visitor, &mut zero, "a/zero").await;
}

async fn check_properties(broker: &Broker, visitor: &mut Client) {
    let mut v5 = resume(broker, bob("v5")).await;
    let got = v5.receive().await.unwrap();
    assert_eq!(got.properties.subscription_ids(), [300]);
    assert_is_rich(got);
    for client in [&mut v5, &mut resume(broker, bob("twin")).await] {
        assert_eq!(client.receive().await.unwrap().payload, large().payload);
    }
    v5.publish(Publish::new("b/own", "not for itself").qos(1)).await.unwrap();
    visitor.publish(Publish::new("b/rich", "").qos(1)).await.unwrap();
    let got = v5.receive().await.unwrap();
    assert_eq!((&*got.topic, got.properties.subscription_ids()), ("b/rich", vec![300]));
}

fn assert_is_rich(mut got: Publish) {
    assert_eq!((&*got.topic, &*got.text(), got.qos, got.retain), ("b/rich", "rich", 2, true));
    let left = got.properties.message_expiry().unwrap();
    assert!((A_LIFETIME / 2..A_LIFETIME).contains(&left), "{left}");
    got.properties
        .0
        .retain(|it| !matches!(it, Property::MessageExpiry(_) | Property::SubscriptionId(_)));
    assert_eq!(got.properties.0, properties());
}

async fn check_open_handshakes(broker: &Broker, visitor: &mut Client) {
    let mut slow = resume(broker, bob("slow")).await;
    let resent =
        [message("c", 2, 5).id(6).dup(), message("c", 1, 6).id(7).dup(), message("c", 2, 7).id(8)];
    assert_eq!(slow.recv().await.unwrap(), Packet::Pubrel(Ack::new(4)));
    for expected in &resent {
        assert_eq!(slow.expect_publish().await.unwrap(), *expected);
    }
    slow.send(Packet::Pubcomp(Ack::new(4))).await.unwrap();
    for it in &resent {
        slow.acknowledge(it).await.unwrap();
    }
    expect_no_more(visitor, &mut slow, "c").await;
    broker.session_where("slow", |session| session.queued == 0).await;
}

async fn check_retained(visitor: &mut Client) {
    visitor.subscribe("b/#", 2).await.unwrap();
    assert_is_rich(visitor.receive().await.unwrap());
    visitor.subscribe("r/#", 2).await.unwrap();
    assert_eq!(visitor.receive().await.unwrap(), Publish::new("r/", "plain").retain());
}
