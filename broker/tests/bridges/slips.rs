//! A mistake in the config, which is then corrected, costs no message and needs no other step.

use keelmq_conformance::wire::{Ack, Packet, Version};

use crate::harness::{
    Broker, Cluster, Setup, Stop, Wan, Weather, each, expect_numbers, messages, pairs, persistent,
};
use crate::report::{Report, column};
use crate::script::Script;
use crate::site::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Slip {
    Name,
    Filter,
    LocalPrefix,
    Direction,
    Missing,
}

impl Slip {
    fn make(self, right: &str) -> String {
        match self {
            Self::Name => right.replace("'hub'", "'hbu'"),
            Self::Filter => right.replace("'t/#'", "'tt/#'"),
            Self::LocalPrefix => right.replace("qos = 2", "qos = 2, local_prefix = 'x/'"),
            Self::Direction => right.replace("qos = 2", "qos = 2, direction = 'in'"),
            Self::Missing => String::new(),
        }
    }

    /// Waits until a bridge with this slip has done what it can to the 100 messages of `hub`.
    async fn take_effect(self, edge: &Broker, link: Weather) {
        match (self, link) {
            (Self::Name | Self::Missing, _) => {
                edge.bridge_where("hub", |it| it["state"] == "removed" && it["queued"] == 100)
                    .await;
                if self == Self::Name && link == Weather::Up {
                    edge.bridge_where("hbu", |it| it["state"] == "connected").await;
                }
            }
            (_, Weather::Up) => {
                assert_eq!(column(&edge.dead_letters(100).await, "reason"), ["not_covered"; 100]);
            }
            _ => _ = edge.bridge_where("hub", |it| it["state"] == "connecting").await,
        }
    }
}

async fn survive(slip: Slip, link: Weather, restart: Option<Stop>) {
    let hub = Hub::start(Kind::Mosquitto5).await;
    let mut central = hub.subscriber("#").await;
    let right = hub.bridge(OUT);
    let mut edge = Broker::start(&right).await;
    edge.publish(messages("t/a", 2, 0..100)).await;
    let change = async |edge: &mut Broker, toml: &str| match restart {
        None => edge.reload(toml).await,
        Some(how) => {
            edge.setup.configure(toml);
            edge.restart(how).await;
        }
    };
    change(&mut edge, &slip.make(&right)).await;
    hub.wan.set(link);
    slip.take_effect(&edge, link).await;

    hub.wan.set(Weather::Down);
    change(&mut edge, &right).await;
    edge.publish(messages("t/a", 2, 100..110)).await;
    hub.wan.set(Weather::Up);
    expect_numbers(&mut central, 0..110).await;
    assert_eq!(edge.drained().await.dropped, 0);
    edge.dead_letters(0).await;
    edge.expect_no_more(&mut central, "t/a", 2).await;
}

#[test]
fn a_queue_outlasts_a_reload_with_a_slip_whether_the_link_is_up_or_down() {
    use Slip::*;
    each(
        pairs([Name, Filter, LocalPrefix, Direction, Missing], ["up", "down"]),
        async |(slip, link)| {
            survive(slip, if link == "up" { Weather::Up } else { Weather::Down }, None).await;
        },
    );
}

#[test]
fn a_queue_outlasts_a_restart_with_a_slip() {
    each(pairs([Slip::Name, Slip::Filter], Stop::BOTH), async |(slip, how)| {
        survive(slip, Weather::Up, Some(how)).await;
    });
}

#[test]
fn a_cluster_s_queue_outlasts_a_slip_while_its_nodes_are_reloaded_one_by_one() {
    each([Slip::Name, Slip::Filter], async |slip| {
        let hub = Hub::start(Kind::Mosquitto5).await;
        let mut central = hub.subscriber("#").await;
        let right = hub.bridge(OUT);
        let mut edge = Cluster::start(3, "storage.shards = 2").await;
        let reload = async |edge: &mut Cluster, index: usize, bridges: &str| {
            let toml = format!("{}\n{bridges}", edge.config(index));
            edge[index].reload(&toml).await;
        };
        reload(&mut edge, 0, &right).await;
        edge[1].publish(messages("t/a", 2, 0..100)).await;
        for index in 0..3 {
            reload(&mut edge, index, &slip.make(&right)).await;
        }
        hub.wan.set(Weather::Up);
        slip.take_effect(&edge[2], Weather::Up).await;

        hub.wan.set(Weather::Down);
        for index in 0..3 {
            reload(&mut edge, index, &right).await;
        }
        hub.wan.set(Weather::Up);
        expect_numbers(&mut central, 0..100).await;
        assert_eq!(edge[0].drained().await.dropped, 0);
        edge[1].expect_no_more(&mut central, "t/a", 2).await;
    });
}

#[tokio::test]
async fn a_bridge_that_one_node_loses_moves_to_a_node_that_still_has_it() {
    let hub = Hub::start(Kind::Mosquitto5).await;
    let mut central = hub.subscriber("#").await;
    let mut edge = Cluster::start(3, "storage.shards = 2").await;
    let without = [0, 1].map(|index| edge.config(index));
    for (index, toml) in without.iter().enumerate() {
        edge[index].reload(&format!("{toml}\n{}", hub.bridge(OUT))).await;
    }
    edge[2].bridge_where("hub", |it| it["node"] == "n0").await;
    edge[2].publish(messages("t/a", 2, 0..100)).await;
    edge[0].reload(&without[0]).await;
    let (code, refusal) = edge[0].request("DELETE", "bridges/hub", None).await;
    assert!(code == 409 && refusal.to_string().contains("the config of n1"), "{refusal}");
    hub.wan.set(Weather::Up);
    expect_numbers(&mut central, 0..100).await;
}

#[test]
fn what_the_upstream_has_queued_outlasts_a_slip_too() {
    each([Slip::Filter, Slip::Missing], async |slip| {
        let hub = Broker::start("").await;
        let wan = Wan::start(hub.setup.address(0), ROUND_TRIP, Weather::Up);
        let right = bridge(wan.address, BOTH);
        let mut edge = Broker::start(&right).await;
        let mut local = edge.subscriber(watcher(), "#", 2).await;
        edge.until_state("1").await;
        if slip == Slip::Filter {
            wan.set(Weather::Down);
        }
        edge.reload(&slip.make(&right)).await;
        hub.session_where("edge", |it| !it.connected).await;
        hub.publish(messages("t/a", 2, 0..100)).await;
        let mut central = hub.subscriber(watcher(), "#", 2).await;
        wan.set(Weather::Up);
        if slip == Slip::Filter {
            assert_eq!(column(&edge.dead_letters(100).await, "direction"), ["in"; 100]);
        }

        edge.reload(&right).await;
        expect_numbers(&mut local, 0..100).await;
        edge.dead_letters(0).await;
        edge.expect_no_more(&mut local, "t/a", 2).await;
        assert_eq!(texts(&mut central, 1).await, ["the end"], "none is carried back");
    });
}

#[tokio::test]
async fn what_the_upstream_refuses_under_a_wrong_prefix_goes_again_under_the_right_one() {
    let hub = Setup::new("auth.acl_file = 'acl'");
    hub.write("acl", "topic readwrite site7/#\n");
    let hub = hub.start().await;
    let mut central = hub.subscriber(watcher(), "site7/#", 2).await;
    let toml = |prefix: &str| {
        let topics = format!("topics = [{{ filter = 't/#', remote_prefix = '{prefix}' }}]");
        bridge(hub.setup.address(0), &topics)
    };
    let mut edge = Broker::start(&toml("site8/")).await;
    edge.publish(messages("t/a", 1, 0..100)).await;
    let ids =
        |letters: Vec<serde_json::Value>| Vec::from_iter(letters.iter().map(|it| it["id"].clone()));
    let before = ids(edge.dead_letters(100).await);
    // With the same topics they wait for the operator.
    edge.restart(Stop::Kill).await;
    let report = edge.bridge_where("hub", |it| it["state"] == "connected").await;
    assert_eq!((ids(edge.dead_letters(100).await), &report["queued"]), (before, &0.into()));
    assert_eq!(edge.drained().await.dropped, 100);

    edge.reload(&toml("site7/")).await;
    expect_numbers(&mut central, 0..100).await;
    edge.dead_letters(0).await;
}

#[tokio::test]
async fn a_qos_2_message_that_the_upstream_may_hold_is_finished_despite_a_slip() {
    let (script, address) = Script::start().await;
    let right = bridge(address, OUT);
    let mut edge = Broker::start(&right).await;
    let mut unanswering = script.accept(false).await;
    edge.publish([text("t/a", "once").qos(2)]).await;
    let id = unanswering.publish().await.id;
    edge.reload(&Slip::Filter.make(&right)).await;

    let mut call = script.accept(true).await;
    let again = call.publish().await;
    assert_eq!((&*again.topic, again.id, again.dup), ("t/a", id, true));
    call.send(Packet::Pubrec(Ack::new(id))).await;
    assert_eq!(call.next().await, Packet::Pubrel(Ack::new(id)));
    call.send(Packet::Pubcomp(Ack::new(id))).await;
    edge.drained().await;
    edge.dead_letters(0).await;
}

#[tokio::test]
async fn a_removed_bridge_is_shown_and_collects_until_the_operator_deletes_it() {
    let hub = Broker::start("").await;
    let mut edge =
        Broker::start(&bridge(hub.setup.address(0), &format!("{BOTH}\nmax_packet_size = 200")))
            .await;
    edge.subscribe_and_leave(persistent(Version::V5, "other"), "x", 1).await;
    edge.publish([text("t/large", &"x".repeat(300))]).await;
    edge.dead_letters(1).await;
    assert_eq!(edge.request("DELETE", "bridges/hub", None).await.0, 409);

    edge.reload("").await;
    edge.logged(&["WARN", "the config lacks", "keelmq bridges delete hub"]).await;
    edge.publish(messages("t/a", 1, 0..3)).await;
    edge.bridge_where("hub", |it| it["state"] == "removed" && it["queued"] == 3).await;
    let table = edge.bridges(&[]).await;
    let words = ["hub", "removed", "keelmq bridges delete hub"];
    assert!(words.iter().all(|word| table.lines().nth(1).unwrap().contains(word)), "{table}");
    assert!(edge.metrics().await.contains("keelmq_bridge_removed_messages{bridge=\"hub\"} 4"));
    assert_eq!(hub.session_where("edge", |it| !it.connected).await.subscriptions, 1);
    assert_eq!(edge.request("POST", "bridges/hub/dead-letters/retry", None).await.0, 409);

    assert_eq!(edge.bridges(&["delete", "hub"]).await, "Deleted. Queued: 3. Dead letters: 1.\n");
    assert_eq!(edge.call("GET", "bridges").await["bridges"], serde_json::json!([]));
    edge.status_where(|it| (it.sessions, it.retained) == (1, 0)).await;
    edge.reload(&bridge(hub.setup.address(0), OUT)).await;
    edge.dead_letters(0).await;
}

#[test]
fn a_qos_2_message_that_is_released_after_a_restart_with_a_slip_is_not_sent_again() {
    each(["filter", "limit"], async |slip| {
        let (script, address) = Script::start().await;
        let right = bridge(address, OUT);
        let mut edge = Broker::start(&right).await;
        let mut unanswering = script.accept(false).await;
        edge.publish([text("t/a", &"x".repeat(300)).qos(2)]).await;
        let id = unanswering.publish().await.id;
        edge.setup.configure(&match slip {
            "filter" => Slip::Filter.make(&right),
            _ => format!("{right}max_packet_size = 200"),
        });
        edge.restart(Stop::Kill).await;
        let mut call = script.accept(true).await;
        assert_eq!(call.next().await, Packet::Pubrel(Ack::new(id)));
        call.send(Packet::Pubcomp(Ack::new(id))).await;
        assert_eq!(column(&edge.dead_letters(1).await, "reason"), ["unconfirmed"]);

        edge.reload(&right).await;
        let mut call = script.accept(true).await;
        edge.publish([text("t/a", "next")]).await;
        assert_eq!(call.publish().await.text(), "next");
    });
}
