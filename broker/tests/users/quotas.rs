use std::time::{Duration, Instant};

use keelmq_conformance::wire::{Connect, Publish, Will};
use serde_json::json;

use crate::harness::{Broker, Stop, eventually};
use crate::site::*;

async fn until_let_in(broker: &Broker, connect: Connect) {
    let enter = async || {
        Some(code(broker, connect.clone()).await).filter(|it| *it != 0).map_or(Ok(()), Err)
    };
    eventually("a place", enter).await;
}

#[tokio::test]
async fn a_tenant_has_no_more_connections_than_its_quota() {
    let broker = Broker::start(USERS).await;
    put(&broker, "tenants/acme", json!({"max_connections": 2})).await;
    let (acme, zeta) = (
        add_member(&broker, "a", Some("acme")).await,
        add_member(&broker, "z", Some("zeta")).await,
    );
    let target = broker.target();
    let racing = (0..10).map(|number| knock(&target, acme.login(&number.to_string())));
    let clients = futures_util::future::join_all(racing).await;
    let winners = Vec::from_iter((0..10).filter(|number| clients[*number].connack.reason == 0));
    assert_eq!(winners.len(), 2);
    assert_eq!(code(&broker, acme.login("third")).await, QUOTA_EXCEEDED);
    assert_eq!(code(&broker, zeta.login("third")).await, 0);
    let replacement = broker.connect(acme.login(&winners[0].to_string())).await;
    assert_eq!(broker.call("GET", "tenants/acme").await["usage"]["connections"], 2);

    replacement.disconnect().await.unwrap();
    until_let_in(&broker, acme.login("third")).await;
}

#[tokio::test]
async fn a_tenant_has_no_more_sessions_than_its_quota() {
    let mut broker = Broker::start(USERS).await;
    put(&broker, "tenants/acme", json!({"max_sessions": 2})).await;
    let acme = add_member(&broker, "a", Some("acme")).await;
    for id in ["one", "two"] {
        broker.connect(acme.login(id).persistent(3600)).await;
    }
    for _ in 0..2 {
        assert_eq!(code(&broker, acme.login("three").persistent(3600)).await, QUOTA_EXCEEDED);
        assert_eq!(code(&broker, acme.login("one").persistent(3600)).await, 0);
        assert_eq!(code(&broker, acme.login("clean")).await, 0);
        broker.restart(Stop::Kill).await;
    }
    broker.call("DELETE", "sessions/$tenant/acme/two").await;
    until_let_in(&broker, acme.login("three").persistent(3600)).await;
}

#[tokio::test]
async fn a_tenant_that_has_stored_its_quota_is_refused_and_loses_nothing() {
    let mut broker = Broker::start(USERS).await;
    put(&broker, "tenants/acme", json!({"max_stored_bytes": 10_000})).await;
    let (acme, zeta) = (
        add_member(&broker, "a", Some("acme")).await,
        add_member(&broker, "z", Some("zeta")).await,
    );
    let mut away = broker.connect(acme.login("away").persistent(3600)).await;
    away.subscribe("queued", 1).await.unwrap();
    away.disconnect().await.unwrap();
    let message = |topic: &str| Publish::new(topic, vec![b'x'; 3000]).qos(1);
    let stored = || [message("queued"), message("kept").retain(), message("$delayed/3600/later")];
    broker.connect(acme.login("p")).await.publish_all(stored()).await.unwrap();

    for _ in 0..2 {
        let mut client = broker.connect(acme.login("p")).await;
        for more in stored() {
            assert_eq!(client.try_publish(more).await.unwrap(), QUOTA_EXCEEDED);
        }
        client.publish(message("unstored")).await.unwrap();
        let usage = broker.call("GET", "tenants/acme").await["usage"].clone();
        assert!((9000..9100).contains(&usage["stored_bytes"].as_u64().unwrap()), "{usage}");
        assert_eq!(
            broker.metric("tenant_stored_bytes{tenant=\"acme\"}").await,
            usage["stored_bytes"]
        );
        broker.restart(Stop::Term).await;
    }
    broker.connect(zeta.login("p")).await.publish_all(stored()).await.unwrap();

    let mut away = broker.connect(acme.login("away").persistent(3600)).await;
    assert_eq!(away.receive().await.unwrap().topic, "queued");
    eventually("room", async || match away.try_publish(message("kept2").retain()).await.unwrap() {
        QUOTA_EXCEEDED => Err(()),
        _ => Ok(()),
    })
    .await;
    put(&broker, "tenants/acme", json!({})).await;
    away.publish(message("kept3").retain()).await.unwrap();
}

#[tokio::test]
async fn wills_take_a_tenant_only_so_far_beyond_its_quota() {
    let broker = Broker::start(USERS).await;
    put(&broker, "tenants/acme", json!({"max_stored_bytes": 10_000})).await;
    let acme = add_member(&broker, "a", Some("acme")).await;
    let mut count = 0;
    eventually("a refusal", async || {
        count += 1;
        let will = Will::new(format!("will/{count}"), vec![0; 60_000]).retain();
        let connect = Connect { will: Some(will), ..acme.login(&count.to_string()) };
        let reason = knock(&broker.target(), connect).await.connack.reason;
        if reason == QUOTA_EXCEEDED { Ok(()) } else { Err(reason) }
    })
    .await;
    assert!(count > 17, "{count}");
    assert_eq!(code(&broker, acme.login("without")).await, 0);
}

/// The rate is only a bound from above, which no busy machine can break.
#[tokio::test]
async fn all_clients_of_a_tenant_share_its_message_rate() {
    let broker = Broker::start(USERS).await;
    put(&broker, "tenants/acme", json!({"max_message_rate": 100})).await;
    let acme = add_member(&broker, "a", Some("acme")).await;
    let (mut one, mut two) =
        (broker.connect(acme.login("1")).await, broker.connect(acme.login("2")).await);
    let (started, hundred) = (Instant::now(), || (0..100).map(|_| Publish::new("t", "").qos(1)));
    let (first, second) = tokio::join!(one.publish_all(hundred()), two.publish_all(hundred()));
    first.and(second).unwrap();
    assert!(started.elapsed() > Duration::from_millis(900));
    assert_eq!(broker.metric("tenant_messages_total{tenant=\"acme\"}").await, 200);
    assert_eq!(broker.metric("tenant_connections{tenant=\"acme\"}").await, 2);
}
