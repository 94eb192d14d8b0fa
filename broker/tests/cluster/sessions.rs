//! What one node does, done across nodes.

use std::collections::BTreeSet;

use keelmq_conformance::client::Client;
use keelmq_conformance::report::Outcome;
use keelmq_conformance::suite::Suite;
use keelmq_conformance::wire::{Connect, Version, Will};

use crate::harness::{
    Broker, Cluster, PATIENCE, expect_numbers, message, messages, number, persistent,
};

#[tokio::test]
async fn the_conformance_suite_passes_with_its_clients_spread_over_three_nodes() {
    let (cluster, alone) = (Cluster::start(3, "").await, Broker::start("").await);
    let suite = |targets| Suite { strict: true, timeout: PATIENCE / 3, ..Suite::new(targets) };
    let report = suite(cluster.targets()).run().await.unwrap();
    assert_eq!(report.summary.failed, 0, "{report}");
    let alone = suite(vec![alone.target()]).run().await.unwrap();
    assert_eq!(report.with_outcome(Outcome::Passed).count(), alone.summary.passed, "{report}");
}

#[tokio::test]
async fn a_session_follows_its_client_from_node_to_node() {
    let cluster = Cluster::start(3, "").await;
    let will = || Will::new("status", "offline").qos(1).retain();
    let mut watcher =
        cluster[2].subscriber(Connect::new(Version::V5, "watcher"), "status", 1).await;
    let mut old =
        cluster[0].subscriber(persistent(Version::V5, "device").will(will()), "in", 2).await;
    for round in 1..=6 {
        cluster[round % 3].publish([message("in", 2, round)]).await;
        let begun = old.expect_publish().await.unwrap();
        let mut new =
            cluster[round % 3].connect(persistent(Version::V5, "device").will(will())).await;
        assert_eq!(old.expect_closed().await.unwrap().unwrap().code, 0x8E);
        let resent = new.receive().await.unwrap();
        assert_eq!((resent.id, resent.dup, number(&resent)), (begun.id, true, round));

        // The old connection's will is never later than what the new one says.
        new.publish(message("status", 1, round).retain()).await.unwrap();
        assert_eq!(watcher.receive().await.unwrap().text(), "offline");
        assert_eq!(number(&watcher.receive().await.unwrap()), round);
        let mut late = cluster[1].subscriber(Connect::new(Version::V5, ""), "status", 1).await;
        assert_eq!(number(&late.receive().await.unwrap()), round);
        old = new;
    }

    // Of many that connect at once with one clean id, exactly one is left.
    let connect = |index: usize| cluster[index % 3].client("contested");
    let mut rivals = <[Client; 6]>::from(tokio::join!(
        connect(0),
        connect(1),
        connect(2),
        connect(3),
        connect(4),
        connect(5)
    ));
    let mut alive = 0;
    for rival in &mut rivals {
        alive += usize::from(rival.ping().await.is_ok());
    }
    assert_eq!(alive, 1);
}

#[tokio::test]
async fn members_on_all_nodes_share_a_subscription() {
    let cluster = Cluster::start(3, "").await;
    let connects = [
        Connect::new(Version::V5, "a"),
        persistent(Version::V5, "b"),
        Connect::new(Version::V311, "c"),
    ];
    let mut members = Vec::new();
    for (node, connect) in cluster.nodes.iter().zip(connects) {
        members.push(node.subscriber(connect, "$share/g/jobs", 1).await);
    }
    cluster[0].subscribe_and_leave(persistent(Version::V5, "absent"), "$share/g/jobs", 1).await;
    cluster[0].publish(messages("jobs", 1, 0..90)).await;
    let mut seen = BTreeSet::new();
    for member in &mut members {
        seen.extend(member.receive_many(30).await.unwrap().iter().map(number));
    }
    assert_eq!(seen, (0..90).collect());
}

#[tokio::test]
async fn rights_and_quotas_hold_on_every_node() {
    let toml = "auth.password_file = 'passwd'\nauth.acl_file = 'acl'\nauth.allow_anonymous = true\n\
                limits.max_queue_messages = 5\nlimits.queue_overflow = 'reject'";
    let mut cluster = Cluster::prepare(3, toml);
    for node in &mut cluster.nodes {
        assert!(node.setup.passwd(&["ann", "--scram"], "pw").status.success());
        node.setup.write("acl", "topic readwrite #\nuser ann\ntopic read open/#\n");
        node.spawn();
    }
    cluster.settle(3).await;
    let ann = |id| persistent(Version::V5, id).login("ann", "pw");
    cluster[0].subscribe_and_leave(ann("stored"), "#", 1).await;
    let mut live =
        cluster[1].subscriber(Connect::new(Version::V5, "live").login("ann", "pw"), "#", 1).await;

    let mut publisher = cluster[2].client("publisher").await;
    for index in 0..8 {
        publisher.publish(message("secret", 1, index)).await.unwrap();
        let reason = publisher.try_publish(message("open/a", 1, index)).await.unwrap();
        assert_eq!(reason, if index < 5 { 0 } else { 0x97 });
    }
    let session = cluster[1].session_where("stored", |it| it.dropped == 11).await;
    assert_eq!((session.queued, session.dropped_by_cause["not_authorized"]), (5, 8));
    for (node, id) in [(1, "stored"), (2, "live")] {
        let mut other = Client::open(&cluster[node].target(), Version::V5).await.unwrap();
        assert_eq!(other.handshake(Connect::new(Version::V5, id)).await.unwrap().reason, 0x87);
    }
    expect_numbers(&mut cluster[2].connect(ann("stored")).await, 0..5).await;
    expect_numbers(&mut live, 0..5).await;
    cluster[0].session_where("stored", |it| it.queued == 0).await;
    cluster[0].expect_no_more(&mut live, "open/a", 1).await;
}
