//! Connects and disconnects under `$SYS/events`.

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Version};
use serde_json::{Value, json};

use crate::harness::{Broker, persistent};

pub async fn next_event(watcher: &mut Client, kind: &str) -> Value {
    let message = watcher.receive().await.unwrap();
    assert_eq!((message.qos, message.retain), (0, false));
    assert_eq!(message.topic, format!("$SYS/events/{kind}"), "{}", message.text());
    serde_json::from_slice(&message.payload).unwrap()
}

#[tokio::test]
async fn each_connection_is_reported_with_the_reason_for_its_end() {
    const ID: &str = "a/+/\"#";
    let broker = Broker::start("node.name = 'edge'").await;
    let mut watcher =
        broker.subscriber(persistent(Version::V5, "watcher"), "$SYS/events/#", 1).await;
    let reasons = [
        ("client_disconnect", json!(null)),
        ("connection_lost", json!(null)),
        ("administrative_action", json!(0x98)),
        ("keep_alive_timeout", json!(0x8D)),
        ("session_taken_over", json!(0x8E)),
    ];
    for (reason, code) in reasons {
        let keep_alive = if reason == "keep_alive_timeout" { 1 } else { 600 };
        let client = broker.connect(Connect::new(Version::V311, ID).keep_alive(keep_alive)).await;
        let came = next_event(&mut watcher, "connected").await;
        assert_eq!([&came["client_id"], &came["node"], &came["protocol"]], [ID, "edge", "3.1.1"]);
        match reason {
            "client_disconnect" => client.disconnect().await.unwrap(),
            "connection_lost" => client.hang_up().await.unwrap(),
            "administrative_action" => _ = broker.call("DELETE", "connections/a/+/%22%23").await,
            "session_taken_over" => _ = broker.client(ID).await,
            _ => std::mem::forget(client),
        }
        let gone = next_event(&mut watcher, "disconnected").await;
        assert_eq!((&gone["reason"], &gone["code"]), (&json!(reason), &code));
        assert_eq!(gone["address"], came["address"]);
    }
    assert_eq!(next_event(&mut watcher, "connected").await["protocol"], "5");
    assert_eq!(broker.status().await.queued, 0);
}

#[tokio::test]
async fn the_members_of_a_shared_subscription_take_turns_at_events() {
    let broker = Broker::start("").await;
    let mut members = [broker.client("first").await, broker.client("second").await];
    for member in &mut members {
        member.subscribe("$share/g/$SYS/events/connected", 0).await.unwrap();
    }
    let _clients = [broker.client("a").await, broker.client("b").await];
    for member in &mut members {
        next_event(member, "connected").await;
    }
}
