//! Messages that one side does not take, and clients that reach for a bridge's session.

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Ack, Connack, Connect, Packet, Property, Version};

use crate::harness::{
    Broker, Setup, Wan, Weather, each, expect_numbers, message, messages, padded, persistent,
};
use crate::report::{Report, column};
use crate::script::Script;
use crate::site::*;

const REJECT: &str = "limits.max_queue_messages = 5\nlimits.queue_overflow = 'reject'";

#[tokio::test]
async fn a_refused_message_is_counted_and_logged_and_blocks_nothing() {
    let hub = Setup::new("auth.acl_file = 'acl'");
    hub.write("acl", "topic readwrite t/ok\n");
    let hub = hub.start().await;
    let mut central = hub.subscriber(watcher(), "t/#", 2).await;
    let edge = Broker::start(&bridge(hub.setup.address(0), OUT)).await;
    let both = |n| [message("t/forbidden", 1 + n as u8 % 2, n), message("t/ok", 1, n)];
    edge.publish((0..4).flat_map(both)).await;
    expect_numbers(&mut central, 0..4).await;
    assert_eq!(edge.drained().await.dropped_by_cause, [("refused".into(), 4)].into());
    edge.logged(&["WARN", "kept a message as a dead letter", "t/forbidden", "not authorized"])
        .await;
}

/// It answers with "packet too large", which the standard does not allow in an acknowledgement.
#[tokio::test]
async fn a_payload_over_mosquitto_s_message_size_limit_blocks_nothing() {
    let hub = Hub::configured(Kind::Mosquitto5, "message_size_limit 100", "").await;
    let edge = Broker::start(&hub.bridge(OUT)).await;
    let both = |n| [padded(message("t/large", 1 + n as u8, n), 200), message("t/ok", 1, n)];
    edge.publish((0..2).flat_map(both)).await;
    let mut central = hub.subscriber("t/#").await;
    hub.wan.set(Weather::Up);
    expect_numbers(&mut central, 0..2).await;
    assert_eq!(edge.drained().await.dropped_by_cause, [("refused".into(), 2)].into());
    edge.logged(&["WARN", "kept a message as a dead letter", "t/large", "too large"]).await;
}

#[test]
fn a_refusal_with_any_code_dead_letters_the_message_unless_it_is_only_for_now() {
    let cases = [(0x89, true), (0x93, true), (0x96, true), (0x91, false), (0xFE, false)];
    each(cases, async |(code, is_for_now)| {
        let (script, address) = Script::start().await;
        let edge = Broker::start(&bridge(address, OUT)).await;
        let mut call = script.accept(false).await;
        edge.publish([text("t/a", "m").qos(2)]).await;
        let [high, low] = call.publish().await.id.to_be_bytes();
        call.send_bytes(&[0x50, 3, high, low, code]).await;
        if is_for_now {
            assert_eq!(script.accept(true).await.publish().await.text(), "m");
        } else {
            assert_eq!(edge.drained().await.dropped_by_cause, [("refused".into(), 1)].into());
            assert_eq!(column(&edge.dead_letters(1).await, "payload"), ["m"]);
        }
    });
}

#[tokio::test]
async fn an_invalid_incoming_message_is_dead_lettered_and_leaves_no_stale_alias() {
    let (script, address) = Script::start().await;
    let edge = Broker::start(&bridge(address, BOTH)).await;
    let mut local = edge.subscriber(watcher(), "t/#", 2).await;
    let mut call = script.accept(false).await;
    assert!(matches!(call.next().await, Packet::Subscribe(_)));
    let aliased = |topic| text(topic, "aliased").id(9).with(Property::TopicAlias(1));
    // Mosquitto passes the first of these on.
    let invalid = [
        text("t/a", "m").with(Property::ResponseTopic("reply/#".into())),
        text("t/+", "m").qos(2),
        text("t/\0", "m"),
    ];
    for message in invalid.into_iter().map(|it| it.id(9)).chain([aliased("t/old")]) {
        call.send(message).await;
        assert!(
            matches!(call.next().await, Packet::Puback(it) | Packet::Pubrec(it) if it == Ack::new(9))
        );
        call.send(Packet::Pubrel(Ack::new(9))).await;
        assert!(matches!(call.next().await, Packet::Pubcomp(_)));
    }
    assert_eq!(texts(&mut local, 1).await, ["aliased"]);
    assert_eq!(edge.status().await.dropped_by_cause, [("refused".into(), 3)].into());
    assert_eq!(column(&edge.dead_letters(3).await, "reason"), ["malformed"; 3]);
    assert_eq!(edge.request("POST", "bridges/hub/dead-letters/retry", None).await.0, 409);
    edge.logged(&["WARN", "kept a message as a dead letter", "t/a", "response topic"]).await;

    call.send(aliased("t/new").with(Property::ResponseTopic("#".into()))).await;
    call.send(aliased("").id(10)).await;
    assert_eq!(call.next().await, Packet::Puback(Ack::new(9)));
    assert!(matches!(call.next().await, Packet::Disconnect(_)));
    edge.expect_no_more(&mut local, "t/old", 1).await;
}

#[tokio::test]
async fn an_upstream_that_is_full_costs_no_message() {
    let hub = Broker::start(REJECT).await;
    hub.subscribe_and_leave(persistent(Version::V5, "slow"), "t/#", 2).await;
    let edge =
        Broker::start(&bridge(hub.setup.address(0), &format!("{OUT}\nmax_inflight = 1"))).await;
    edge.publish(messages("t/a", 2, 0..8)).await;
    edge.logged(&["WARN", "the upstream has no room"]).await;
    expect_numbers(&mut hub.connect(persistent(Version::V5, "slow")).await, 0..8).await;
    assert_eq!(edge.drained().await.dropped, 0);
}

#[test]
fn what_finds_no_room_here_is_not_acknowledged_and_the_queue_still_drains() {
    each(["", V311], async |version| {
        let hub = Broker::start("limits.max_inflight = 1").await;
        let toml =
            format!("{REJECT}\n{}", bridge(hub.setup.address(0), &format!("{BOTH}\n{version}")));
        let edge = Broker::start(&toml).await;
        edge.subscribe_and_leave(persistent(Version::V5, "slow"), "t/down", 1).await;
        edge.until_state("1").await;
        hub.publish(messages("t/down", 1, 0..8)).await;
        edge.logged(&["WARN", "here has no room"]).await;
        assert_eq!(hub.session("edge").await.unwrap().queued, 3);

        let mut central = hub.subscriber(watcher(), "t/up", 1).await;
        edge.publish([text("t/up", "still")]).await;
        assert_eq!(texts(&mut central, 1).await, ["still"]);
        expect_numbers(&mut edge.connect(persistent(Version::V5, "slow")).await, 0..8).await;
    });
}

#[test]
fn an_upstream_with_a_lower_qos_and_no_retained_messages_is_obeyed() {
    each([0, 1], async |max_qos| {
        let (script, address) = Script::start().await;
        let edge = Broker::start(&bridge(address, OUT)).await;
        edge.publish([text("t/a", "m").qos(2).retain()]).await;
        let mut call = script.pick_up().await;
        let mut connack = Connack::default();
        connack.properties.0 = vec![Property::MaximumQos(max_qos), Property::RetainAvailable(0)];
        call.send(Packet::Connack(connack)).await;
        let sent = call.publish().await;
        assert_eq!((sent.qos, sent.retain), (max_qos, false));
        if max_qos == 1 {
            call.send(Packet::Puback(Ack::new(sent.id))).await;
        }
        assert_eq!(edge.drained().await.dropped, 0);
        edge.logged(&["WARN", "takes only a lower QoS"]).await;
    });
}

#[tokio::test]
async fn the_queue_has_its_own_quota_and_expires_while_the_link_is_down() {
    let hub = Broker::start("").await;
    let wan = Wan::start(hub.setup.address(0), ROUND_TRIP, Weather::Down);
    let own = format!("{OUT}\nmax_queue_messages = 20\nqueue_overflow = 'drop-oldest'");
    let edge = Broker::start(&format!("{REJECT}\n{}", bridge(wan.address, &own))).await;
    edge.publish([text("t/a", "brief").with(Property::MessageExpiry(1))]).await;
    edge.drained().await;
    edge.publish(messages("t/a", 1, 0..50)).await;
    let mut central = hub.subscriber(watcher(), "t/#", 1).await;
    wan.set(Weather::Up);
    expect_numbers(&mut central, 30..50).await;
    let causes = [("expired".into(), 1), ("overflow".into(), 30)];
    assert_eq!(edge.drained().await.dropped_by_cause, causes.into());
}

#[tokio::test]
async fn no_client_can_take_or_wipe_the_session() {
    let (_script, address) = Script::start().await;
    let edge = Broker::start(&bridge(address, OUT)).await;
    edge.publish(messages("t/a", 1, 0..3)).await;
    for (version, code) in [(Version::V5, 0x85), (Version::V311, 2)] {
        for connect in [Connect::new(version, SESSION), persistent(version, SESSION)] {
            let mut intruder = Client::open(&edge.target(), version).await.unwrap();
            assert_eq!(intruder.handshake(connect).await.unwrap().reason, code);
        }
    }
    assert_eq!(edge.session(SESSION).await.unwrap().queued, 3);
}
