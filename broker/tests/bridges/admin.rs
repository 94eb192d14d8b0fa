//! What the API, the command and the metrics say of a bridge.

use serde_json::{Value, json};

use crate::harness::{Broker, Cluster, Wan, Weather, eventually, expect_numbers, messages};
use crate::script::Script;
use crate::site::*;

async fn report_where(node: &Broker, wanted: impl Fn(&Value) -> bool) -> Value {
    eventually("another state of the bridge", async || {
        let answer: Value = node.api("bridges").await.unwrap();
        let [bridge] = &answer["bridges"].as_array().unwrap()[..] else { panic!("{answer}") };
        if wanted(bridge) { Ok(bridge.clone()) } else { Err(answer) }
    })
    .await
}

async fn metric(cluster: &Cluster, name: &str) -> f64 {
    let mut sum = 0.0;
    for node in &cluster.nodes {
        let (_, text) = node.http_get("/metrics", Some(&format!("Bearer {}", node.token()))).await;
        let series = format!("keelmq_bridge_{name}{{bridge=\"hub\"}} ");
        let values = text.lines().filter_map(|line| line.strip_prefix(&series));
        sum += values.map(|value| value.parse::<f64>().unwrap()).sum::<f64>();
    }
    sum
}

#[tokio::test]
async fn every_node_shows_the_bridge_and_a_drain_moves_it() {
    let hub = Broker::start("").await;
    let wan = Wan::start(hub.setup.address(0), ROUND_TRIP, Weather::Down);
    let own = bridge(wan.address, &format!("{OUT}\nmax_queue_messages = 20"));
    let edge = Cluster::start(3, &format!("storage.shards = 2\ncluster.replicas = 2\n{own}")).await;
    edge[0].publish(messages("t/a", 1, 0..25)).await;
    for node in &edge.nodes {
        let it = report_where(node, |it| !it["problem"].is_null()).await;
        assert_eq!((&it["state"], &it["queued"]), (&json!("connecting"), &json!(20)));
        assert_eq!(
            (&it["dropped_by_cause"], &it["session"]),
            (&json!({ "overflow": 5 }), &json!(SESSION))
        );
    }
    let table = String::from_utf8(edge[1].setup.keelmq(&["bridges"]).await.stdout).unwrap();
    let words = ["hub", "connecting", "overflow 5", "it has closed the connection"];
    assert!(words.iter().all(|word| table.lines().nth(1).unwrap().contains(word)), "{table}");
    for (name, value) in [("up", 0.0), ("queued_messages", 20.0), ("messages_dropped_total", 5.0)] {
        assert_eq!(metric(&edge, name).await, value, "{name}");
    }

    let mut central = hub.subscriber(watcher(), "t/#", 1).await;
    wan.set(Weather::Up);
    expect_numbers(&mut central, 5..25).await;
    let it = report_where(&edge[2], |it| it["queued"] == 0).await;
    assert_eq!((&it["state"], &it["protocol_version"]), (&json!("connected"), &json!("5")));
    assert_eq!((&it["sent"], &it["problem"]), (&json!(20), &Value::Null));
    assert_eq!(metric(&edge, "up").await, 1.0);

    let runner = it["node"].as_str().unwrap();
    let other = &edge[if runner == "n0" { 1 } else { 0 }];
    assert!(other.setup.keelmq(&["cluster", "drain", runner]).await.status.success());
    other.publish(messages("t/a", 1, 25..30)).await;
    expect_numbers(&mut central, 25..30).await;
    report_where(other, |it| it["state"] == "connected" && it["node"] != runner).await;
}

#[tokio::test]
async fn its_session_shows_what_is_in_flight_and_a_disconnect_makes_a_new_link() {
    let (script, address) = Script::start().await;
    let edge = Broker::start(&bridge(address, &format!("{OUT}\nmax_inflight = 3"))).await;
    edge.publish(messages("t/a", 1, 0..5)).await;
    let mut stuck = script.accept(false).await;
    let first = stuck.publish().await;
    edge.session_where(SESSION, |it| (it.queued, it.inflight) == (5, 3)).await;
    let session = edge.call("GET", &format!("sessions/{SESSION}")).await;
    assert_eq!(session["connection"]["protocol"], "5");

    assert!(edge.setup.keelmq(&["sessions", "disconnect", SESSION]).await.status.success());
    let again = script.accept(true).await.publish().await;
    assert_eq!((again.id, again.dup), (first.id, true));
    edge.logged(&["the link is down", "an operator"]).await;
}
