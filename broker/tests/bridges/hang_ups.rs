//! An MQTT 3.1.1 upstream, which can refuse a message only by hanging up or by staying silent.

use std::time::Duration;

use keelmq_conformance::wire::{Ack, Packet, Version};

use crate::harness::{
    Broker, MIB, Stop, Weather, each, expect_numbers, message, messages, number, padded, pairs,
    persistent,
};
use crate::report::{Report, column};
use crate::script::Script;
use crate::site::*;

#[test]
fn an_upstream_that_hangs_up_on_everything_while_it_is_full_costs_no_message() {
    const FULL_TIME: Duration = Duration::from_secs(25);
    each(pairs([1, 2], ["default delays", "short delays"]), async |(qos, delays)| {
        let hub =
            Broker::start("limits.max_queue_messages = 50\nlimits.queue_overflow = 'reject'").await;
        hub.subscribe_and_leave(persistent(Version::V5, "slow"), "t/#", 2).await;
        hub.publish(messages("t/filler", 1, 0..50)).await;
        let toml = bridge(hub.setup.address(0), &format!("{OUT}\n{V311}"));
        let is_kept = |line: &&str| delays == "short delays" || !line.contains("retry_delay");
        let edge = Broker::start(&Vec::from_iter(toml.lines().filter(is_kept)).join("\n")).await;
        edge.publish(messages("t/a", qos, 0..40)).await;
        tokio::time::sleep(FULL_TIME).await;
        let report = edge.bridge_where("hub", |_| true).await;
        assert_eq!((&report["queued"], &report["dead_letters"]), (&40.into(), &0.into()));
        assert!(report["problem"].as_str().unwrap().contains("it may be full"), "{report}");
        let lines = edge.lines_with(&["the link is"]);
        assert!(lines.len() <= 10, "{lines:?}");

        hub.call("DELETE", "backlog/slow").await;
        assert_eq!(edge.drained().await.dropped, 0);
        edge.bridge_where("hub", |it| it["problem"].is_null() && it["dead_letters"] == 0).await;
        let mut slow = hub.connect(persistent(Version::V5, "slow")).await;
        let mut arrived = Vec::from_iter(slow.receive_many(40).await.unwrap().iter().map(number));
        hub.expect_no_more(&mut slow, "t/a", 2).await;
        // The first may be the one that has shown that the upstream has room again.
        let first = arrived.remove(0);
        assert_eq!(arrived, Vec::from_iter((0..40).filter(|it| *it != first)));
    });
}

#[tokio::test]
async fn a_message_is_dead_lettered_only_once_a_later_one_has_gone_through() {
    let hub = Hub::configured(Kind::Mosquitto311, "max_packet_size 1000", "").await;
    let mut central = hub.subscriber("t/#").await;
    hub.wan.set(Weather::Up);
    let edge = Broker::start(&hub.bridge(OUT)).await;
    edge.publish([padded(message("t/large", 2, 99), 2000)]).await;
    let report = edge.bridge_where("hub", |it| it["connects"].as_u64() > Some(7)).await;
    assert_eq!((&report["queued"], &report["dead_letters"]), (&1.into(), &0.into()));

    edge.publish(messages("t/a", 2, 0..10)).await;
    expect_numbers(&mut central, 0..10).await;
    let letters = edge.dead_letters(1).await;
    assert_eq!(
        [column(&letters, "topic"), column(&letters, "reason")],
        [["t/large"], ["hang_ups"]]
    );
    edge.expect_no_more(&mut central, "t/a", 2).await;
}

#[test]
fn removing_their_entry_dead_letters_messages_that_have_no_good_one_behind_them() {
    each([(1, "not_covered"), (2, "unconfirmed")], async |(qos, reason)| {
        let hub = Hub::configured(Kind::Mosquitto311, "max_packet_size 1000", "").await;
        hub.wan.set(Weather::Up);
        let mut edge = Broker::start(&hub.bridge(OUT)).await;
        edge.publish(messages("t/large", qos, 0..5).map(|it| padded(it, 2000))).await;
        // By then each has had its turn, and at QoS 2 the upstream may hold any of them.
        edge.bridge_where("hub", |it| it["connects"].as_u64() > Some(16)).await;
        edge.reload(&hub.bridge(WAYS)).await;
        assert_eq!(column(&edge.dead_letters(5).await, "reason"), [reason; 5]);
    });
}

#[test]
fn a_later_message_is_found_behind_more_than_a_window_of_bad_ones() {
    // More bytes, and more messages, than a link is given at once.
    each([(1, 9 * MIB as usize), (60, 2000)], async |(count, bytes)| {
        let hub = Hub::configured(Kind::Mosquitto311, "max_packet_size 1000", "").await;
        let mut central = hub.subscriber("t/#").await;
        let edge = Broker::start(&hub.bridge(OUT)).await;
        edge.publish(messages("t/a", 1, 100..100 + count).map(|it| padded(it, bytes))).await;
        edge.publish(messages("t/a", 1, 0..2)).await;
        hub.wan.set(Weather::Up);
        expect_numbers(&mut central, 0..2).await;
        edge.bridge_where("hub", |it| it["dead_letters"].as_u64() >= Some(1)).await;
    });
}

#[test]
fn qos_2_is_not_lost_to_a_mosquitto_that_discards_what_exceeds_its_window() {
    each(pairs([10, 2, 1], ["qos 2", "mixed"]), async |(window, traffic)| {
        let conf = format!("max_inflight_messages {window}");
        let hub = Hub::configured(Kind::Mosquitto311, &conf, "").await;
        let mut central = hub.subscriber("t/#").await;
        let mut edge = Broker::start(&hub.bridge(OUT)).await;
        let qos = |number| if traffic == "mixed" && number % 3 == 0 { 1 } else { 2 };
        edge.publish((0..100).map(|number| message("t/a", qos(number), number))).await;
        hub.wan.set(Weather::Up);
        if traffic == "qos 2" {
            edge.session_where(SESSION, |it| it.queued < 90).await;
            edge.restart(Stop::Kill).await;
        }
        let mut arrived =
            Vec::from_iter(central.receive_many(100).await.unwrap().iter().map(number));
        // A subscriber keeps no order between two levels of QoS.
        arrived.sort_by_key(|number| qos(*number));
        let mut expected = Vec::from_iter(0..100);
        expected.sort_by_key(|number| qos(*number));
        assert_eq!(arrived, expected);
        edge.expect_no_more(&mut central, "t/a", 2).await;
    });
}

#[test]
fn a_slow_hang_up_or_a_vague_disconnect_does_not_strand_the_queue() {
    const REACTION_TIME: Duration = Duration::from_millis(400);
    each([(None, 1), (None, 2), (Some(0x80), 1), (Some(0x83), 1)], async |(code, bad)| {
        let (script, address) = Script::start().await;
        let version = if code.is_none() { V311 } else { "" };
        let edge = Broker::start(&bridge(address, &format!("{OUT}\n{version}"))).await;
        let bad_ones = (0..bad).map(|it| message(&format!("t/bad{it}"), 1, 99));
        edge.publish(bad_ones.chain(messages("t/a", 1, 0..5))).await;
        let mut arrived = Vec::new();
        for link in 0..30 {
            let mut call = script.accept(link > 0).await;
            while arrived.len() < 5 {
                let sent = call.publish().await;
                if sent.topic != "t/a" {
                    match code {
                        Some(code) => call.send_bytes(&[0xE0, 2, code, 0]).await,
                        None => tokio::time::sleep(REACTION_TIME).await,
                    }
                    break;
                }
                arrived.push(number(&sent));
                call.send(Packet::Puback(Ack::new(sent.id))).await;
            }
            if arrived.len() == 5 {
                assert_eq!(arrived, [0, 1, 2, 3, 4]);
                assert_eq!(column(&edge.dead_letters(bad).await, "reason"), vec!["hang_ups"; bad]);
                return;
            }
        }
        panic!("only {arrived:?} have arrived");
    });
}

#[tokio::test]
async fn a_link_that_is_cut_late_a_few_times_dead_letters_nothing_and_repeats_no_qos_2_message() {
    let (script, address) = Script::start().await;
    let edge = Broker::start(&bridge(address, &format!("{OUT}\n{V311}"))).await;
    edge.publish(messages("t/a", 2, 0..4)).await;
    for link in 0..5 {
        let mut call = script.accept(link > 0).await;
        // A link that has ended over its first QoS 2 message is followed by a test for QoS 2.
        if link == 1 {
            assert_eq!(call.next_or_ping().await, Packet::Pingreq);
            call.send(Packet::Pingresp).await;
            let Packet::Pubrel(unused) = call.next().await else { panic!("no PUBREL") };
            call.send(Packet::Pubcomp(unused)).await;
        }
        call.publish().await;
        tokio::time::sleep(Duration::from_millis(400)).await;
    }
    let (mut call, mut arrived) = (script.accept(true).await, Vec::new());
    for _ in 0..4 {
        let sent = call.publish().await;
        call.send(Packet::Pubrec(Ack::new(sent.id))).await;
        assert_eq!(call.next().await, Packet::Pubrel(Ack::new(sent.id)));
        call.send(Packet::Pubcomp(Ack::new(sent.id))).await;
        arrived.push(number(&sent));
    }
    // The later message that the upstream may hold is finished first.
    assert_eq!(arrived, [1, 0, 2, 3]);
    assert_eq!(edge.drained().await.dropped, 0);
    edge.dead_letters(0).await;
}
