//! What an operator can do with a bridge's dead letters.

use keelmq_conformance::wire::{Ack, Packet, Property, Publish, Version};
use serde_json::json;

use crate::harness::{
    Broker, Cluster, Setup, Stop, Wan, Weather, each, eventually, expect_numbers, message,
    messages, padded, pairs, persistent,
};
use crate::report::{Report, column};
use crate::script::Script;
use crate::site::*;

async fn strict_hub() -> Broker {
    let hub = Setup::new("auth.acl_file = 'acl'");
    hub.write("acl", "topic read #\n");
    hub.start().await
}

#[tokio::test]
async fn refused_messages_outlast_a_kill_and_are_sent_again_or_discarded() {
    let mut hub = strict_hub().await;
    let mut central = hub.subscriber(watcher(), "t/#", 2).await;
    let mut edge = Broker::start(&bridge(hub.setup.address(0), OUT)).await;
    let rich = message("t/a", 2, 0).retain().with(Property::user("site", "7"));
    edge.publish([rich].into_iter().chain(messages("t/a", 2, 1..1500))).await;
    edge.dead_letters(1500).await;
    assert_eq!(edge.lines_with(&["WARN", "kept a message as a dead letter"]).len(), 1);
    edge.restart(Stop::Kill).await;

    let letters = edge.dead_letters(1500).await;
    assert_eq!(
        (&letters[0]["reason"], &letters[0]["direction"]),
        (&json!("refused"), &json!("out"))
    );
    let table = edge.bridges(&["dead-letters", "hub", "--limit", "1"]).await;
    let words = ["out", "refused", "t/a", "000000", "not authorized"];
    assert!(words.iter().all(|word| table.lines().nth(1).unwrap().contains(word)), "{table}");
    edge.until_state("1").await;
    assert!(edge.metrics().await.contains("keelmq_bridge_dead_letters{bridge=\"hub\"} 1500"));
    assert_eq!(edge.call("GET", "queues").await["queues"], json!([]));

    // What is refused once more comes back to the list.
    assert_eq!(edge.bridges(&["retry", "hub"]).await, "Sent again: 1500. Left: 0.\n");
    edge.drained().await;
    let letters = edge.dead_letters(1500).await;
    let [first, last] = [0, 1499].map(|index| letters[index]["id"].to_string());
    assert_eq!(edge.bridges(&["discard", "hub", "--id", &last]).await, "Removed: 1.\n");
    for (method, action) in [("DELETE", ""), ("POST", "/retry")] {
        let path = format!("bridges/hub/dead-letters{action}?id={last}");
        assert_eq!(edge.request(method, &path, None).await.0, 404);
        assert_eq!(edge.request(method, &path.replace("hub", "none"), None).await.0, 404);
    }

    hub.setup.write("acl", "topic readwrite #\n");
    hub.reload("auth.acl_file = 'acl'").await;
    edge.bridges(&["retry", "hub", "--id", &first]).await;
    let arrived = central.receive().await.unwrap();
    assert_eq!((arrived.qos, arrived.properties.user()[0]), (2, ("site", "7")));
    assert_eq!(edge.bridges(&["retry", "hub"]).await, "Sent again: 1498. Left: 0.\n");
    expect_numbers(&mut central, 1..1499).await;
    edge.expect_no_more(&mut central, "t/a", 2).await;
    assert_eq!(hub.status().await.retained, 1);
}

#[tokio::test]
async fn any_node_lists_and_discards_them_after_the_runner_has_died() {
    let hub = strict_hub().await;
    let toml = format!("storage.shards = 2\n{}", bridge(hub.setup.address(0), OUT));
    let mut edge = Cluster::start(3, &toml).await;
    edge[0].publish(messages("t/a", 1, 0..1100)).await;
    let report = edge[0].bridge_where("hub", |it| it["dead_letters"] == 1100).await;
    let runner: usize = report["node"].as_str().unwrap()[1..].parse().unwrap();
    edge[runner].stop(Stop::Kill).await;
    let other = &edge[(runner + 1) % 3];
    other.bridge_where("hub", |it| it["state"] == "connected").await;
    let numbers = Vec::from_iter((0..1100).map(|number| format!("{number:06}")));
    assert_eq!(column(&other.dead_letters(1100).await, "payload"), numbers);
    assert_eq!(other.bridges(&["discard", "hub"]).await, "Removed: 1100.\n");
    other.dead_letters(0).await;
}

#[tokio::test]
async fn a_dead_letter_stays_listed_while_the_queue_is_full_and_is_not_sent_once_expired() {
    let hub = Broker::start("").await;
    let mut central = hub.subscriber(watcher(), "t/#", 1).await;
    let wan = Wan::start(hub.setup.address(0), ROUND_TRIP, Weather::Up);
    let mut edge =
        Broker::start(&bridge(wan.address, &format!("{OUT}\nmax_packet_size = 200"))).await;
    edge.until_state("1").await;
    let brief = message("t/a", 1, 99).with(Property::MessageExpiry(3));
    edge.publish([brief].into_iter().chain(messages("t/a", 1, 0..3)).map(|it| padded(it, 300)))
        .await;
    assert_eq!(column(&edge.dead_letters(4).await, "reason"), ["too_large"; 4]);
    wan.set(Weather::Down);
    edge.reload(&bridge(wan.address, &format!("{OUT}\nmax_queue_messages = 2"))).await;
    eventually("an expiry", async || {
        let age = edge.dead_letters(4).await[0]["age_seconds"].as_f64().unwrap();
        (age > 3.1).then_some(()).ok_or(age)
    })
    .await;

    assert_eq!(edge.bridges(&["retry", "hub"]).await, "Sent again: 2. Expired: 1. Left: 1.\n");
    wan.set(Weather::Up);
    expect_numbers(&mut central, 0..2).await;
    let causes = [("too_large".into(), 4), ("expired".into(), 1)];
    assert_eq!(edge.drained().await.dropped_by_cause, causes.into());
    assert_eq!(edge.bridges(&["retry", "hub"]).await, "Sent again: 1. Left: 0.\n");
    expect_numbers(&mut central, 2..3).await;
}

#[test]
fn an_incoming_message_over_a_limit_is_kept_and_published_once_that_is_raised() {
    each(["", V311], async |version| {
        let hub = Broker::start("").await;
        let toml = bridge(hub.setup.address(0), &format!("{BOTH}\n{version}"));
        let limits = "limits.max_packet_size = 1000\nlimits.max_topic_depth = 6";
        let mut edge = Broker::start(&format!("{limits}\n{toml}")).await;
        edge.until_state("1").await;
        edge.subscribe_and_leave(persistent(Version::V5, "end"), "t/#", 2).await;
        let (large, deep) =
            (padded(message("t/large", 2, 1), 2000), message("t/2/3/4/5/6/7", 2, 2));
        hub.publish([large, deep, message("t/a", 2, 0)]).await;
        hub.session_where("edge", |session| session.queued == 0).await;
        edge.restart(Stop::Kill).await;
        // An MQTT 5 upstream knows the packet limit, and does not send the large one.
        let (reasons, numbers) = match version {
            V311 => (vec!["too_large", "invalid_topic"], vec![0, 1, 2]),
            _ => (vec!["invalid_topic"], vec![0, 2]),
        };
        assert_eq!(column(&edge.dead_letters(reasons.len()).await, "reason"), reasons);
        assert_eq!(edge.request("POST", "bridges/hub/dead-letters/retry", None).await.0, 409);

        edge.reload(&toml).await;
        assert_eq!(
            edge.bridges(&["retry", "hub"]).await,
            format!("Sent again: {}. Left: 0.\n", reasons.len())
        );
        let mut end = edge.connect(persistent(Version::V5, "end")).await;
        for number in numbers {
            expect_numbers(&mut end, number..number + 1).await;
        }
        edge.expect_no_more(&mut end, "t/a", 2).await;
    });
}

#[tokio::test]
async fn an_incoming_qos_2_message_is_listed_once_however_often_it_is_resent() {
    let (script, address) = Script::start().await;
    let mut edge = Broker::start(&bridge(address, OUT)).await;
    let stray = Publish::new("elsewhere", "m").qos(2).id(7);
    for (message, is_session_kept) in [(stray.clone(), false), (stray.dup(), true)] {
        let mut call = script.accept(is_session_kept).await;
        call.send(message).await;
        assert_eq!(call.next().await, Packet::Pubrec(Ack::new(7)));
        edge.restart(Stop::Kill).await;
        assert_eq!(column(&edge.dead_letters(1).await, "reason"), ["not_covered"]);
    }
}

#[tokio::test]
async fn a_message_that_has_crossed_sixteen_bridges_is_kept() {
    let hub = Broker::start("").await;
    let edge = Broker::start(&bridge(hub.setup.address(0), OUT)).await;
    let mark = |it: Publish, hop: u8| it.with(Property::user("keelmq-via", hop.to_string()));
    edge.publish([(0..16).fold(text("t/a", "far"), mark)]).await;
    assert_eq!(column(&edge.dead_letters(1).await, "reason"), ["too_many_hops"]);
}

#[test]
fn a_released_message_is_kept_if_a_lost_connack_may_hide_the_loss_of_the_session() {
    each([false, true], async |is_connack_lost| {
        let (script, address) = Script::start().await;
        let edge = Broker::start(&bridge(address, &format!("{OUT}\nprotocol_version = '5'"))).await;
        let mut call = script.accept(false).await;
        edge.publish([text("t/a", "held").qos(2)]).await;
        let id = call.publish().await.id;
        call.send(Packet::Pubrec(Ack::new(id))).await;
        assert_eq!(call.next().await, Packet::Pubrel(Ack::new(id)));
        drop(call);
        if is_connack_lost {
            script.pick_up().await;
        }
        // The doubt outlasts a link that settles nothing.
        assert_eq!(script.accept(true).await.next().await, Packet::Pubrel(Ack::new(id)));
        let mut call = script.accept(true).await;
        assert_eq!(call.next().await, Packet::Pubrel(Ack::new(id)));
        call.send(Packet::Pubcomp(Ack::new(id))).await;
        assert_eq!(edge.drained().await.dropped, 0);
        let letters = edge.dead_letters(is_connack_lost.into()).await;
        if is_connack_lost {
            assert_eq!(column(&letters, "reason"), ["unconfirmed"]);
            edge.bridges(&["retry", "hub"]).await;
            assert_eq!(call.publish().await.text(), "held");
        }
    });
}

#[test]
fn a_cap_on_the_queue_also_bounds_the_list() {
    each([("drop-oldest", 5..8), ("drop-newest", 0..3)], async |(policy, kept)| {
        let hub = strict_hub().await;
        let toml = bridge(hub.setup.address(0), &format!("{OUT}\nmax_queue_messages = 3"));
        let mut edge = Broker::start(&format!("limits.queue_overflow = '{policy}'\n{toml}")).await;
        for message in messages("t/a", 1, 0..8) {
            edge.publish([message]).await;
            edge.drained().await;
        }
        let causes = [("refused".into(), 8), ("overflow".into(), 5)];
        assert_eq!(edge.drained().await.dropped_by_cause, causes.into());
        edge.logged(&["WARN", "full queues have dropped", "hub"]).await;
        edge.restart(Stop::Kill).await;
        let kept = Vec::from_iter(kept.map(|number| format!("{number:06}")));
        assert_eq!(column(&edge.dead_letters(3).await, "payload"), kept);
    });
}

#[tokio::test]
async fn under_reject_a_full_list_refuses_publishers_and_drops_nothing() {
    let hub = strict_hub().await;
    let toml = bridge(hub.setup.address(0), &format!("{OUT}\nmax_queue_messages = 3"));
    let edge = Broker::start(&format!("limits.queue_overflow = 'reject'\n{toml}")).await;
    let (mut writer, mut codes) = (edge.client("writer").await, Vec::new());
    for message in messages("t/a", 1, 0..5) {
        codes.push(writer.try_publish(message).await.unwrap());
        edge.drained().await;
    }
    assert_eq!(codes, [0, 0, 0, 0x97, 0x97]);
    assert_eq!(column(&edge.dead_letters(3).await, "payload"), ["000000", "000001", "000002"]);
}

#[test]
fn a_letter_that_is_sent_again_leaves_the_current_retained_value_upstream() {
    each(pairs(["correction", "retry"], ["closed", ""]), async |(how, newer)| {
        let hub = Setup::new("auth.acl_file = 'acl'");
        hub.write("acl", "topic readwrite site7/#\n");
        let mut hub = hub.start().await;
        let wan = Wan::start(hub.setup.address(0), ROUND_TRIP, Weather::Up);
        let toml = |prefix: &str| {
            let topics = format!("topics = [{{ filter = 't/#', remote_prefix = '{prefix}/' }}]");
            bridge(wan.address, &topics)
        };
        let mut edge = Broker::start(&toml("site8")).await;
        edge.publish([text("t/door", "open").retain(), text("t/lamp", "on").retain()]).await;
        edge.dead_letters(2).await;
        wan.set(Weather::Down);
        edge.publish([text("t/door", newer).retain()]).await;
        if how == "correction" {
            edge.reload(&toml("site7")).await;
        } else {
            hub.setup.write("acl", "topic readwrite #\n");
            hub.reload("auth.acl_file = 'acl'").await;
            edge.bridges(&["retry", "hub"]).await;
        }
        edge.dead_letters(0).await;
        let filter = if how == "retry" { "site8/#" } else { "site7/#" };
        let mut central = hub.subscriber(watcher(), filter, 1).await;
        wan.set(Weather::Up);
        assert_eq!(texts(&mut central, 3).await, [newer, "open", "on"]);

        let expected = Vec::from_iter([newer, "on"].into_iter().filter(|it| !it.is_empty()));
        edge.drained().await;
        assert_eq!(hub.status().await.retained, expected.len() as u64);
        let mut values =
            texts(&mut hub.subscriber(watcher(), filter, 1).await, expected.len()).await;
        values.sort();
        assert_eq!(values, expected);
    });
}

#[test]
fn an_incoming_retained_letter_is_followed_by_the_upstream_s_current_value() {
    each(["", V311], async |version| {
        let hub = Broker::start("").await;
        let toml = bridge(hub.setup.address(0), &format!("{BOTH}\n{version}"));
        let mut edge = Broker::start(&format!("limits.max_topic_depth = 6\n{toml}")).await;
        edge.until_state("1").await;
        let door = |value| text("t/2/3/4/5/6/door", value).retain();
        hub.publish([door("open")]).await;
        edge.dead_letters(1).await;
        edge.reload(&toml).await;
        let mut local = edge.subscriber(watcher(), "t/#", 1).await;
        hub.publish([door("closed")]).await;
        assert_eq!(texts(&mut local, 1).await, ["closed"]);

        edge.bridges(&["retry", "hub"]).await;
        assert_eq!(texts(&mut local, 2).await, ["open", "closed"]);
        assert_eq!(texts(&mut edge.subscriber(watcher(), "t/#", 1).await, 1).await, ["closed"]);
    });
}
