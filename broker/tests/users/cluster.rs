use keelmq_conformance::wire::{Connect, Publish, Version};
use serde_json::json;

use crate::harness::{Cluster, Stop, eventually};
use crate::site::*;

const UNAVAILABLE: u8 = 0x88;

const SMALL: &str = "auth.users = true\nauth.allow_anonymous = true\nstorage.shards = 4";

#[tokio::test]
async fn an_answered_change_holds_on_every_node_and_on_one_that_was_away() {
    let mut cluster = Cluster::start(3, SMALL).await;
    let pump = add_member(&cluster[0], "pump", Some("acme")).await;
    let kept = add_member(&cluster[1], "kept", Some("acme")).await;
    let (mut first, mut second) =
        (cluster[1].connect(pump.login("1")).await, cluster[2].connect(kept.login("2")).await);
    for round in 0..10 {
        let topic = format!("round/{round}");
        put(&cluster[round % 3], "roles/all", json!({"publish": [topic]})).await;
        for client in [&mut first, &mut second] {
            let earlier = Publish::new(format!("round/{}", round.wrapping_sub(1)), "").qos(1);
            assert_eq!(client.try_publish(earlier).await.unwrap(), NOT_AUTHORIZED);
            publish(client, &[&topic]).await;
        }
    }

    cluster[2].stop(Stop::Kill).await;
    for (method, path) in [("DELETE", "users/pump"), ("PUT", "bans/client_id/stolen")] {
        eventually("the change", async || match cluster[0].request(method, path, None).await {
            (200 | 404, _) => Ok(()),
            other => Err(other),
        })
        .await;
    }
    assert_eq!(farewell(&mut first).await.1, "the user has been deleted");
    cluster[2].resume().await;
    for (connect, expected) in [
        (Connect::new(Version::V5, "stolen"), BANNED),
        (pump.login("1"), WRONG_PASSWORD),
        (kept.login("2"), 0),
    ] {
        let first_answer = async || {
            Some(code(&cluster[2], connect.clone()).await).filter(|it| *it != UNAVAILABLE).ok_or(())
        };
        assert_eq!(eventually("the node to serve", first_answer).await, expected);
    }
}

#[tokio::test]
async fn a_tenants_quotas_and_usage_are_those_of_the_whole_cluster() {
    let cluster = Cluster::start(3, SMALL).await;
    put(&cluster[0], "tenants/acme", json!({"max_connections": 2})).await;
    let acme = add_member(&cluster[0], "a", Some("acme")).await;
    let mut one = cluster[0].connect(acme.login("one")).await;
    let mut two = cluster[1].connect(acme.login("two").persistent(60)).await;
    two.subscribe("t", 1).await.unwrap();
    publish(&mut one, &["t"]).await;
    assert_eq!(two.receive().await.unwrap().topic, "t");
    for node in &cluster.nodes {
        assert_eq!(code(node, acme.login("three")).await, QUOTA_EXCEEDED);
    }
    let usage = cluster[2].call("GET", "tenants/acme").await["usage"].clone();
    assert_eq!(
        [&usage["connections"], &usage["sessions"], &usage["messages"], &usage["users"]],
        [2, 1, 1, 1]
    );

    let _moved = cluster[2].connect(acme.login("one")).await;
    assert_eq!(farewell(&mut one).await.0, 0x8E);
    two.disconnect().await.unwrap();
    let enter =
        async || Some(code(&cluster[0], acme.login("three")).await).filter(|it| *it == 0).ok_or(());
    eventually("the place to be free", enter).await;
}
