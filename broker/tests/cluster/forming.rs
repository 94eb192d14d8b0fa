//! How nodes find each other, and whom they refuse.

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Version};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::assert_all_pairs_deliver;
use crate::harness::{Cluster, Stop, expect_numbers, message, messages, number, persistent};

#[tokio::test]
async fn five_nodes_wait_for_each_other_and_share_the_shards_evenly() {
    let mut cluster = Cluster::prepare(5, "");
    for index in [3, 0, 4, 1] {
        cluster[index].resume().await;
    }
    let missing = format!("waiting for an answer from localhost:{}\n", cluster.address(2).port());
    cluster[0].cluster_where(|it| it.problem.as_deref() == missing.strip_suffix('\n')).await;
    assert_eq!(cluster[0].http_get("/readyz", None).await, (503, missing));
    let mut early = Client::open(&cluster[0].target(), Version::V5).await.unwrap();
    assert_eq!(early.handshake(Connect::new(Version::V5, "early")).await.unwrap().reason, 0x88);

    cluster[2].spawn();
    let status = cluster.settle(5).await;
    assert_eq!(status.tolerated_failures, 1);
    for node in &status.nodes {
        assert!((38..=39).contains(&node.copies) && (12..=13).contains(&node.leads), "{status:?}");
    }
    assert_all_pairs_deliver(&cluster).await;

    let output = cluster[4].setup.keelmq(&["cluster", "status"]).await;
    let table = String::from_utf8(output.stdout).unwrap();
    assert_eq!(table.matches("serving").count(), 5, "{table}");
    assert_eq!(table.matches(" ok\n").count(), 64, "{table}");
    assert!(table.contains("Node failures it can take now: 1.\nn4 is ready."), "{table}");
}

#[tokio::test]
async fn a_node_with_data_grows_into_a_cluster() {
    let mut cluster = Cluster::prepare(3, "");
    // The others have the default, and take this node's number of shards.
    cluster[1].setup.configure("storage.shards = 16");
    cluster[1].resume().await;
    cluster[1].subscribe_and_leave(persistent(Version::V5, "away"), "jobs", 1).await;
    cluster[1].publish(messages("jobs", 1, 0..500).chain([message("state", 1, 7).retain()])).await;
    let will = keelmq_conformance::wire::Will::new("jobs", "000500").qos(1);
    let _device = cluster[1].connect(Connect::new(Version::V5, "device").will(will)).await;
    cluster[1].stop(Stop::Kill).await;

    let config = cluster.config(1);
    cluster[1].setup.configure(&config);
    cluster.nodes.iter_mut().for_each(|node| node.spawn());
    assert_eq!(cluster.settle(3).await.shards.len(), 16);
    cluster[0].restart(Stop::Kill).await;
    cluster.settle(3).await;
    let manifest = std::fs::read_to_string(cluster[2].setup.data_dir().join("manifest.toml"));
    assert!(manifest.unwrap().contains("shards = 16"));
    cluster[2].session_where("away", |session| session.queued == 501).await;
    cluster[1].stop(Stop::Term).await;
    cluster[0].publish(messages("jobs", 1, 501..510)).await;
    expect_numbers(&mut cluster[2].connect(persistent(Version::V5, "away")).await, 0..510).await;
    let mut reader = cluster[0].subscriber(Connect::new(Version::V5, ""), "state", 1).await;
    assert_eq!(number(&reader.receive().await.unwrap()), 7);

    cluster[1].setup.configure("");
    assert!(cluster[1].setup.refusal().await.contains("Restore the [cluster] section"));
    let repair = cluster[1].setup.keelmq(&["repair"]).await;
    assert!(String::from_utf8_lossy(&repair.stderr).contains("differ from the other replicas"));
}

#[tokio::test]
async fn strangers_are_refused_with_the_reason_and_change_nothing() {
    let mut cluster = Cluster::start(3, "storage.shards = 4").await;
    let config = cluster.config(3);
    let address = cluster.address(0);
    let stranger = cluster.add();

    stranger.setup.configure(&config.replace("'n3'", "'n1'"));
    assert!(stranger.setup.refusal().await.contains("is called \"n1\" already"));
    stranger.wipe();
    stranger.setup.configure(&config.replace("shards = 4", "shards = 5"));
    assert!(stranger.setup.refusal().await.contains("the cluster has 4 shards"));
    stranger.wipe();

    stranger.setup.configure("storage.shards = 4");
    stranger.resume().await;
    stranger.publish([message("mine", 1, 1).retain()]).await;
    stranger.stop(Stop::Term).await;
    stranger.setup.configure(&config);
    assert!(stranger.setup.refusal().await.contains("two stores never merge"));
    stranger.setup.configure("storage.shards = 4");
    stranger.resume().await;
    assert_eq!(stranger.status().await.retained, 1, "the refusal has left its data whole");
    stranger.stop(Stop::Term).await;
    stranger.wipe();

    let alone = config.lines().filter(|line| !line.contains("seeds") && !line.contains("expect"));
    stranger.setup.configure(&alone.chain(["cluster.expect = 1"]).collect::<Vec<_>>().join("\n"));
    stranger.spawn();
    stranger.until_ready().await;
    stranger.setup.configure(&config);
    stranger.restart(Stop::Term).await;
    stranger.logged(&["belongs to another cluster"]).await;
    stranger.stop(Stop::Term).await;
    stranger.wipe();

    stranger.setup.write("secret", "another secret that is long enough");
    stranger.resume().await;
    stranger.logged(&["another secret", "cluster.secret_file"]).await;
    assert_eq!(stranger.cluster_where(|_| true).await.cluster, None);
    stranger.stop(Stop::Term).await;

    let mut plain = TcpStream::connect(address).await.unwrap();
    plain.write_all(&[0xFF; 100]).await.unwrap();
    let mut answer = Vec::new();
    _ = plain.read_to_end(&mut answer).await;
    assert!(answer.len() <= 7, "more than a TLS alert: {answer:?}");
    assert_eq!(cluster.settle(3).await.nodes.len(), 3);
}

#[tokio::test]
async fn stopped_nodes_converge_in_any_order() {
    let mut cluster = Cluster::start(3, "storage.shards = 4\ncluster.failure_timeout = '2s'").await;
    cluster[0].subscribe_and_leave(persistent(Version::V5, "away"), "jobs", 2).await;
    let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
    for (round, order) in orders.into_iter().enumerate() {
        cluster[order[0]].publish([message("jobs", 2, round)]).await;
        for index in 0..3 {
            cluster[index].stop(if round == 0 { Stop::Term } else { Stop::Kill }).await;
        }
        cluster[order[0]].resume().await;
        assert_eq!(cluster[order[0]].http_get("/readyz", None).await.0, 503);
        for index in &order[1..] {
            cluster[*index].resume().await;
        }
        cluster.settle(3).await;
    }
    for index in [0, 2] {
        cluster[index].stop(Stop::Kill).await;
    }
    [0, 2].into_iter().for_each(|index| cluster[index].spawn());
    cluster.settle(3).await;
    expect_numbers(&mut cluster[1].connect(persistent(Version::V5, "away")).await, 0..6).await;
    assert_all_pairs_deliver(&cluster).await;
}
