//! Any node answers for the whole cluster, and says which nodes it has not heard from.

use keelmq_conformance::wire::{Connect, Version};
use rustix::process::Signal;
use serde_json::json;

use crate::column;
use crate::events::next_event;
use crate::harness::{Cluster, Stop, eventually, messages, persistent};
use crate::messages::Tail;
use crate::metrics::{scrape, scrape_once};

#[tokio::test]
async fn any_node_sees_and_acts_on_the_clients_of_the_others() {
    let cluster = Cluster::start(3, "storage.shards = 4").await;
    let (a, b, c) = (&cluster[0], &cluster[1], &cluster[2]);
    let mut watcher = a.subscriber(Connect::new(Version::V5, "watcher"), "$SYS/events/+", 0).await;
    let mut clean = b.subscriber(Connect::new(Version::V5, "clean"), "other/#", 1).await;
    assert_eq!(next_event(&mut watcher, "connected").await["node"], "n1");
    let mut kept = c.subscriber(persistent(Version::V5, "kept"), "other/#", 1).await;
    c.subscribe_and_leave(persistent(Version::V5, "away"), "jobs/+", 1).await;

    let mut tail = Tail::open(a, "jobs/#", "").await.unwrap();
    let body = json!({ "topic": "jobs/1", "payload": "first", "retain": true });
    assert_eq!(b.request("POST", "publish", Some(&body)).await.0, 200);
    assert_eq!(tail.next().await["payload"], "first");
    c.publish(messages("jobs/2", 1, 0..4)).await;
    for node in &cluster.nodes {
        let status = node.status_where(|it| it.connections == 3).await;
        assert_eq!((status.sessions, status.subscriptions, status.queued), (4, 4, 5));
        let all = node.all_pages("sessions?limit=3&sort=queued", "sessions").await;
        assert_eq!(column(&all, "client_id"), json!(["away", "clean", "kept", "watcher"]));
        let places = all.iter().map(|it| it["connection"]["node"].as_str());
        assert!(places.eq([None, Some("n1"), Some("n2"), Some("n0")]));
        assert_eq!(node.call("GET", "sessions/clean").await["filters"][0]["filter"], "other/#");
        assert_eq!(node.call("GET", "stats").await["total"]["messages_received"], 5);
        assert_eq!(node.all_pages("backlog/away?limit=2", "messages").await.len(), 5);
        let level = &node.call("GET", "retained/tree?parent=jobs").await["levels"][0];
        assert_eq!(level["message"]["payload"], "first");
    }

    let metrics = scrape(a).await;
    let rules = include_str!("../../../packaging/prometheus/alerts.yml");
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    // Those of features that this cluster does not use are left to their own tests.
    let is_optional =
        |name: &&str| ["bridge", "queue", "large_queue"].iter().any(|it| name.starts_with(it));
    for name in words.filter_map(|it| it.strip_prefix("keelmq_")).filter(|it| !is_optional(it)) {
        let is_named = |series: &String| series.split('{').next() == Some(name);
        assert!(metrics.keys().any(is_named), "an alert needs keelmq_{name}");
    }

    assert_eq!(a.call("DELETE", "backlog/away").await["purged"], 5);
    assert_eq!(a.call("DELETE", "retained?filter=%23").await["deleted"], 1);
    assert_eq!(a.call("DELETE", "connections/clean").await["node"], "n1");
    a.call("DELETE", "sessions/kept").await;
    for client in [&mut clean, &mut kept] {
        assert_eq!(client.expect_closed().await.unwrap().unwrap().code, 0x98);
    }
    let status = c.status().await;
    assert_eq!((status.sessions, status.queued, status.retained), (2, 0, 0));
    let reloaded = b.call("POST", "reload").await;
    assert_eq!(column(reloaded["nodes"].as_array().unwrap(), "node"), json!(["n0", "n1", "n2"]));
    for node in &cluster.nodes {
        node.logged(&["reloaded the config"]).await;
    }
}

#[tokio::test]
async fn a_node_that_hangs_or_is_down_is_named() {
    let mut cluster = Cluster::start(3, "storage.shards = 4").await;
    cluster[2].subscribe_and_leave(persistent(Version::V5, "away"), "jobs", 1).await;
    cluster[2].publish(messages("jobs", 1, 0..5)).await;
    cluster[2].call("DELETE", "backlog/away").await;
    cluster[2].signal(Signal::STOP);
    let stats = cluster[0].call("GET", "stats").await;
    assert_eq!(stats["unanswered"], json!(["n2"]));
    assert_eq!(column(stats["nodes"].as_array().unwrap(), "node"), json!(["n0", "n1"]));

    cluster[2].stop(Stop::Kill).await;
    let node = &cluster[0];
    eventually("the lease to end", async || {
        match node.request("GET", "sessions/none", None).await {
            (404, _) => Ok(()),
            other => Err(other),
        }
    })
    .await;
    let page = eventually("a list", async || match node.request("GET", "sessions", None).await {
        (200, page) => Ok(page),
        other => Err(other),
    })
    .await;
    assert_eq!(page["unanswered"], json!(["n2"]));
    assert_eq!(page["sessions"][0]["dropped_by_cause"], json!({ "purged": 5 }));
    let reload = node.setup.keelmq(&["reload"]).await;
    assert_eq!(reload.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&reload.stderr).contains("n2 has not answered"), "{reload:?}");

    let metrics = scrape_once(node).await;
    assert_eq!(metrics["cluster_nodes{state=\"serving\"}"], 2.0);
    assert_eq!(metrics["cluster_tolerated_failures"], 0.0);
    assert!(metrics.contains_key("cluster_replication_lag_entries{member=\"n2\"}"));
}
