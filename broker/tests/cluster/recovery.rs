//! A majority that is lost for good.

use keelmq_conformance::wire::{Connect, Version};

use crate::assert_all_pairs_deliver;
use crate::harness::{Broker, Cluster, Stop, expect_numbers, message, messages, persistent};

async fn recover(node: &Broker, args: &[&str]) -> (bool, String) {
    let output = node.setup.keelmq(&[&["cluster", "recover"], args].concat()).await;
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Starts the first node with the others empty.
async fn found_anew(cluster: &mut Cluster) {
    cluster.nodes[1..].iter().for_each(Broker::wipe);
    cluster.nodes.iter_mut().for_each(Broker::spawn);
    cluster.settle(3).await;
    assert_all_pairs_deliver(cluster).await;
}

#[tokio::test]
async fn the_last_node_founds_a_new_cluster_with_what_it_has() {
    let mut cluster = Cluster::start(3, "storage.shards = 4").await;
    let connect = || persistent(Version::V5, "worker");
    let _worker = cluster[1].subscriber(connect(), "jobs", 2).await;
    cluster[0].publish(messages("jobs", 1, 0..50)).await;
    assert!(recover(&cluster[0], &["--yes"]).await.1.contains("in use"));
    // The last to stop has taken over every shard, so it has all entries.
    for index in [2, 1, 0] {
        cluster[index].stop(Stop::Term).await;
    }

    let (is_done, told) = recover(&cluster[0], &[]).await;
    assert!(
        !is_done && told.contains("4 of 4 shards may lack") && told.contains("--yes"),
        "{told}"
    );
    assert!(recover(&cluster[0], &["--yes"]).await.0);
    found_anew(&mut cluster).await;
    expect_numbers(&mut cluster[2].connect(connect()).await, 0..50).await;
}

#[tokio::test]
async fn survivors_pool_their_shards_and_the_rest_start_empty() {
    let mut cluster = Cluster::start(3, "storage.shards = 6\ncluster.replicas = 1").await;
    let writer = |index| persistent(Version::V5, &format!("writer-{index}"));
    let publish_from_every_shard = async |cluster: &Cluster| {
        for index in 0..40 {
            let update = message(&format!("r/{index}"), 2, index).retain();
            cluster[0].connect(writer(index)).await.publish(update).await.unwrap();
        }
    };
    publish_from_every_shard(&cluster).await;
    for index in 0..3 {
        cluster[index].stop(Stop::Kill).await;
    }

    let other = cluster[1].setup.data_dir();
    let (is_done, told) = recover(&cluster[0], &["--with", other.to_str().unwrap(), "--yes"]).await;
    assert!(
        is_done
            && told.contains("4 of 6 shards have all")
            && told.contains("2 of 6 shards have no replica"),
        "{told}"
    );
    found_anew(&mut cluster).await;
    assert!((15..40).contains(&cluster[0].status().await.retained));

    // The outboxes that start empty must not be taken to repeat themselves.
    let mut reader = cluster[1].connect(Connect::new(Version::V5, "reader").persistent(60)).await;
    reader.subscribe("r/#", 0x22).await.unwrap();
    publish_from_every_shard(&cluster).await;
    expect_numbers(&mut reader, 0..40).await;
    assert_eq!(cluster[0].status().await.retained, 40);
}
