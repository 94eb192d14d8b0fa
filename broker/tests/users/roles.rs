use keelmq_conformance::client::Client;
use keelmq_conformance::wire::Publish;
use serde_json::json;

use crate::harness::{Broker, Stop, escape};
use crate::site::*;

async fn may_publish(client: &mut Client, topic: &str) -> bool {
    client.try_publish(Publish::new(topic, "x").qos(1)).await.unwrap() != NOT_AUTHORIZED
}

#[tokio::test]
async fn a_user_with_no_role_may_do_nothing() {
    let broker = Broker::start(USERS).await;
    let (root, nobody) =
        (add_member(&broker, "root", None).await, add_user(&broker, "nobody", json!({})).await);
    let mut client = broker.connect(nobody.login("n")).await;
    assert!(!may_publish(&mut client, "a").await);
    client.subscribe("#", 1).await.unwrap();
    let mut root = broker.connect(root.login("r")).await;
    publish(&mut root, &["a"]).await;
    // The publisher may have its PUBACK before the subscriber's worker has judged the message.
    broker.status_where(|it| it.dropped_by_cause.get("not_authorized") == Some(&2)).await;

    send(&broker, "PATCH", "users/nobody", json!({"roles": ["all"]})).await;
    publish(&mut root, &["last"]).await;
    assert_eq!(topics_before(&mut client, "last").await, [""; 0]);
    assert!(may_publish(&mut client, "a").await);
}

#[tokio::test]
async fn the_check_names_the_rule_that_a_connection_obeys() {
    let broker = Broker::start(USERS).await;
    let device =
        json!({"publish": ["data/%c/#", "%c/own", "by/%u", "open"], "subscribe": ["cmd/%c"]});
    put(&broker, "roles/device", device).await;
    put(&broker, "roles/careful", json!({"deny": ["data/+/secret"]})).await;
    let pump =
        add_user(&broker, "pump", json!({"roles": ["device", "careful"], "tenant": "acme"})).await;
    for (client_id, topic, rule, is_allowed) in [
        ("p7", "data/p7/temp", Some("data/%c/#"), true),
        ("p7", "data/p8/temp", None, false),
        ("p7", "data/p7/secret", Some("data/+/secret"), false),
        ("p7", "by/pump", Some("by/%u"), true),
        ("p7", "cmd/p7", None, false),
        ("p7", "$tenant/acme/open", None, false),
        // No choice of client id widens a pattern.
        ("p7/x", "data/p7/x/temp", None, false),
        ("+", "data/p7/temp", None, false),
        ("$x", "$x/own", None, false),
        ("+", "open", Some("open"), true),
    ] {
        let mut client = broker.connect(pump.login(client_id)).await;
        assert_eq!(may_publish(&mut client, topic).await, is_allowed, "{client_id} {topic}");
        let query = format!(
            "user=pump&action=publish&topic={}&client_id={}",
            escape(topic),
            escape(client_id)
        );
        let decision = broker.call("GET", &format!("rights?{query}")).await;
        assert_eq!(
            (&decision["allowed"], &decision["rule"]),
            (&json!(is_allowed), &json!(rule)),
            "{decision}"
        );
    }
    let decision = broker.call("GET", "rights?user=pump&action=subscribe&topic=cmd/%23").await;
    assert_eq!((&decision["allowed"], &decision["role"]), (&json!(true), &json!("device")));
    assert_eq!(broker.request("GET", "rights?user=typo&action=publish&topic=a", None).await.0, 404);
}

#[tokio::test]
async fn a_change_to_a_role_holds_at_once_for_open_connections() {
    let broker = Broker::start(USERS).await;
    put(&broker, "roles/device", json!({"publish": ["a"], "subscribe": ["a", "b"]})).await;
    let (root, pump) = (
        add_member(&broker, "root", None).await,
        add_user(&broker, "pump", json!({"roles": ["device"]})).await,
    );
    let (mut root, mut client) = (
        broker.connect(root.login("r")).await,
        broker.connect(pump.login("p").persistent(60)).await,
    );
    assert!(may_publish(&mut client, "a").await);
    client.subscribe("#", 1).await.unwrap();

    put(&broker, "roles/device", json!({"publish": ["b"], "subscribe": ["b", "last"]})).await;
    assert!(!may_publish(&mut client, "a").await);
    publish(&mut root, &["a", "b", "last"]).await;
    assert_eq!(topics_before(&mut client, "last").await, ["b"]);

    broker.call("DELETE", "roles/device").await;
    assert!(!may_publish(&mut client, "b").await);
}

#[tokio::test]
async fn an_offline_session_queues_by_its_users_present_roles() {
    let mut broker = Broker::start(USERS).await;
    put(&broker, "roles/v1", json!({"subscribe": ["both", "old"]})).await;
    put(&broker, "roles/v2", json!({"subscribe": ["both", "new", "last"]})).await;
    let (root, pump) = (
        add_member(&broker, "root", None).await,
        add_user(&broker, "pump", json!({"roles": ["v1"]})).await,
    );
    let mut client = broker.connect(pump.login("p").persistent(3600)).await;
    client.subscribe("#", 1).await.unwrap();
    client.disconnect().await.unwrap();

    send(&broker, "PATCH", "users/pump", json!({"roles": ["v2"], "disabled": true})).await;
    broker.call("DELETE", "roles/v1").await;
    broker.restart(Stop::Term).await;
    publish(&mut broker.connect(root.login("r")).await, &["both", "old", "new", "last"]).await;
    assert_eq!(broker.session("p").await.unwrap().queued, 3);

    send(&broker, "PATCH", "users/pump", json!({"disabled": false})).await;
    let mut client = broker.connect(pump.login("p").persistent(3600)).await;
    assert_eq!(topics_before(&mut client, "last").await, ["both", "new"]);
}

#[tokio::test]
async fn a_new_password_costs_a_session_none_of_its_messages() {
    let broker = Broker::start(USERS).await;
    let (root, pump) =
        (add_member(&broker, "root", None).await, add_member(&broker, "pump", None).await);
    let mut client = broker.connect(pump.login("p").persistent(3600)).await;
    client.subscribe("#", 1).await.unwrap();
    let mut root = broker.connect(root.login("r")).await;
    publish(&mut root, &["unacknowledged"]).await;
    let pump = add_member(&broker, "pump", None).await;
    publish(&mut root, &["later", "last"]).await;
    let mut client = broker.connect(pump.login("p").persistent(3600)).await;
    assert_eq!(topics_before(&mut client, "last").await, ["unacknowledged", "later"]);
}
