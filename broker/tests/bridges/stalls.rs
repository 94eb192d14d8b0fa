//! A link that answers pings and acknowledges nothing, and links that only look like one.

use std::time::Duration;

use keelmq_conformance::wire::Packet;

use crate::harness::{Broker, each, message, messages, number, padded};
use crate::report::{Report, column};
use crate::site::*;
use crate::stand_in::Verdict::Ignore;
use crate::stand_in::{Rules, StandIn, State};

/// The upstream has twice this long to acknowledge.
const IMPATIENT: &str = "keep_alive = '4s'";

fn ignoring(filter: &'static str) -> Rules {
    Rules::judging(move |packet| {
        matches!(packet, Packet::Publish(it) if it.topic.starts_with(filter)).then_some(Ignore)
    })
}

#[tokio::test]
async fn a_link_that_acknowledges_nothing_is_remade_and_shown_as_stalled_until_it_does() {
    let hub = StandIn::start(ignoring("t/"));
    let states = "local_state_topic = 'here'\nremote_state_topic = 'there'";
    let edge = Broker::start(&hub.bridge(&format!("{OUT}\n{states}"))).await;
    edge.until_state("1").await;
    edge.publish(messages("t/a", 1, 0..5)).await;
    let report = edge.bridge_where("hub", |it| it["state"] == "stalled").await;
    assert!(report["problem"].as_str().unwrap().contains("has not acknowledged"), "{report}");
    assert!(!edge.bridges(&[]).await.contains("connected"));
    assert!(edge.metrics().await.contains("keelmq_bridge_up{bridge=\"hub\"} 0"));
    for topic in [STATE, "here"] {
        let mut monitor = edge.subscriber(watcher(), topic, 0).await;
        while monitor.receive().await.unwrap().text() != "0" {}
    }
    assert_eq!(hub.state().taken.len(), 1, "only the first link has said `1` there");

    hub.state().rules = Rules::default();
    hub.cut();
    hub.numbers("t/a", 5).await;
    edge.bridge_where("hub", |it| it["state"] == "connected" && it["problem"].is_null()).await;
    edge.until_state("1").await;
    let is_told = |it: &State| it.taken.iter().filter(|it| it.topic == "there").count() > 1;
    hub.until("its state", is_told).await;
}

#[tokio::test]
async fn a_message_that_the_upstream_always_ignores_becomes_a_dead_letter() {
    let hub = StandIn::start(ignoring("t/bad"));
    let edge = Broker::start(&bridge(hub.address, &format!("{OUT}\n{V311}\n{IMPATIENT}"))).await;
    edge.publish([message("t/bad", 1, 0)]).await;
    for links in 2..=4 {
        hub.until("another link", |it| it.links.len() >= links).await;
        edge.publish([message("t/a", 1, links - 2)]).await;
    }
    hub.numbers("t/a", 3).await;
    hub.until("the last try", |it| it.links.len() >= 6).await;
    assert_eq!(column(&edge.dead_letters(1).await, "topic"), ["t/bad"]);
    edge.bridge_where("hub", |it| it["state"] == "connected" && it["queued"] == 0).await;
}

#[test]
fn a_slow_link_is_not_taken_for_a_stalled_one() {
    each(["late acknowledgements", "a large message", "a throttled backlog"], async |case| {
        let (mut rules, small) = (Rules::default(), |number| message("t/a", 1, number));
        let queue = match case {
            "late acknowledgements" => {
                rules.ack_delay = Duration::from_secs(4);
                Vec::from_iter((0..60).map(small))
            }
            // Each of these takes 15 s, which is longer than an upstream has for its answer.
            "a large message" => (0..9).map(small).chain([padded(small(9), 600_000)]).collect(),
            _ => (0..300).map(|it| padded(small(it), 2000)).collect(),
        };
        if rules.ack_delay.is_zero() {
            rules.read_pause = Duration::from_millis(100);
        }
        let (hub, count) = (StandIn::start(rules), queue.len());
        let edge = Broker::start(&hub.bridge(&format!("{OUT}\nmax_inflight = 25"))).await;
        edge.publish(queue).await;
        let arrived = Vec::from_iter(hub.numbers("t/a", count).await.iter().map(number));
        let report = edge.bridge_where("hub", |it| it["queued"] == 0).await;
        assert_eq!((arrived, &report["connects"]), (Vec::from_iter(0..count), &1.into()));
    });
}
