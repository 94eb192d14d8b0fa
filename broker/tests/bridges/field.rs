//! What has hurt the users of other brokers' bridges.

use keelmq_conformance::wire::{Connect, Version};

use crate::harness::{
    Broker, Cluster, MIB, Stop, Wan, Weather, each, eventually, expect_numbers, message, messages,
    number, padded, persistent,
};
use crate::site::*;

#[test]
fn what_was_published_before_the_first_link_arrives_in_order_despite_restarts() {
    each(KINDS, async |kind| {
        let hub = Hub::start(kind).await;
        let topics = "topics = [{ filter = 't/#', remote_prefix = 'site7/' }]\nqueue_qos0 = true";
        let mut edge = Broker::start(&hub.bridge(topics)).await;
        edge.publish(messages("t/a", 1, 0..100)).await;
        edge.restart(Stop::Kill).await;
        edge.publish(messages("t/b", 0, 100..200)).await;
        edge.restart(Stop::Term).await;
        edge.publish(messages("t/c", 1, 200..300)).await;

        let mut central = hub.subscriber("site7/t/+").await;
        hub.wan.set(Weather::Up);
        expect_numbers(&mut central, 0..300).await;
        assert_eq!(edge.drained().await.dropped, 0);
    });
}

#[test]
fn a_backlog_of_ten_times_the_send_buffer_survives_a_restart_in_flat_memory() {
    const COUNT: usize = 2400;
    each([Kind::Mosquitto5, Kind::Cluster], async |kind| {
        let hub = Hub::start(kind).await;
        let mut edge = Broker::start(&hub.bridge(OUT)).await;
        let idle = edge.rss_bytes();
        edge.publish(messages("t/a", 1, 0..COUNT).map(|it| padded(it, 100_000))).await;
        edge.restart(Stop::Kill).await;

        let central = hub.connect(persistent(Version::V5, "central").keep_alive(0)).await;
        let mut central = subscribed(central, "t/#").await;
        hub.wan.set(Weather::Up);
        expect_numbers(&mut central, 0..COUNT).await;
        assert_eq!(edge.drained().await.dropped, 0);
        let grown = edge.peak_rss_bytes().saturating_sub(idle) / MIB;
        // The store's cache and buffers take about 110 MiB at worst.
        assert!(grown < 150, "draining 229 MiB took {grown} MiB");
    });
}

#[test]
fn a_retained_value_arrives_once_after_fifty_failed_attempts() {
    each(KINDS, async |kind| {
        let hub = Hub::start(kind).await;
        let mut edge = Broker::start("").await;
        edge.publish([text("t/old", "from before the bridge").retain()]).await;
        edge.reload(&hub.bridge(BOTH)).await;
        edge.publish([text("t/new", "at QoS 0").qos(0).retain()]).await;
        let mut central = hub.subscriber("t/#").await;
        let failed = async || Some(hub.wan.attempts()).filter(|&it| it >= 150).ok_or("fewer");
        eventually("fifty rounds of attempts", failed).await;

        hub.wan.set(Weather::Up);
        assert_eq!(texts(&mut central, 2).await, ["from before the bridge", "at QoS 0"]);
        edge.drained().await;
        hub.wan.cut();
        edge.restart(Stop::Term).await;
        edge.publish([text("t/end", "the end")]).await;
        assert_eq!(texts(&mut central, 1).await, ["the end"]);
        let kept = hub.subscriber("t/new").await.receive().await.unwrap();
        assert!(kept.retain && kept.text() == "at QoS 0");
    });
}

#[test]
fn a_topic_that_is_bridged_both_ways_yields_one_copy_on_each_side() {
    each(KINDS, async |kind| {
        let hub = Hub::start(kind).await;
        hub.wan.set(Weather::Up);
        let edge = Broker::start(&hub.bridge(BOTH)).await;
        edge.until_state("1").await;
        let mut local = edge.subscriber(watcher(), "t/#", 2).await;
        let mut central = hub.subscriber("t/#").await;
        // An echo would arrive before the message of the next round.
        for (qos, round) in (0..3).cycle().zip(["up", "down", "up", "down", "up", "down", "up"]) {
            let sender = if round == "up" { &mut local } else { &mut central };
            sender.publish(text(&format!("t/{round}"), round).qos(qos).retain()).await.unwrap();
            assert_eq!(texts(&mut central, 1).await, [round]);
            assert_eq!(texts(&mut local, 1).await, [round]);
        }
        // Nor does a new link bring what is retained again.
        edge.drained().await;
        let mut monitor = edge.subscriber(watcher(), STATE, 0).await;
        central.publish(text("t/down", "last").qos(0)).await.unwrap();
        assert_eq!(texts(&mut local, 1).await, ["last"]);
        local.publish(text("t/up", "flush")).await.unwrap();
        edge.drained().await;
        hub.wan.cut();
        assert_eq!(texts(&mut monitor, 3).await, ["1", "0", "1"]);
        central.publish(text("t/down", "the end")).await.unwrap();
        assert_eq!(texts(&mut local, 2).await, ["flush", "the end"]);
    });
}

#[test]
fn one_way_round_a_ring_of_three_yields_one_copy_on_each() {
    each(["out", "in"], async |direction| {
        let mut cluster = Cluster::start(3, "storage.shards = 2").await;
        let [mut a, mut b] = [Broker::start("").await, Broker::start("").await];
        let next = [&a, &b, &cluster[0]]
            .map(|it| Wan::start(it.setup.address(0), ROUND_TRIP, Weather::Up));
        let topics = format!("topics = [{{ filter = 't/#', direction = '{direction}' }}]");
        a.reload(&bridge(next[1].address, &topics)).await;
        b.reload(&bridge(next[2].address, &topics)).await;
        for index in 0..3 {
            let toml = format!("{}\n{}", cluster.config(index), bridge(next[0].address, &topics));
            cluster[index].reload(&toml).await;
        }
        let mut clients = Vec::new();
        for broker in [&a, &b, &cluster[2]] {
            broker.until_state("1").await;
            clients.push(broker.subscriber(watcher(), "t/#", 1).await);
        }
        for round in 0..7 {
            clients[round % 3].publish(message("t/a", 1, round)).await.unwrap();
            for client in &mut clients {
                expect_numbers(client, round..round + 1).await;
            }
        }
    });
}

#[test]
fn a_small_window_and_a_small_packet_limit_are_obeyed() {
    each(KINDS, async |kind| {
        let conf = "max_inflight_messages 3\nmax_packet_size 1000";
        let toml = "limits.receive_maximum = 3\nlimits.max_packet_size = 1000";
        let hub = Hub::configured(kind, conf, toml).await;
        let edge = Broker::start(&hub.bridge(OUT)).await;
        edge.publish(messages("t/a", 2, 0..20)).await;
        edge.publish([padded(message("t/large", 2, 99), 2000)]).await;
        edge.publish(messages("t/a", 2, 20..40)).await;

        let mut central = hub.subscriber("t/#").await;
        hub.wan.set(Weather::Up);
        expect_numbers(&mut central, 0..40).await;
        // MQTT 3.1.1 cannot announce its limit, and hangs up instead.
        let cause = if kind == Kind::Mosquitto311 { "refused" } else { "too_large" };
        assert_eq!(edge.drained().await.dropped_by_cause, [(cause.into(), 1)].into());
        edge.logged(&["WARN", "kept a message as a dead letter", "t/large"]).await;
        assert!(kind == Kind::Mosquitto311 || edge.lines_with(&["the link is down"]).is_empty());
    });
}

#[test]
fn an_upstream_that_forgot_the_session_gets_subscriptions_and_retained_values_again() {
    each(KINDS, async |kind| {
        let mut hub = Hub::start(kind).await;
        hub.wan.set(Weather::Up);
        let edge = Broker::start(&hub.bridge(BOTH)).await;
        edge.publish([text("t/state", "open").retain()]).await;
        edge.drained().await;
        hub.wan.set(Weather::Down);
        match &mut hub.server {
            Server::Mosquitto(mosquitto) => {
                mosquitto.kill().await;
                mosquitto.resume().await;
            }
            Server::Cluster(cluster) => {
                cluster[1].publish([text("t/state", "").retain()]).await;
                cluster[1].connect(Connect::new(Version::V5, "edge")).await;
            }
        }
        edge.publish(messages("t/a", 2, 0..50)).await;

        let mut central = hub.subscriber("t/#").await;
        hub.wan.set(Weather::Up);
        let mut arrived = texts(&mut central, 51).await;
        arrived.retain(|text| text != "open");
        assert_eq!(arrived, Vec::from_iter((0..50).map(|number| format!("{number:06}"))));
        edge.logged(&["WARN", "the upstream has lost the bridge's session"]).await;
        let mut local = edge.subscriber(watcher(), "t/down", 1).await;
        central.publish(text("t/down", "again")).await.unwrap();
        assert_eq!(texts(&mut local, 1).await, ["again"]);
    });
}

#[test]
fn another_node_carries_on_when_the_one_that_runs_the_bridge_is_killed() {
    each([Kind::Mosquitto5, Kind::Cluster], async |kind| {
        let hub = Hub::start(kind).await;
        let toml =
            format!("storage.shards = 2\n{}", hub.bridge(&format!("{OUT}\nmax_inflight = 10")));
        let mut edge = Cluster::start(3, &toml).await;
        for index in 0..3 {
            edge[index].publish(messages("t/a", 2, index * 200..(index + 1) * 200)).await;
        }
        let mut central = hub.subscriber("t/#").await;
        hub.wan.set(Weather::Up);
        expect_numbers(&mut central, 0..100).await;

        let has_linked = |index: &usize| !edge[*index].lines_with(&["the link is up"]).is_empty();
        let runners = Vec::from_iter((0..3).filter(has_linked));
        let [runner] = runners[..] else { panic!("{runners:?} run the bridge") };
        edge[runner].stop(Stop::Kill).await;
        expect_numbers(&mut central, 100..600).await;
        let survivor = &edge[(runner + 1) % 3];
        survivor.until_state("1").await;
        survivor.publish([message("t/a", 2, 600)]).await;
        assert_eq!(number(&central.receive().await.unwrap()), 600);
    });
}
