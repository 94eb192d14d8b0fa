//! An upstream that takes only so many messages in a second.

use std::time::Instant;

use keelmq_conformance::wire::{Packet, Property};

use crate::harness::{Broker, Stop, each, message, messages, number};
use crate::report::Report;
use crate::site::*;
use crate::stand_in::Verdict::{Code, Disconnect, HangUp, Ignore};
use crate::stand_in::{Meter, Rules, StandIn};

/// Queues `count` messages while `hub` is down, and then gives it its `rules`.
async fn with_backlog(hub: &StandIn, rules: Rules, more: &str, count: usize) -> Broker {
    hub.state().rules = Rules::judging(|_| Some(HangUp));
    let mut edge = Broker::start(&hub.bridge(&format!("{OUT}\n{more}"))).await;
    edge.publish(messages("t/a", 1, 0..count)).await;
    edge.stop(Stop::Term).await;
    hub.state().rules = rules;
    edge.resume().await;
    edge
}

#[test]
fn a_backlog_crosses_a_limit_that_the_upstream_does_not_announce_in_a_few_links() {
    const COUNT: usize = 2000;
    let cases = [
        ("", Meter::Window, Ignore),
        ("", Meter::Bucket, Ignore),
        (V311, Meter::Window, Ignore),
        ("", Meter::Window, Code(0x97)),
        ("", Meter::Window, Disconnect(0x96)),
    ];
    each(cases, async |case @ (version, meter, verdict)| {
        let hub = StandIn::start(Rules::default());
        let (publish_rate, announces) =
            (Some((100, meter, verdict)), vec![Property::ReceiveMaximum(100)]);
        let rules = Rules { publish_rate, announces, ..Rules::default() };
        let (edge, started) = (with_backlog(&hub, rules, version, COUNT).await, Instant::now());
        hub.numbers("t/a", COUNT).await;
        let links = hub.state().links.len();
        let over_rate = hub.state().over_rate;
        println!("{case:?}: {:.1?}, {links} links, {over_rate} over the rate", started.elapsed());
        // A bridge that only made new links would need 20, and would lose a window on each.
        assert!(links <= 12 && over_rate <= 1100, "{links} links, {over_rate} over the rate");
        let report = edge.bridge_where("hub", |it| it["queued"] == 0).await;
        assert_eq!(report["dropped"], 0);
        // It takes two links to find the limit, and a busy machine may stay under it.
        assert!(links <= 2 || report["adapted"][0].as_str().unwrap().ends_with("/s"), "{report}");
    });
}

#[tokio::test]
async fn a_stated_rate_keeps_the_order_and_needs_one_link() {
    let hub = StandIn::start(Rules::default());
    let rules = Rules { publish_rate: Some((100, Meter::Bucket, Ignore)), ..Rules::default() };
    let edge = with_backlog(&hub, rules, "max_message_rate = 50", 250).await;
    let arrived = Vec::from_iter(hub.numbers("t/a", 250).await.iter().map(number));
    assert_eq!(arrived, Vec::from_iter(0..250));
    let report = edge.bridge_where("hub", |it| it["queued"] == 0).await;
    assert_eq!((&report["connects"], hub.state().over_rate), (&1.into(), 0));
}

#[tokio::test]
async fn a_second_s_worth_at_qos_0_waits_for_its_turn_beside_the_queue() {
    let hub = StandIn::start(Rules::default());
    let edge = with_backlog(&hub, Rules::default(), "max_message_rate = 20", 2000).await;
    edge.until_state("1").await;
    edge.publish(messages("t/live", 0, 0..500)).await;
    let arrived = Vec::from_iter(hub.numbers("t/live", 20).await.iter().map(number));
    assert!(arrived.is_sorted(), "{arrived:?}");
    let report = edge.bridge_where("hub", |it| it["dropped"] != 0).await;
    assert_eq!(report["dropped"], report["dropped_by_cause"]["slow_consumer"]);
    assert!(report["queued"].as_u64() > Some(0), "they have not waited for the whole queue");
}

#[tokio::test]
async fn one_stall_in_a_burst_sets_no_limit() {
    let (hub, mut packets) = (StandIn::start(Rules::default()), 0);
    let rules = Rules::judging(move |packet| {
        let Packet::Publish(_) = packet else { return None };
        packets += 1;
        (21..=40).contains(&packets).then_some(Ignore)
    });
    let edge = with_backlog(&hub, rules, "max_inflight = 20", 500).await;
    edge.drained().await;
    edge.publish([message("t/a", 1, 500)]).await;
    hub.numbers("t/a", 501).await;
    let report = edge.bridge_where("hub", |it| it["connects"].as_u64() > Some(1)).await;
    assert_eq!(report["adapted"], serde_json::json!([]));
}
