//! How many copies a subscriber gets, and what they look like.

use std::collections::HashSet;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Ack, Connect, Packet, Property, Publish, Subscribe, Version};

use crate::harness::{
    Broker, Stop, VERSIONS, each, expect_numbers, message, messages, number, pairs, persistent,
};

#[test]
fn a_resent_qos_2_id_is_acknowledged_each_time_and_delivered_once() {
    each(pairs(VERSIONS, Stop::BOTH), async |(version, stop)| {
        let mut broker = Broker::start("").await;
        broker.subscribe_and_leave(persistent(version, "reader"), "once", 2).await;
        let first = message("once", 2, 0).id(7);
        let resend = async |writer: &mut Client| {
            // In one write, so that the copies arrive before the first is committed.
            (0..4).for_each(|_| writer.queue(first.clone().dup()));
            for _ in 0..4 {
                assert!(writer.expect_pubrec(7).await.unwrap().reason < 0x80);
            }
        };
        resend(&mut broker.connect(persistent(version, "writer")).await).await;
        resend(&mut broker.connect(persistent(version, "writer")).await).await;
        broker.restart(stop).await;
        let mut writer = broker.connect(persistent(version, "writer")).await;
        resend(&mut writer).await;
        writer.send(Packet::Pubrel(Ack::new(7))).await.unwrap();
        assert_eq!(writer.expect_pubcomp(7).await.unwrap().reason, 0);

        // After PUBCOMP, the id names a new message.
        broker.restart(stop).await;
        let mut writer = broker.connect(persistent(version, "writer")).await;
        writer.publish(message("once", 2, 1).id(7)).await.unwrap();
        let mut reader = broker.connect(persistent(version, "reader")).await;
        expect_numbers(&mut reader, 0..2).await;
        broker.expect_no_more(&mut reader, "once", 2).await;
    });
}

#[tokio::test]
async fn a_resent_qos_2_id_reaches_a_clean_subscriber_once() {
    let broker = Broker::start("").await;
    let mut reader = broker.subscriber(Connect::new(Version::V5, "reader"), "once", 2).await;
    for connect in [Connect::new(Version::V311, "clean"), persistent(Version::V311, "stored")] {
        let mut writer = broker.connect(connect).await;
        (0..4).for_each(|_| writer.queue(message("once", 2, 0).id(7).dup()));
        for _ in 0..4 {
            writer.expect_pubrec(7).await.unwrap();
        }
        expect_numbers(&mut reader, 0..1).await;
        broker.expect_no_more(&mut reader, "once", 2).await;
    }
}

#[test]
fn unfinished_deliveries_resume_after_a_restart_with_their_ids() {
    each(pairs([Version::V311, Version::V5], Stop::BOTH), async |(version, stop)| {
        let mut broker = Broker::start("").await;
        let mut reader = broker.subscriber(persistent(version, "reader"), "open", 2).await;
        let mut sent = Vec::new();
        for (number, qos) in [2, 2, 1].into_iter().enumerate() {
            broker.publish([message("open", qos, number)]).await;
            sent.push(reader.expect_publish().await.unwrap());
        }
        reader.send(Packet::Pubrec(Ack::new(sent[0].id))).await.unwrap();
        reader.expect_pubrel(sent[0].id).await.unwrap();

        broker.restart(stop).await;
        let mut reader = broker.connect(persistent(version, "reader")).await;
        reader.expect_pubrel(sent[0].id).await.unwrap();
        assert_eq!(reader.receive().await.unwrap(), sent[1].clone().dup());
        assert_eq!(reader.receive().await.unwrap(), sent[2].clone().dup());
        broker.expect_no_more(&mut reader, "open", 2).await;
    });
}

async fn subscribe_overlapping(client: &mut Client) {
    for (id, filter, qos) in [(1, "a/b", 0), (2, "a/+", 2), (3, "a/#", 1), (4, "a/c", 2)] {
        let subscribe = Subscribe::new(filter, qos).with(Property::SubscriptionId(id));
        assert_eq!(client.subscribe_with(subscribe).await.unwrap().reasons, [qos]);
    }
}

async fn expect_one_copy(broker: &Broker, client: &mut Client, qos: u8) {
    let copy = client.receive().await.unwrap();
    let ids = if client.version() == Version::V5 { vec![1, 2, 3] } else { vec![] };
    assert_eq!((copy.qos, copy.properties.subscription_ids()), (qos, ids));
    broker.expect_no_more(client, "a/b", qos).await;
}

#[test]
fn overlapping_subscriptions_give_one_copy_at_the_highest_qos_with_every_id() {
    each(VERSIONS, async |version| {
        let mut broker = Broker::start("").await;
        for connect in [Connect::new(version, "clean"), persistent(version, "stored")] {
            let mut client = broker.connect(connect).await;
            subscribe_overlapping(&mut client).await;
            for qos in 0..=2 {
                broker.publish([message("a/b", qos, 0)]).await;
                expect_one_copy(&broker, &mut client, qos).await;
            }
            client.disconnect().await.unwrap();
        }
        broker.publish([message("a/b", 2, 0)]).await;
        broker.restart(Stop::Kill).await;
        expect_one_copy(&broker, &mut broker.connect(persistent(version, "stored")).await, 2).await;
    });
}

#[tokio::test]
async fn no_subscriber_sees_the_topic_alias_of_a_publisher() {
    let mut broker = Broker::start("").await;
    let mut live = broker.subscriber(Connect::new(Version::V5, "live"), "#", 1).await;
    let mut old = broker.subscriber(Connect::new(Version::V311, "old"), "#", 1).await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "#", 1).await;
    let sent = [("first", "first"), ("", "first"), ("second", "second"), ("", "second")];
    let aliased = |(topic, _)| message(topic, 1, 0).retain().with(Property::TopicAlias(5));
    broker.publish(sent.map(aliased)).await;

    let topics = async |client: &mut Client, count| {
        let received = client.receive_many(count).await.unwrap();
        assert!(received.iter().all(|message| message.properties.topic_alias().is_none()));
        Vec::from_iter(received.into_iter().map(|message| message.topic))
    };
    let meant = sent.map(|(_, topic)| topic);
    assert_eq!(topics(&mut live, 4).await, meant);
    assert_eq!(topics(&mut old, 4).await, meant);
    broker.restart(Stop::Kill).await;
    assert_eq!(topics(&mut broker.connect(persistent(Version::V5, "away")).await, 4).await, meant);
    let mut late = broker.subscriber(Connect::new(Version::V5, "late"), "second", 1).await;
    assert_eq!(topics(&mut late, 1).await, ["second"]);
}

#[tokio::test]
async fn properties_survive_the_queue_and_the_retained_store() {
    let mut broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "ask", 1).await;
    let ask = (Publish::new("ask", "{}").qos(1).retain())
        .with(Property::user("k", "2"))
        .with(Property::user("k", "1"))
        .with(Property::PayloadFormat(1))
        .with(Property::ContentType("application/json".into()))
        .with(Property::ResponseTopic("answer".into()))
        .with(Property::CorrelationData(vec![0, 255]));
    broker.publish([ask.clone()]).await;
    broker.restart(Stop::Kill).await;
    let away = broker.connect(persistent(Version::V5, "away")).await;
    let late = broker.subscriber(Connect::new(Version::V5, "late"), "ask", 1).await;
    for mut client in [away, late] {
        let mut properties = client.receive().await.unwrap().properties.0;
        let mut expected = ask.properties.0.clone();
        properties.sort_by_key(Property::id);
        expected.sort_by_key(Property::id);
        assert_eq!(properties, expected);
    }
}

#[test]
fn an_mqtt_3_burst_that_waits_for_nothing_is_never_cut_off_and_loses_nothing() {
    const COUNT: u16 = 10_000;
    let writers = [Connect::new(Version::V311, "clean"), persistent(Version::V311, "stored")];
    each(writers, async |writer| {
        let broker = Broker::start("").await;
        broker.subscribe_and_leave(persistent(Version::V311, "reader"), "burst", 2).await;
        let mut writer = broker.connect(writer).await;
        (1..=COUNT).for_each(|id| writer.queue(message("burst", 2, id.into()).id(id)));
        for id in 1..=COUNT {
            writer.expect_pubrec(id).await.unwrap();
        }
        (1..=COUNT).for_each(|id| writer.queue(Packet::Pubrel(Ack::new(id))));
        for id in 1..=COUNT {
            writer.expect_pubcomp(id).await.unwrap();
        }
        let mut reader = broker.connect(persistent(Version::V311, "reader")).await;
        expect_numbers(&mut reader, 1..usize::from(COUNT) + 1).await;
        broker.expect_no_more(&mut reader, "burst", 2).await;
    });
}

#[test]
fn the_live_members_of_a_group_get_everything_while_one_is_offline() {
    const GROUP: &str = "$share/workers/jobs";
    each(pairs([Version::V311, Version::V5], 0..=2), async |(version, qos)| {
        let mut broker = Broker::start("").await;
        for id in ["a", "b", "away"] {
            broker.subscribe_and_leave(persistent(version, id), GROUP, qos).await;
        }
        for _ in 0..2 {
            let a = broker.connect(persistent(version, "a")).await;
            let b = broker.connect(persistent(version, "b")).await;
            broker.publish(messages("jobs", qos, 0..90)).await;
            let mut done = HashSet::new();
            for mut member in [a, b] {
                for job in member.receive_many(45).await.unwrap() {
                    assert!(done.insert(number(&job)), "both members got {job:?}");
                }
                member.disconnect().await.unwrap();
            }
            assert_eq!(broker.status_where(|status| status.queued == 0).await.dropped, 0);
            broker.restart(Stop::Kill).await;
        }
    });
}
