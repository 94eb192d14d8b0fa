//! QoS 2 across kills, cuts and an upstream that forgets.

use keelmq_conformance::wire::{Ack, Packet, Publish, Version};

use crate::harness::{
    Broker, Stop, Wan, Weather, each, eventually, expect_numbers, messages, persistent,
};
use crate::script::Script;
use crate::site::*;

const ROUNDS: usize = 9;
const EACH: usize = 150;

/// Waits until the bridge is in the middle of its queue.
async fn until_busy(edge: &Broker) {
    let before = edge.session(SESSION).await.unwrap().queued;
    let is_under_way = async || {
        let queued = edge.session(SESSION).await.unwrap().queued;
        (queued < before || queued == 0).then_some(()).ok_or(queued)
    };
    eventually("the queue to shrink", is_under_way).await;
}

#[test]
fn qos_2_crosses_once_in_both_directions_while_either_side_is_killed() {
    each(["", V311], async |version| {
        let mut hub = Broker::start("limits.receive_maximum = 8\nlimits.max_inflight = 8").await;
        let wan = Wan::start(hub.setup.address(0), ROUND_TRIP, Weather::Up);
        let mut edge = Broker::start(&bridge(wan.address, &format!("{WAYS}\n{version}"))).await;
        hub.subscribe_and_leave(persistent(Version::V5, "end"), "up", 2).await;
        edge.subscribe_and_leave(persistent(Version::V5, "end"), "down", 2).await;
        edge.until_state("1").await;
        for round in 0..ROUNDS {
            let numbers = round * EACH..(round + 1) * EACH;
            let up = edge.publish(messages("up", 2, numbers.clone()));
            tokio::join!(up, hub.publish(messages("down", 2, numbers)));
            until_busy(&edge).await;
            match round % 3 {
                0 => edge.restart(Stop::Kill).await,
                1 => hub.restart(Stop::Kill).await,
                _ => wan.cut(),
            }
        }
        // Over MQTT 3.1.1 each message takes a round trip and two syncs, so the time for all of
        // them is a matter of the machine's speed.
        for left in (0..ROUNDS).rev().map(|rounds| (rounds * EACH) as u64) {
            edge.session_where(SESSION, |session| session.queued <= left).await;
            hub.session_where("edge", |session| session.queued <= left).await;
        }
        for (broker, topic) in [(&hub, "up"), (&edge, "down")] {
            let mut end = broker.connect(persistent(Version::V5, "end")).await;
            expect_numbers(&mut end, 0..ROUNDS * EACH).await;
            broker.expect_no_more(&mut end, topic, 2).await;
        }
    });
}

#[test]
fn qos_2_crosses_once_to_and_from_mosquitto_while_the_edge_is_killed() {
    each([Kind::Mosquitto5, Kind::Mosquitto311], async |kind| {
        let hub = Hub::start(kind).await;
        hub.wan.set(Weather::Up);
        let mut edge = Broker::start(&hub.bridge(WAYS)).await;
        let (mut central, mut sender) = (hub.subscriber("up").await, hub.connect(watcher()).await);
        edge.subscribe_and_leave(persistent(Version::V5, "end"), "down", 2).await;
        edge.until_state("1").await;
        for round in 0..ROUNDS {
            let numbers = round * EACH..(round + 1) * EACH;
            edge.publish(messages("up", 2, numbers.clone())).await;
            sender.publish_all(messages("down", 2, numbers)).await.unwrap();
            until_busy(&edge).await;
            if round % 2 == 0 { edge.restart(Stop::Kill).await } else { hub.wan.cut() }
        }
        expect_numbers(&mut central, 0..ROUNDS * EACH).await;
        let mut end = edge.connect(persistent(Version::V5, "end")).await;
        expect_numbers(&mut end, 0..ROUNDS * EACH).await;
        edge.publish([text("up", "the end").qos(2)]).await;
        sender.publish(text("down", "the end").qos(2)).await.unwrap();
        assert_eq!([texts(&mut central, 1).await, texts(&mut end, 1).await], [["the end"]; 2]);
    });
}

#[tokio::test]
async fn a_released_message_is_published_again_only_if_the_upstream_forgot_it() {
    let (script, address) = Script::start().await;
    let mut edge = Broker::start(&bridge(address, OUT)).await;
    let mut call = script.accept(false).await;
    edge.publish([text("t/a", "once").qos(2)]).await;
    let id = call.publish().await.id;
    call.send(Packet::Pubrec(Ack::new(id))).await;
    assert_eq!(call.next().await, Packet::Pubrel(Ack::new(id)));

    edge.restart(Stop::Kill).await;
    assert_eq!(script.accept(true).await.next().await, Packet::Pubrel(Ack::new(id)));
    let mut call = script.accept(false).await;
    let again = call.publish().await;
    assert_eq!((&*again.text(), again.dup), ("once", false));
    let line = edge.logged(&["WARN", "the upstream has lost the bridge's session"]).await;
    assert_eq!(line.fields["resent"], 1);

    // The new session has the bridge's word that it has not been released.
    edge.restart(Stop::Kill).await;
    let again = script.accept(true).await.publish().await;
    assert_eq!((&*again.text(), again.dup), ("once", true));
}

#[tokio::test]
async fn a_resend_whose_id_is_said_to_be_in_use_is_released() {
    let (script, address) = Script::start().await;
    let edge = Broker::start(&bridge(address, OUT)).await;
    edge.publish([text("t/a", "once").qos(2)]).await;
    script.accept(false).await.publish().await;
    let mut call = script.accept(true).await;
    let id = call.publish().await.id;
    call.send(Packet::Pubrec(Ack { reason: 0x91, ..Ack::new(id) })).await;
    assert_eq!(call.next().await, Packet::Pubrel(Ack::new(id)));
    call.send(Packet::Pubcomp(Ack::new(id))).await;
    assert_eq!(edge.drained().await.dropped, 0);
}

#[tokio::test]
async fn an_incoming_packet_id_is_a_resend_only_with_dup_and_in_the_same_session() {
    let (script, address) = Script::start().await;
    let mut edge = Broker::start(&bridge(address, BOTH)).await;
    let mut call = script.accept(false).await;
    edge.subscribe_and_leave(persistent(Version::V5, "end"), "t/#", 2).await;
    let down = |payload: &str| Publish::new("t/a", payload).qos(2).id(7);
    let steps = [
        (down("first"), true),
        (down("first").dup(), true),
        (down("second"), false),
        (down("third").dup(), true),
    ];
    for (message, is_session_kept) in steps {
        // It arrives before the SUBACK, and is stored before its PUBREC.
        assert!(matches!(call.next().await, Packet::Subscribe(_)));
        call.send(message).await;
        assert_eq!(call.next().await, Packet::Pubrec(Ack::new(7)));
        edge.restart(Stop::Kill).await;
        call = script.accept(is_session_kept).await;
    }
    let mut end = edge.connect(persistent(Version::V5, "end")).await;
    assert_eq!(texts(&mut end, 3).await, ["first", "second", "third"]);
    edge.expect_no_more(&mut end, "t/a", 2).await;
}
