//! A bridge whose edge is a cluster.

use keelmq_conformance::wire::Version;
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{
    Broker, Cluster, Stop, Wan, Weather, each, eventually, expect_numbers, messages, persistent,
};
use crate::report::Report;
use crate::site::*;

/// The index of the node that has the link, in the view of `asked`.
async fn runner(asked: &Broker) -> usize {
    eventually("a link", async || {
        let answer: Value = asked.api("bridges").await.ok_or(Value::Null)?;
        let bridge = Some(&answer["bridges"][0]).filter(|it| it["state"] == "connected");
        bridge.and_then(|it| it["node"].as_str()?[1..].parse().ok()).ok_or(answer.clone())
    })
    .await
}

/// Gives every node these bridges, and runs `keelmq reload` on one.
async fn reload(edge: &mut Cluster, bridges: &str) {
    for index in 0..edge.nodes.len() {
        let toml = format!("{}\n{bridges}", edge.config(index));
        edge[index].setup.configure(&toml);
    }
    let output = edge[0].setup.keelmq(&["reload"]).await;
    assert!(output.status.success(), "{output:?}");
}

/// A node that was frozen wakes up with a window full of messages that another has sent since.
#[test]
fn qos_2_crosses_once_in_both_directions_when_the_runner_dies_or_freezes() {
    const COUNT: usize = 600;
    each(["dies", "freezes"], async |fate| {
        let hub = Broker::start("limits.receive_maximum = 8\nlimits.max_inflight = 8").await;
        let wan = Wan::start(hub.setup.address(0), ROUND_TRIP, Weather::Up);
        let toml = format!("storage.shards = 2\n{}", bridge(wan.address, WAYS));
        let mut edge = Cluster::start(3, &toml).await;
        hub.subscribe_and_leave(persistent(Version::V5, "end"), "up", 2).await;
        edge[0].subscribe_and_leave(persistent(Version::V5, "end"), "down", 2).await;
        edge[0].until_state("1").await;
        wan.set(Weather::Down);
        let up = edge[0].publish(messages("up", 2, 0..COUNT));
        tokio::join!(up, hub.publish(messages("down", 2, 0..COUNT)));

        wan.set(Weather::Up);
        hub.session_where("end", |it| it.queued >= 50).await;
        let first = runner(&edge[0]).await;
        let other = (first + 1) % 3;
        match fate {
            "dies" => edge[first].stop(Stop::Kill).await,
            _ => edge[first].signal(Signal::STOP),
        }
        let crossed = hub.session("end").await.unwrap().queued;
        assert!(crossed < COUNT as u64, "it was done too soon");
        hub.session_where("end", |it| it.queued > crossed + 16 || it.queued >= COUNT as u64).await;
        if fate == "freezes" {
            edge[first].signal(Signal::CONT);
        }
        edge[other].drained().await;
        hub.session_where("edge", |it| it.queued == 0).await;
        for (broker, topic) in [(&hub, "up"), (&edge[other], "down")] {
            let mut end = broker.connect(persistent(Version::V5, "end")).await;
            expect_numbers(&mut end, 0..COUNT).await;
            broker.expect_no_more(&mut end, topic, 2).await;
        }
        assert_ne!(runner(&edge[other]).await, first);
    });
}

#[tokio::test]
async fn a_reload_of_all_nodes_adds_changes_and_removes_a_bridge() {
    let hub = Broker::start("").await;
    let [down, up] =
        [Weather::Down, Weather::Up].map(|it| Wan::start(hub.setup.address(0), ROUND_TRIP, it));
    let mut central = hub.subscriber(watcher(), "t/#", 2).await;
    let mut edge = Cluster::start(3, "storage.shards = 2").await;
    reload(&mut edge, &bridge(down.address, OUT)).await;
    for index in 0..3 {
        edge[index].publish(messages("t/a", 2, index * 10..(index + 1) * 10)).await;
    }
    reload(&mut edge, &bridge(up.address, OUT)).await;
    expect_numbers(&mut central, 0..30).await;

    let first = runner(&edge[0]).await;
    edge[first].stop(Stop::Term).await;
    edge[(first + 1) % 3].publish(messages("t/a", 2, 30..40)).await;
    expect_numbers(&mut central, 30..40).await;
    edge[first].resume().await;
    edge.settle(3).await;

    edge[0].drained().await;
    reload(&mut edge, "").await;
    edge[1].publish(messages("t/a", 2, 40..45)).await;
    for node in &edge.nodes {
        node.bridge_where("hub", |it| it["state"] == "removed" && it["queued"] == 5).await;
    }
    hub.session_where("edge", |it| !it.connected).await;
    edge[2].bridges(&["delete", "hub"]).await;
    edge[0].status_where(|it| it.sessions == 0 && it.retained == 0).await;
}
