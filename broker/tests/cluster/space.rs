//! Volumes that fill up, on other nodes than the publisher's.

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Publish, Version};

use crate::harness::{
    Broker, Cluster, MIB, Stop, Volume, eventually, expect_numbers, message, padded, persistent,
};

fn job(topic: &str, number: usize) -> Publish {
    padded(message(topic, 1, number), 100_000)
}

/// Gives each node a volume of this many MiB.
async fn start_on(sizes: &[u64], toml: &str) -> (Cluster, Vec<Volume>) {
    let mut cluster = Cluster::prepare(sizes.len(), toml);
    let volumes = Vec::from_iter(sizes.iter().map(|size| Volume::new(size * MIB)));
    for (index, volume) in volumes.iter().enumerate() {
        let config =
            format!("{}\nnode.data_dir = {:?}", cluster.config(index), volume.path("data"));
        cluster[index].setup.configure(&config);
    }
    cluster.nodes.iter_mut().for_each(Broker::spawn);
    (cluster, volumes)
}

/// Returns how many were stored.
async fn publish_until_refused(publisher: &mut Client, topic: &str) -> usize {
    for number in 0..2000 {
        match publisher.try_publish(job(topic, number)).await.unwrap() {
            0 => {}
            0x97 => return number,
            code => panic!("job {number} got {code:#x}"),
        }
    }
    panic!("no volume has filled up");
}

fn assert_no_write_has_failed(cluster: &Cluster) {
    for node in &cluster.nodes {
        let failures = node.lines_with(&["nothing is acknowledged until"]);
        assert!(failures.is_empty(), "{failures:?}");
    }
}

#[tokio::test]
async fn a_publisher_on_a_node_without_a_replica_is_refused_and_every_queue_drains() {
    let (mut cluster, _volumes) = start_on(&[64; 5], "storage.shards = 5").await;
    let status = cluster.settle(5).await;
    let shard = status.shards.iter().find(|it| !it.is_on(0)).unwrap().leader.clone();
    let mut publisher = cluster[0].client("publisher").await;
    // One queue is stopped for its size. Several together run the volumes down to the watermark.
    let mut queues = Vec::new();
    for id in status.names_in("away", |it| !it.is_on(0) && it.leader == shard).take(4) {
        cluster[1].subscribe_and_leave(persistent(Version::V5, &id), &id, 1).await;
        queues.push((publish_until_refused(&mut publisher, &id).await, id));
    }
    assert!(queues[0].0 > 150, "{queues:?}");
    cluster[0].cluster_where(|it| it.shards.iter().all(|it| it.leader.is_some())).await;

    for (stored, id) in &queues {
        expect_numbers(&mut cluster[2].connect(persistent(Version::V5, id)).await, 0..*stored)
            .await;
    }
    eventually("a publish to be taken", async || publisher.publish(job(&queues[0].1, 0)).await)
        .await;
    assert_no_write_has_failed(&cluster);
}

#[tokio::test]
async fn a_node_with_a_smaller_disk_never_fails_a_write_and_comes_back_by_itself() {
    let (mut cluster, _volumes) = start_on(&[512, 512, 64], "storage.shards = 1").await;
    cluster.settle(3).await;
    let worker = || persistent(Version::V5, "worker");
    cluster[0].subscribe_and_leave(worker(), "jobs", 1).await;
    let mut publisher = cluster[0].client("publisher").await;
    let stored = publish_until_refused(&mut publisher, "jobs").await;
    assert!((150..600).contains(&stored), "{stored}");
    assert_no_write_has_failed(&cluster);

    // While it is away, the queue grows to more than it could ever hold.
    cluster[2].stop(Stop::Term).await;
    eventually("a publish to be taken", async || publisher.publish(job("jobs", stored)).await)
        .await;
    publisher.publish_all((stored + 1..800).map(|number| job("jobs", number))).await.unwrap();
    cluster[2].resume().await;
    cluster[2].logged(&["too full for a snapshot"]).await;
    cluster[2].until_unready("have yet to catch up").await;

    expect_numbers(&mut cluster[1].connect(worker()).await, 0..800).await;
    cluster.settle(3).await;
    cluster[0].cluster_where(|it| it.tolerated_failures == 1).await;
    assert_no_write_has_failed(&cluster);
}
