//! The totals, the OpenAPI document, reloads, and the shape of failures.

use std::fs;
use std::path::Path;

use keelmq_conformance::wire::{Connect, Property, Version};
use serde_json::{Value, json};

use crate::harness::{Broker, expect_numbers, files, messages, persistent};

#[tokio::test]
async fn a_session_s_figures_follow_its_queue() {
    const ID: &str = "plant 7/pump?#%\"<温>";
    let broker = Broker::start("").await;
    let connect = persistent(Version::V5, ID).with(Property::ReceiveMaximum(2));
    broker.subscribe_and_leave(connect.clone(), "jobs", 1).await;
    broker.publish(messages("jobs", 1, 0..5)).await;
    let away = broker.session_where(ID, |it| it.oldest_age_seconds >= Some(1.0)).await;
    assert_eq!((&*away.client_id, away.connected, away.persistent), (ID, false, true));
    assert_eq!((away.subscriptions, away.queued, away.queued_bytes), (1, 5, 50));
    assert_eq!((away.inflight, away.dropped), (0, 0));

    let mut client = broker.connect(connect).await;
    let back = broker.session_where(ID, |session| session.inflight >= 2).await;
    assert_eq!((back.connected, back.queued), (true, 5));
    expect_numbers(&mut client, 0..5).await;
    let done = broker.session_where(ID, |session| session.queued == 0).await;
    assert_eq!((done.queued_bytes, done.inflight, done.oldest_age_seconds), (0, 0, None));
}

#[tokio::test]
async fn the_status_sums_clean_and_persistent_sessions() {
    let broker = Broker::start("node.name = 'edge-1'").await;
    broker.subscribe_and_leave(persistent(Version::V311, "away"), "jobs", 1).await;
    let _here = broker.subscriber(persistent(Version::V5, "here"), "other", 1).await;
    let mut clean = broker.subscriber(Connect::new(Version::V5, "clean"), "other", 1).await;
    clean.publish_all(messages("jobs", 1, 0..3).map(|job| job.retain())).await.unwrap();
    let status = broker.status_where(|status| status.connections == 2).await;
    assert_eq!((&*status.node, &*status.version), ("edge-1", env!("CARGO_PKG_VERSION")));
    assert_eq!((status.sessions, status.subscriptions, status.retained), (3, 3, 1));
    assert_eq!((status.queued, status.queued_bytes, status.dropped), (3, 30, 0));

    let session = broker.session("clean").await.unwrap();
    assert_eq!((session.connected, session.persistent, session.subscriptions), (true, false, 1));
    clean.disconnect().await.unwrap();
    broker.status_where(|it| (it.connections, it.sessions, it.subscriptions) == (1, 2, 2)).await;
    assert!(broker.session("clean").await.is_none());
}

#[tokio::test]
async fn the_stats_count_traffic_and_time_commits() {
    let broker = Broker::start("").await;
    let mut reader = broker.subscriber(persistent(Version::V5, "reader"), "jobs", 1).await;
    let mut writer = broker.client("writer").await;
    for message in messages("jobs", 1, 0..20) {
        writer.publish(message).await.unwrap();
    }
    expect_numbers(&mut reader, 0..20).await;
    let stats = broker.call("GET", "stats").await;
    let (total, latency) = (&stats["total"], &stats["total"]["commit_latency"]);
    assert_eq!([&total["messages_received"], &total["messages_sent"]], [20, 20]);
    let counts = latency["counts"].as_array().unwrap();
    assert_eq!(counts.len(), latency["bounds_seconds"].as_array().unwrap().len() + 1);
    assert_eq!(counts.iter().map(|it| it.as_u64().unwrap()).sum::<u64>(), 20);
    assert!(latency["sum_seconds"].as_f64() > Some(0.0));
    assert!(stats["nodes"][0]["disk_free_bytes"].as_u64() > Some(0));
}

#[tokio::test]
async fn the_document_resolves_and_each_of_its_routes_exists() {
    let broker = Broker::start("").await;
    let document = broker.call("GET", "openapi.json").await;
    let text = document.to_string();
    for reference in text.split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer} is missing");
    }
    let pages = files(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs")));
    let manual = String::from_iter(pages.keys().filter_map(|it| fs::read_to_string(it).ok()));
    for (path, item) in document["paths"].as_object().unwrap() {
        assert!(manual.contains(path.as_str()), "the docs lack {path}");
        for (method, operation) in item.as_object().unwrap() {
            assert!(operation["tags"][0].is_string(), "{method} {path} has no tag");
            let declared = operation["parameters"].as_array().into_iter().flatten();
            let in_path = declared.filter(|it| it["in"] == "path").count();
            assert_eq!(in_path, path.matches('{').count(), "{method} {path}");
            let path = path[1..].replace(['{', '}'], "");
            let (code, body) = broker.request(&method.to_uppercase(), &path, None).await;
            assert!(code != 405 && body["error"] != "there is no such route", "{method} {path}");
        }
    }
}

#[tokio::test]
async fn a_bad_request_is_told_its_cause_in_json() {
    let broker = Broker::start("limits.max_packet_size = '1 KiB'").await;
    let long_search = format!("sessions?search={}", "x".repeat(300));
    let requests = [
        ("GET", "nothing", 404, "no such route"),
        ("PUT", "status", 405, "Not Allowed"),
        ("GET", "sessions?limit=0", 400, "limit"),
        ("GET", "sessions?limit=1001", 400, "limit"),
        ("GET", "sessions?limit=many", 400, "limit"),
        ("GET", "sessions?sort=colour", 400, "sort"),
        ("GET", "sessions?cursor=e30", 400, "cursor"),
        ("GET", &long_search, 400, "search"),
        ("GET", "sessions/%FF", 400, "UTF-8"),
        ("GET", "retained?filter=a/%23/b", 400, "last level"),
        ("GET", "retained/tree?parent=%2B", 400, "wildcard"),
        ("DELETE", "retained", 400, "filter"),
        ("GET", "tail?filter=$share/g/a", 400, "shared"),
        ("DELETE", "backlog/nobody", 404, "client id"),
        ("DELETE", "connections/nobody", 404, "client id"),
        ("DELETE", "sessions/nobody", 404, "client id"),
    ];
    let check = |(code, body): (u16, Value), wanted, cause: &str| {
        assert!(code == wanted && body["error"].as_str().unwrap().contains(cause), "{code} {body}");
    };
    for (method, path, code, cause) in requests {
        check(broker.request(method, path, None).await, code, cause);
    }
    for (body, code, cause) in [
        (json!({}), 422, "topic"),
        (json!({ "topic": "a", "retained": true }), 422, "retained"),
        (json!({ "topic": "a/+" }), 400, "wildcard"),
        (json!({ "topic": "$SYS/events/connected" }), 400, "$SYS"),
        (json!({ "topic": "a", "qos": 3 }), 400, "qos"),
        (json!({ "topic": "a", "payload": "?", "encoding": "base64" }), 400, "base64"),
        (json!({ "topic": "a", "payload": "x".repeat(1024) }), 400, "max_packet_size"),
        (json!({ "topic": "a", "properties": { "response_topic": "#" } }), 400, "wildcard"),
    ] {
        check(broker.request("POST", "publish", Some(&body)).await, code, cause);
    }
}

#[tokio::test]
async fn a_reload_takes_effect_or_says_why_not() {
    let mut broker = Broker::start("node.name = 'edge'").await;
    broker.setup.configure("node.name = 'edge'\nnode.workers = 7\nlimits.max_topic_depth = 2");
    let reloaded = broker.call("POST", "reload").await;
    assert_eq!(reloaded["nodes"], json!([{ "node": "edge", "needs_restart": ["node.workers"] }]));
    let deep = json!({ "topic": "a/b/c" });
    assert_eq!(broker.request("POST", "publish", Some(&deep)).await.0, 400);

    broker.setup.configure("auth.password_file = 'missing'");
    let (code, body) = broker.request("POST", "reload", None).await;
    assert!(code == 409 && body["error"].as_str().unwrap().contains("missing"), "{body}");
    assert_eq!(broker.request("POST", "publish", Some(&deep)).await.0, 400);
}
