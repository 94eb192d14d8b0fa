use std::collections::BTreeSet;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Packet, Property, Publish, Subscribe, Version, Will};

use crate::harness::{Broker, Stop, VERSIONS, each, pairs};
use crate::site::*;

const ANN: &str = "user ann\ntopic open/#\ntopic read end\n";

#[test]
fn a_forbidden_publish_is_acknowledged_and_dropped() {
    each(pairs(VERSIONS, [false, true]), async |(version, is_persistent)| {
        let broker = setup(USERS_AND_ACL, ANN).start().await;
        let mut root = broker.connect(user("root", "")).await;
        root.subscribe("#", 2).await.unwrap();
        let connect = Connect { version, ..user("ann", "a") };
        let mut ann =
            broker.connect(if is_persistent { connect.persistent(60) } else { connect }).await;
        for qos in 0..=2 {
            let code =
                ann.try_publish(Publish::new("closed", "x").qos(qos).retain()).await.unwrap();
            assert_eq!(code, if version == Version::V5 && qos > 0 { NOT_AUTHORIZED } else { 0 });
        }
        ann.publish(Publish::new("open", "x").qos(2)).await.unwrap();
        assert!(topics_before(&mut root, "open").await.is_empty());
        await_denied(&broker, 3).await;
        assert_eq!(broker.status().await.retained, 0);
        assert_eq!(broker.lines_with(&["dropped a publish", "closed"]).len(), 1);
    });
}

#[tokio::test]
async fn only_the_state_of_a_bridge_may_be_published_to_sys() {
    let broker = Broker::start("").await;
    let mut client = broker.connect(anonymous("")).await;
    for (topic, is_denied) in [
        ("$SYS", true),
        ("$SYS/broker/uptime", true),
        ("$SYS/broker/connection/edge/state", false),
        ("$SYSTEM/a", false),
    ] {
        let code = client.try_publish(Publish::new(topic, "1").qos(1)).await.unwrap();
        assert_eq!(code == NOT_AUTHORIZED, is_denied, "{topic}");
    }
    broker.connect(anonymous("").will(Will::new("$SYS/a", "x"))).await;
    await_denied(&broker, 3).await;
}

#[test]
fn retained_and_live_messages_reach_only_those_who_may_read_them() {
    each(pairs([0, 1], [0, 60]), async |(qos, expiry)| {
        let broker = setup(USERS_AND_ACL, ANN).start().await;
        let mut root = broker.connect(user("root", "")).await;
        for topic in ["closed/kept", "open/kept"] {
            root.publish(Publish::new(topic, "x").qos(1).retain()).await.unwrap();
        }
        let mut ann = broker.connect(user("ann", "a").persistent(expiry)).await;
        ann.subscribe("#", qos).await.unwrap();
        assert!(topics_before(&mut ann, "open/kept").await.is_empty());
        publish(&broker, &["closed/live", "open/live", "end"]).await;
        assert_eq!(topics_before(&mut ann, "end").await, ["open/live"]);
        await_denied(&broker, 2).await;
    });
}

#[test]
fn after_a_restart_the_stored_identity_decides_what_is_queued() {
    each(pairs(Stop::BOTH, [0, 1]), async |(how, index)| {
        let limits = "limits = { max_queue_messages = 3, queue_overflow = 'reject' }\n";
        let listeners = "[[listeners]]\n[[listeners]]\nauth.acl_file = 'other'";
        let acl = "pattern read %u/%c\npattern read end";
        let setup = setup(&format!("{USERS_AND_ACL}{limits}{listeners}"), acl);
        setup.write("other", "user ann\ntopic other\ntopic end");
        let mut broker = setup.start().await;
        let connect = user("ann", "a").persistent(600);
        let mut ann = knock(&listener(&broker, index), connect.clone()).await;
        ann.subscribe("#", 2).await.unwrap();
        ann.disconnect().await.unwrap();
        broker.restart(how).await;

        let permitted = ["ann/a", "other"][index];
        publish(&broker, &["ann/a", "ann/b", "other"]).await;
        let mut root = broker.connect(user("root", "r").persistent(600)).await;
        // The queue is full for the last of these, which is not for it and so is not rejected.
        for topic in ["bob/a", permitted, "end", "bob/a"] {
            root.publish(Publish::new(topic, "x").qos(2)).await.unwrap();
        }
        // A replay of the log must come to the same queue, whatever the ACL says by then.
        broker.setup.write("acl", "pattern #");
        broker.setup.write("other", "pattern #");
        broker.restart(how).await;
        let session = broker.session("a").await.unwrap();
        assert_eq!((session.queued, session.dropped_by_cause["not_authorized"]), (3, 4));
        let mut ann = knock(&listener(&broker, index), connect).await;
        assert_eq!(topics_before(&mut ann, "end").await, [permitted; 2]);
    });
}

#[tokio::test]
async fn a_right_that_is_withdrawn_also_stops_what_is_queued_or_was_begun() {
    let mut broker = setup(USERS_AND_ACL, ANN).start().await;
    let connect = user("ann", "a").persistent(600);
    let mut ann = broker.connect(connect.clone()).await;
    ann.subscribe("#", 2).await.unwrap();
    let mut root = broker.connect(user("root", "")).await;
    root.publish(Publish::new("open/begun", "x").qos(2)).await.unwrap();
    let begun = ann.expect_publish().await.unwrap();
    ann.disconnect().await.unwrap();
    publish(&broker, &["open/queued", "end"]).await;

    broker.setup.write("acl", "user ann\ntopic end");
    reload(&mut broker).await;
    let mut ann = broker.connect(connect).await;
    assert!(matches!(ann.recv().await.unwrap(), Packet::Pubrel(ack) if ack.id == begun.id));
    assert!(topics_before(&mut ann, "end").await.is_empty());
    let session = broker.session_where("a", |session| session.queued == 0).await;
    assert_eq!(session.dropped_by_cause["not_authorized"], 2);
}

#[tokio::test]
async fn a_will_needs_the_right_when_it_is_left_and_when_it_is_due() {
    let mut broker = setup(USERS_AND_ACL, ANN).start().await;
    let mut root = broker.connect(user("root", "r").persistent(600)).await;
    root.subscribe("#", 1).await.unwrap();
    let with_will = |topic| user("ann", "").will(Will::new(topic, "x").qos(1).retain());
    broker.connect(with_will("closed")).await.hang_up().await.unwrap();
    await_denied(&broker, 1).await;

    let _cut_off =
        [broker.connect(with_will("open/a")).await, broker.connect(with_will("open/b")).await];
    broker.setup.write("acl", "user ann\ntopic open/b\nuser root\ntopic #");
    broker.restart(Stop::Kill).await;
    await_denied(&broker, 1).await;
    publish(&broker, &["end"]).await;
    let mut root = broker.connect(user("root", "r").persistent(600)).await;
    assert_eq!(topics_before(&mut root, "end").await, ["open/b"]);
    assert_eq!(broker.status().await.retained, 1);
}

#[tokio::test]
async fn a_shared_subscription_passes_over_members_who_may_not_read() {
    let mut broker = setup(USERS_AND_ACL, ANN).start().await;
    let member = |name| user(name, name).persistent(600).with(Property::ReceiveMaximum(10));
    let (mut ann, mut bob) =
        (broker.connect(member("ann")).await, broker.connect(member("bob")).await);
    for client in [&mut ann, &mut bob] {
        client.subscribe("$share/g/#", 1).await.unwrap();
    }
    let topics = ["open/1", "open/2", "open/3", "closed", "end"];
    let readable = ["end", "open/1", "open/2", "open/3"];
    // A message that one member passes over may be overtaken.
    let sorted_topics = async |client: &mut Client, count| {
        let messages = client.receive_many(count).await.unwrap();
        Vec::from_iter(BTreeSet::from_iter(messages.into_iter().map(|message| message.topic)))
    };
    publish(&broker, &topics).await;
    assert_eq!(sorted_topics(&mut ann, 4).await, readable);
    await_denied(&broker, 1).await;
    broker.session_where("ann", |session| session.queued == 0).await;

    // Both are known only by their stored identity, and then bob is the only one connected.
    broker.restart(Stop::Term).await;
    publish(&broker, &topics[..2]).await;
    let _bob = broker.connect(member("bob")).await;
    publish(&broker, &topics[2..]).await;
    assert_eq!(sorted_topics(&mut broker.connect(member("ann")).await, 4).await, readable);
    await_denied(&broker, 2).await;
    assert_eq!(broker.session("bob").await.unwrap().dropped, 0);
}

#[test]
fn suback_can_refuse_a_filter_through_which_nothing_may_be_read() {
    each([(Version::V5, NOT_AUTHORIZED), (Version::V311, 0x80)], async |(version, no)| {
        let acl = "pattern read own/%c\nuser ann\ntopic a/#\ntopic deny a/b/#\ntopic write w";
        let toml = format!("{USERS_AND_ACL}auth.check_subscriptions = true");
        let broker = setup(&toml, acl).start().await;
        let mut ann = broker.connect(Connect { version, ..user("ann", "c") }).await;
        for (filter, expected) in [
            ("#", 1),
            ("a", 1),
            ("a/+/c", 1),
            ("own/+", 1),
            ("$share/g/a/c", 1),
            ("a/b", no),
            ("+/b/+", no),
            ("w", no),
            ("own/d", no),
            ("$share/g/b", no),
            ("$SYS/#", no),
        ] {
            let suback = ann.subscribe_with(Subscribe::new(filter, 1)).await.unwrap();
            assert_eq!(suback.reasons, [expected], "{filter}");
        }
        assert_eq!(broker.session("c").await.unwrap().subscriptions, 5);
    });
}

#[tokio::test]
async fn a_client_id_fills_one_level_and_opens_no_dollar_topic() {
    let acl = "pattern %c/#\npattern dev/%c\npattern $a%c/#\npattern $own/%c\n\
               pattern all/#\npattern deny all/%c/locked";
    let toml = format!("{USERS_AND_ACL}auth.check_subscriptions = true");
    let broker = setup(&toml, acl).start().await;
    for (id, topic, is_allowed) in [
        ("pump", "pump/x", true),
        ("pump", "dev/pump", true),
        ("pump", "$own/pump", true),
        ("$pump", "dev/$pump", true),
        ("$SYS", "$SYS/broker/connection/x/state", false),
        ("$own", "$own/pump", false),
        ("pp", "$app/x", false),
        ("pump/secret", "dev/pump/secret", false),
        ("dev/pump", "dev/pump", false),
        ("/", "//x", false),
        ("a/b", "all/x", true),
        ("a/b", "all/a/b/locked", false),
        ("$a", "all/$a/locked", false),
        ("+", "all/x/locked", false),
    ] {
        let mut client = broker.connect(user("ann", id)).await;
        let suback = client.subscribe_with(Subscribe::new(topic, 0)).await.unwrap();
        assert_eq!(suback.reasons == [0], is_allowed, "{id} reads {topic}");
        client.unsubscribe(topic).await.unwrap();
        let code = client.try_publish(Publish::new(topic, "").qos(1)).await.unwrap();
        assert_eq!(code != NOT_AUTHORIZED, is_allowed, "{id} writes {topic}");
    }
}

#[tokio::test]
async fn a_session_with_an_odd_id_is_sent_nothing_of_others_live_or_queued() {
    let acl = "pattern read %c/#\npattern read dev/%c\npattern read end";
    let broker = setup(USERS_AND_ACL, acl).start().await;
    for (id, expiry) in pairs(["$SYS", "pump/secret"], [0, 600]) {
        let mut client = broker.connect(user("ann", id).persistent(expiry)).await;
        for filter in ["$SYS/#", "#"] {
            client.subscribe(filter, 1).await.unwrap();
        }
        publish(&broker, &["dev/pump/secret", "pump/secret/x", "end"]).await;
        assert_eq!(topics_before(&mut client, "end").await, [""; 0], "{id}");
    }
}

#[tokio::test]
async fn a_name_from_the_password_file_may_span_levels_but_opens_no_dollar_topic() {
    let setup = setup(USERS_AND_ACL, "pattern %u/#");
    write_users(&setup.path("passwd"), &["site/pump", "$app"]);
    let broker = setup.start().await;
    for (name, is_allowed) in [("site/pump", true), ("$app", false)] {
        let mut client = broker.connect(user(name, "")).await;
        let code = client.try_publish(Publish::new(name, "").qos(1)).await.unwrap();
        assert_eq!(code != NOT_AUTHORIZED, is_allowed, "{name}");
    }
}
