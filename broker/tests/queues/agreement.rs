//! A cluster agrees on its queues and streams whichever node leads, and says where nodes differ.

use keelmq_conformance::wire::{Connect, Version};
use serde_json::{Value, json};

use crate::harness::{Broker, Cluster, Stop, eventually, expect_numbers, messages, persistent};

/// Enough for each node to lead the shard of some.
const NAMES: [&str; 12] = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];

fn sections() -> String {
    let of = |name| {
        format!(
            "[[streams]]\nname = '{name}'\nfilter = '{name}'\n\
             [[queues]]\ngroup = '{name}'\nfilter = '{name}'\n"
        )
    };
    NAMES.map(of).concat()
}

fn configure(cluster: &mut Cluster, index: usize, toml: &str) {
    let config = cluster.config(index);
    cluster[index].setup.configure(&format!("{config}\n{toml}"));
}

async fn start(tomls: [&str; 3]) -> Cluster {
    let mut cluster = Cluster::prepare(3, "storage.shards = 6");
    for (index, toml) in tomls.into_iter().enumerate() {
        configure(&mut cluster, index, toml);
        cluster[index].spawn();
    }
    cluster.settle(3).await;
    cluster
}

async fn differences(node: &Broker) -> Value {
    node.call("GET", "status").await["differences"].take()
}

async fn recording(node: &Broker) -> usize {
    let streams = node.call("GET", "streams").await;
    streams["streams"].as_array().unwrap().iter().filter(|it| it["filter"].is_string()).count()
}

#[tokio::test]
async fn a_node_that_lacks_the_sections_records_and_replays_all_the_same_and_is_reported() {
    let cluster = start([&sections(), &sections(), ""]).await;
    let nodes = json!([["n0", "n1"], ["n2"]]);
    let expected = ["[[queues]]", "[[streams]]"].map(|part| json!({"part": part, "nodes": nodes}));
    assert_eq!(differences(&cluster[2]).await, json!(expected));
    for name in NAMES {
        cluster[2].publish(messages(name, 1, 0..3)).await;
        for filter in [format!("$replay/earliest/{name}"), format!("$share/{name}/{name}")] {
            let mut reader = cluster[2].subscriber(Connect::new(Version::V5, ""), &filter, 1).await;
            expect_numbers(&mut reader, 0..3).await;
        }
    }

    let warning = "the nodes differ in [[streams]]: n0, n1 against n2";
    let status = String::from_utf8(cluster[0].setup.keelmq(&["status"]).await.stdout).unwrap();
    assert!(status.contains(warning), "{status}");
    cluster[1].logged(&["WARN", warning]).await;
    let bearer = format!("Bearer {}", cluster[1].token());
    let (_, metrics) = cluster[1].http_get("/metrics", Some(&bearer)).await;
    for line in [r#"{part="[[streams]]"} 1"#, r#"{part="[limits]"} 0"#] {
        assert!(metrics.contains(&format!("keelmq_cluster_config_differs{line}")), "{metrics}");
    }
}

#[tokio::test]
async fn what_one_node_declares_holds_while_it_is_down_and_ends_when_it_is_removed() {
    let mut cluster = start(["", "", &sections()]).await;
    cluster[2].stop(Stop::Kill).await;
    cluster[0].restart(Stop::Term).await;
    cluster.settle(2).await;
    assert_eq!(recording(&cluster[0]).await, NAMES.len());
    cluster[0].publish(NAMES.into_iter().flat_map(|name| messages(name, 1, 0..1))).await;

    let removed = cluster[0].setup.keelmq(&["cluster", "remove", "n2"]).await;
    assert!(removed.status.success(), "{removed:?}");
    eventually("the streams to stop", async || match recording(&cluster[0]).await {
        0 => Ok(()),
        count => Err(count),
    })
    .await;
    for list in ["streams", "queues"] {
        let kept = cluster[1].call("GET", list).await[list].take();
        let depths = Vec::from_iter(kept.as_array().unwrap().iter().map(|it| it["depth"].as_u64()));
        assert_eq!(depths, [Some(1); NAMES.len()], "of {list}");
    }
}

#[tokio::test]
async fn a_cap_holds_once_every_node_has_it() {
    let cap = "limits.max_queue_messages = 1";
    let mut cluster = start([cap, cap, ""]).await;
    for name in NAMES {
        cluster[0].subscribe_and_leave(persistent(Version::V5, name), "all", 1).await;
    }
    cluster[0].publish(messages("all", 1, 0..3)).await;
    assert_eq!(cluster[1].status().await.queued, 3 * NAMES.len() as u64);

    configure(&mut cluster, 2, cap);
    assert_eq!(cluster[0].call("POST", "reload").await["differences"], json!([]));
    cluster[0].publish(messages("all", 1, 3..4)).await;
    assert_eq!(cluster[1].status().await.queued, NAMES.len() as u64);
}

#[tokio::test]
async fn files_differ_by_their_entries_as_last_loaded() {
    let files = "auth.acl_file = 'acl'\nauth.password_file = 'passwd'\nstorage.shards = 1";
    let mut cluster = Cluster::prepare(3, files);
    cluster[0].setup.write("acl", "topic a\n");
    assert!(cluster[0].setup.passwd(&["ann"], "secret\n").status.success());
    let ann = std::fs::read_to_string(cluster[0].setup.path("passwd")).unwrap();
    for (index, acl) in [(1, "\u{feff}# Saved on Windows\r\ntopic a\r\n\r\n"), (2, "topic #\n")] {
        cluster[index].setup.write("acl", acl);
        cluster[index].setup.write("passwd", &ann);
    }
    cluster.nodes.iter_mut().for_each(Broker::spawn);
    cluster.settle(3).await;
    let acls = json!([{"part": "acl_file", "nodes": [["n0", "n1"], ["n2"]]}]);
    assert_eq!(differences(&cluster[0]).await, acls);

    cluster[2].setup.write("acl", "topic a");
    assert!(cluster[1].setup.passwd(&["bob"], "secret\n").status.success());
    assert_eq!(differences(&cluster[0]).await, acls);
    let reloaded = String::from_utf8(cluster[0].setup.keelmq(&["reload"]).await.stdout).unwrap();
    let warnings = Vec::from_iter(reloaded.lines().filter(|line| line.starts_with("Warning")));
    assert_eq!(warnings, ["Warning: the nodes differ in password_file: n0, n2 against n1."]);
}

#[tokio::test]
async fn a_stream_that_one_node_calls_otherwise_is_replayed_once() {
    let stream = |name| format!("[[streams]]\nname = '{name}'\nfilter = 't/#'");
    let cluster = start([&stream("t"), &stream("tt"), ""]).await;
    assert_eq!(recording(&cluster[2]).await, 2);
    cluster[2].publish(messages("t/a", 1, 0..5)).await;
    for node in &cluster.nodes {
        let mut reader =
            node.subscriber(Connect::new(Version::V5, ""), "$replay/earliest/#", 1).await;
        expect_numbers(&mut reader, 0..5).await;
        crate::expect_silence(&mut reader).await;
    }
}
