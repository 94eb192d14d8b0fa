//! The caps on what all clients together may create.

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Publish, Subscribe, Version, Will};

use crate::harness::{Broker, Stop, eventually, expect_numbers, message, persistent};

const QUOTA_EXCEEDED: u8 = 0x97;

async fn connack_code(broker: &Broker, connect: Connect) -> u8 {
    let mut client = Client::open(&broker.target(), connect.version).await.unwrap();
    client.handshake(connect).await.unwrap().reason
}

async fn suback_codes(client: &mut Client, filters: &[&str]) -> Vec<u8> {
    let add = |all: Subscribe, filter: &&str| all.and(*filter, 1);
    let subscribe = filters[1..].iter().fold(Subscribe::new(filters[0], 1), add);
    client.subscribe_with(subscribe).await.unwrap().reasons
}

#[tokio::test]
async fn at_the_cap_only_a_new_persistent_session_is_refused() {
    let mut broker = Broker::start("limits.max_sessions = 3").await;
    for id in ["a", "b", "c"] {
        broker.subscribe_and_leave(persistent(Version::V5, id), "news", 1).await;
    }
    broker.publish([message("news", 1, 0)]).await;
    for restart in [None, Some(Stop::Kill)] {
        if let Some(how) = restart {
            broker.restart(how).await;
        }
        assert_eq!(connack_code(&broker, persistent(Version::V5, "d")).await, QUOTA_EXCEEDED);
        assert_eq!(connack_code(&broker, persistent(Version::V311, "d")).await, 3);
        broker.logged(&["limits.max_sessions"]).await;
        broker.client("clean").await;
    }
    expect_numbers(&mut broker.connect(persistent(Version::V5, "a")).await, 0..1).await;
    broker.connect(persistent(Version::V5, "b").clean_start(true)).await;

    // A clean start without an expiry ends the stored session.
    broker.client("c").await;
    broker.connect(persistent(Version::V5, "d")).await;
    assert_eq!(connack_code(&broker, persistent(Version::V5, "e")).await, QUOTA_EXCEEDED);
}

#[tokio::test]
async fn a_long_client_id_counts_as_several_sessions() {
    let broker = Broker::start("limits.max_sessions = 10").await;
    broker.connect(persistent(Version::V5, &"x".repeat(10_000))).await;
    assert_eq!(connack_code(&broker, persistent(Version::V5, "a")).await, QUOTA_EXCEEDED);
    for name in ["cap_used", "cap_limit"] {
        assert_eq!(broker.metric(&format!("{name}{{cap=\"max_sessions\"}}")).await, 10);
    }
}

#[tokio::test]
async fn the_subscriptions_of_stored_and_of_clean_sessions_share_one_cap() {
    let mut broker = Broker::start("limits.max_total_subscriptions = 4").await;
    let mut stored = broker.connect(persistent(Version::V5, "stored")).await;
    let mut clean = broker.client("clean").await;
    assert_eq!(suback_codes(&mut clean, &["a", "b"]).await, [1, 1]);
    assert_eq!(suback_codes(&mut stored, &["a", "b", "a", "c"]).await, [1, 1, 1, QUOTA_EXCEEDED]);
    assert_eq!(suback_codes(&mut clean, &["c", "b"]).await, [QUOTA_EXCEEDED, 1]);
    broker.logged(&["refused a subscription", "limits.max_total_subscriptions"]).await;

    clean.unsubscribe("a").await.unwrap();
    assert_eq!(suback_codes(&mut stored, &["c", "d"]).await, [1, QUOTA_EXCEEDED]);
    clean.disconnect().await.unwrap();
    assert_eq!(suback_codes(&mut stored, &["d", "e"]).await, [1, QUOTA_EXCEEDED]);

    broker.restart(Stop::Kill).await;
    let mut clean = broker.client("clean").await;
    assert_eq!(suback_codes(&mut clean, &["a"]).await, [QUOTA_EXCEEDED]);
    broker.client("stored").await;
    assert_eq!(suback_codes(&mut clean, &["a"]).await, [1]);
}

#[tokio::test]
async fn a_filter_counts_for_the_memory_that_it_takes() {
    let broker = Broker::start("limits.max_total_subscriptions = 3").await;
    let (long, deep) = ("x".repeat(768), "/".repeat(23));
    for connect in [persistent(Version::V5, "stored"), Connect::new(Version::V5, "clean")] {
        let mut client = broker.connect(connect).await;
        let codes = suback_codes(&mut client, &[&long, &deep, "$share/group/a"]).await;
        assert_eq!(codes, [QUOTA_EXCEEDED; 3]);
    }
}

#[tokio::test]
async fn shared_subscriptions_count_in_either_kind_of_session() {
    for connect in [persistent(Version::V5, "stored"), Connect::new(Version::V5, "clean")] {
        let broker = Broker::start("limits.max_total_subscriptions = 8").await;
        let mut client = broker.connect(connect).await;
        for (group, code) in [("a", 1), ("b", 1), ("c", QUOTA_EXCEEDED)] {
            assert_eq!(suback_codes(&mut client, &[&format!("$share/{group}/t")]).await, [code]);
        }
    }
}

#[tokio::test]
async fn at_the_cap_a_retained_message_may_only_replace_or_clear_another() {
    let broker = Broker::start("limits.max_retained_topics = 2").await;
    let mut watcher = broker.subscriber(Connect::new(Version::V5, "watcher"), "c", 1).await;
    let mut writer = broker.connect(persistent(Version::V5, "writer")).await;
    let mut retain = async |topic, qos, number| {
        writer.try_publish(message(topic, qos, number).retain()).await.unwrap()
    };
    assert_eq!([retain("a", 1, 0).await, retain("b", 1, 1).await], [0, 0]);
    for (topic, qos) in [("c", 1), ("c", 2), ("$delayed/0/c", 1)] {
        assert_eq!(retain(topic, qos, 2).await, QUOTA_EXCEEDED);
    }
    assert_eq!([retain("a", 2, 3).await, retain("b", 1, 4).await], [0, 0]);
    broker.logged(&["writer", "limits.max_retained_topics"]).await;

    // At QoS 0 it cannot be refused, and still reaches the subscribers.
    broker.publish([message("c", 0, 5).retain()]).await;
    expect_numbers(&mut watcher, 5..6).await;
    let status = broker.status().await;
    assert_eq!((status.retained, status.dropped_by_cause["too_many"]), (2, 4));

    let testator = |topic| Connect::new(Version::V5, "w").will(Will::new(topic, "gone").retain());
    assert_eq!(connack_code(&broker, testator("c")).await, QUOTA_EXCEEDED);
    broker.connect(testator("a")).await.disconnect().await.unwrap();

    broker.publish([Publish::new("b", "").qos(1).retain(), message("c", 1, 6).retain()]).await;
    for (topic, number) in [("a", 3), ("c", 6)] {
        let mut reader = broker.subscriber(Connect::new(Version::V5, "reader"), topic, 1).await;
        expect_numbers(&mut reader, number..number + 1).await;
    }
}

#[tokio::test]
async fn delayed_messages_are_refused_at_the_cap_until_some_are_due() {
    let broker = Broker::start("limits.max_delayed_messages = 2").await;
    let mut writer = broker.client("writer").await;
    for (number, expected) in [0, 0, QUOTA_EXCEEDED].into_iter().enumerate() {
        let code = writer.try_publish(message("$delayed/3600/later", 1, number)).await.unwrap();
        assert_eq!(code, expected);
    }
    broker.logged(&["writer", "limits.max_delayed_messages"]).await;

    let broker = Broker::start("limits.max_delayed_messages = 1").await;
    let mut reader = broker.subscriber(Connect::new(Version::V5, "reader"), "soon", 1).await;
    for number in 0..2 {
        let accepted = async || {
            let code = reader.try_publish(message("$delayed/0/soon", 1, number)).await.unwrap();
            (code == 0).then_some(()).ok_or(code)
        };
        eventually("room for a delayed message", accepted).await;
        expect_numbers(&mut reader, number..number + 1).await;
    }
}
