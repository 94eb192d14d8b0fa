//! Listing sessions, and ending them or their connections.

use keelmq_conformance::wire::{Connect, Version, Will};
use serde_json::json;

use crate::column;
use crate::harness::{Broker, Stop, escape, message, messages, persistent};

#[tokio::test]
async fn pages_of_any_size_hold_each_session_once_in_order() {
    let broker = Broker::start("node.workers = 2").await;
    let (ids, mut clean) = (Vec::from_iter((0..60).map(|n| format!("Dev-{n:02}"))), Vec::new());
    for (index, id) in ids.iter().enumerate() {
        match index % 3 {
            0 => clean.push(broker.client(id).await),
            1 => clean.push(broker.connect(persistent(Version::V5, id)).await),
            _ => broker.connect(persistent(Version::V311, id)).await.disconnect().await.unwrap(),
        }
    }
    for limit in [1, 7, 59, 60, 1000] {
        let all = broker.all_pages(&format!("sessions?limit={limit}"), "sessions").await;
        assert_eq!(column(&all, "client_id"), json!(ids), "with limit {limit}");
        let states = all.iter().map(|it| (it["persistent"] == true, it["connected"] == true));
        assert!(states.eq((0..60).map(|index| (index % 3 > 0, index % 3 < 2))));
    }
    assert!(broker.call("GET", "sessions?limit=60").await["next"].is_null());
    let found = broker.all_pages("sessions?limit=3&search=dEV-4", "sessions").await;
    assert_eq!(column(&found, "client_id"), json!(ids[40..50]));
}

#[tokio::test]
async fn a_search_and_a_sort_reach_past_a_shard_s_first_stretch() {
    let broker = Broker::start("storage.shards = 1").await;
    // A long id counts for more, so that few sessions make several stretches.
    let id = |n: usize| format!("{n:02}{}-{n:02}", "x".repeat(30_000));
    for n in 0..20 {
        broker.subscribe_and_leave(persistent(Version::V5, &id(n)), &format!("t/{n}"), 1).await;
    }
    broker.publish(messages("t/18", 1, 0..2).chain(messages("t/9", 1, 0..1))).await;
    for (query, wanted) in [("search=-19", vec![19]), ("sort=queued&behind=true", vec![18, 9])] {
        let found = broker.all_pages(&format!("sessions?{query}"), "sessions").await;
        assert!(column(&found, "client_id") == json!(Vec::from_iter(wanted.into_iter().map(id))));
    }
}

#[tokio::test]
async fn a_page_may_end_on_a_name_that_no_url_can_hold() {
    let broker = Broker::start("").await;
    let names = ["a", "b", "c"].map(|end| "\"".repeat(65_534) + end);
    for name in &names {
        let mut client = broker.connect(persistent(Version::V5, name)).await;
        client.publish(message(name, 1, 0).retain()).await.unwrap();
    }
    for (list, items, field) in
        [("sessions", "sessions", "client_id"), ("retained", "messages", "topic")]
    {
        let all = broker.all_pages(&format!("{list}?limit=1"), items).await;
        assert!(column(&all, field) == json!(names), "{list}");
    }
}

#[tokio::test]
async fn sessions_are_sorted_by_how_far_and_how_long_they_are_behind() {
    let broker = Broker::start("limits.max_queue_messages = 5").await;
    for (id, count) in [("c", 1), ("a", 3), ("idle", 0), ("d", 9), ("b", 3)] {
        broker.subscribe_and_leave(persistent(Version::V5, id), id, 1).await;
        broker.publish(messages(id, 1, 0..count)).await;
        broker.session_where(id, |it| it.oldest_age_seconds.is_none_or(|age| age > 0.01)).await;
    }
    let _stuck = broker.subscriber(Connect::new(Version::V5, "clean"), "live", 1).await;
    broker.publish(messages("live", 1, 0..4)).await;
    for (query, wanted) in [
        ("sort=queued", json!(["d", "clean", "a", "b", "c", "idle"])),
        ("sort=oldest_age", json!(["c", "a", "d", "b", "clean", "idle"])),
        ("sort=dropped", json!(["d", "a", "b", "c", "clean", "idle"])),
        ("behind=true", json!(["a", "b", "c", "clean", "d"])),
    ] {
        let all = broker.all_pages(&format!("sessions?limit=2&{query}"), "sessions").await;
        assert_eq!(column(&all, "client_id"), wanted, "{query}");
    }
}

#[tokio::test]
async fn a_session_shows_its_connection_and_its_subscriptions() {
    let broker = Broker::start("node.name = 'edge'").await;
    for connect in [Connect::new(Version::V311, "id"), persistent(Version::V311, "id")] {
        let mut client = broker.subscriber(connect, "b/#", 2).await;
        client.subscribe("$share/g/a", 0).await.unwrap();
        let session = broker.call("GET", "sessions/id").await;
        let filters = session["filters"].as_array().unwrap();
        assert_eq!(column(filters, "filter"), json!(["$share/g/a", "b/#"]));
        assert_eq!(column(filters, "qos"), json!([0, 2]));
        let connection = &session["connection"];
        assert_eq!([&connection["node"], &connection["protocol"]], ["edge", "3.1.1"]);
        assert!(connection["address"].as_str().unwrap().starts_with("127.0.0.1:"));
    }
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "a", 1).await;
    let away = broker.call("GET", "sessions/away").await;
    let [gone, left] =
        ["offline_seconds", "expires_in_seconds"].map(|it| away[it].as_f64().unwrap());
    assert!(away["connection"].is_null() && (gone + left - 86_400.0).abs() < 0.01, "{away}");
}

#[tokio::test]
async fn any_client_id_can_be_named() {
    let broker = Broker::start("").await;
    for id in ["a/b", "a/b/", "/", "a/queue", "-", "%2F ?#+温", ".."] {
        let _client = broker.subscriber(persistent(Version::V5, id), "jobs", 1).await;
        let name = if id == ".." { "-?client_id=..".into() } else { escape(id) };
        assert_eq!(broker.call("GET", &format!("sessions/{name}")).await["client_id"], id);
        for what in ["backlog", "connections", "sessions"] {
            broker.call("DELETE", &format!("{what}/{name}")).await;
        }
        assert_eq!(broker.status().await.sessions, 0, "{id}");
    }
    let _client = broker.client("not/escaped").await;
    assert_eq!(broker.call("GET", "sessions/not/escaped").await["client_id"], "not/escaped");
}

#[tokio::test]
async fn a_disconnect_says_why_publishes_the_will_and_keeps_the_session() {
    let broker = Broker::start("").await;
    let mut heir = broker.subscriber(Connect::new(Version::V5, "heir"), "wills", 1).await;
    let connect = persistent(Version::V5, "device").will(Will::new("wills", "gone"));
    let mut device = broker.subscriber(connect, "jobs", 1).await;
    broker.call("DELETE", "connections/device").await;
    let session = broker.session("device").await.unwrap();
    assert_eq!((session.connected, session.subscriptions), (false, 1));
    assert_eq!(device.expect_closed().await.unwrap().unwrap().code, 0x98);
    assert_eq!(heir.receive().await.unwrap().payload, b"gone");
    assert_eq!(broker.request("DELETE", "connections/device", None).await.0, 404);
    broker.logged(&["admin request", "DELETE", "/api/v1/connections/device", "200"]).await;
}

#[tokio::test]
async fn a_deleted_session_stays_gone_and_its_queue_is_counted() {
    let mut broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V311, "away"), "jobs", 1).await;
    let mut here = broker.subscriber(persistent(Version::V5, "here"), "jobs", 1).await;
    let mut clean = broker.client("clean").await;
    broker.publish(messages("jobs", 1, 0..3)).await;
    for id in ["away", "here", "clean"] {
        broker.call("DELETE", &format!("sessions/{id}")).await;
        assert!(broker.session(id).await.is_none());
    }
    here.until_closed().await.unwrap();
    clean.until_closed().await.unwrap();
    broker.restart(Stop::Kill).await;
    let status = broker.status().await;
    assert_eq!((status.sessions, status.subscriptions, status.queued), (0, 0, 0));
    assert_eq!(status.dropped_by_cause["session_ended"], 6);
}
