//! Backups of a broker that is busy.

use std::cell::Cell;
use std::path::PathBuf;

use keelmq_conformance::wire::{Connect, Version};

use crate::harness::{
    Broker, Cluster, MIB, Setup, eventually, expect_numbers, message, messages, number, persistent,
};
use crate::{ARCHIVE, Paused, back_up, fill, restored, run};

const READERS: usize = 6;

/// Publishers at QoS 1 and 2. Each has its own topic, and its own readers on several shards.
#[derive(Default)]
struct Traffic {
    acknowledged: [Cell<usize>; 4],
    is_over: Cell<bool>,
}

fn qos(writer: usize) -> u8 {
    [1, 2, 2, 2][writer]
}

fn topic(writer: usize) -> String {
    format!("load/{writer}")
}

fn writer_session(writer: usize) -> Connect {
    persistent(Version::V5, &format!("writer-{writer}"))
}

fn reader_session(writer: usize, reader: usize) -> Connect {
    persistent(Version::V5, &format!("reader-{writer}-{reader}"))
}

impl Traffic {
    /// Returns the backup, and how much of each writer was acknowledged before it began.
    async fn back_up(nodes: &[Broker]) -> (PathBuf, [usize; 4]) {
        for (writer, reader) in crate::harness::pairs(0..4, 0..READERS) {
            nodes[0].subscribe_and_leave(reader_session(writer, reader), &topic(writer), 2).await;
        }
        let traffic = Self::default();
        let write = |writer: usize| traffic.write(&nodes[writer % nodes.len()], writer);
        let take = async {
            let counts = || traffic.acknowledged.each_ref().map(Cell::get);
            let flowing = async || Some(counts()).filter(|it| it.iter().all(|n| *n >= 100));
            let before = eventually("traffic", async || flowing().await.ok_or(counts())).await;
            let folder = back_up(&nodes[0]).await;
            traffic.is_over.set(true);
            (folder, before)
        };
        tokio::join!(take, write(0), write(1), write(2), write(3)).0
    }

    async fn write(&self, node: &Broker, writer: usize) {
        let (mut client, count) =
            (node.connect(writer_session(writer)).await, &self.acknowledged[writer]);
        while !self.is_over.get() {
            let numbers = count.get()..count.get() + 20;
            client.publish_all(messages(&topic(writer), qos(writer), numbers)).await.unwrap();
            count.set(count.get() + 20);
        }
    }

    /// Each reader has an unbroken run from the first message on, at QoS 2 the same for all. And
    /// what the writers publish next comes through their outboxes.
    async fn check(broker: &Broker, acknowledged: [usize; 4]) {
        for (writer, acknowledged) in acknowledged.into_iter().enumerate() {
            let last = message(&topic(writer), qos(writer), usize::MAX);
            broker.connect(writer_session(writer)).await.publish(last).await.unwrap();
            let mut counts = Vec::new();
            for reader in 0..READERS {
                let session = reader_session(writer, reader);
                let count = broker.session(&session.client_id).await.unwrap().queued as usize;
                let mut expected = (0..count - 1).chain([usize::MAX]);
                let check = |found| assert_eq!(Some(number(&found)), expected.next());
                broker.connect(session).await.receive_each(count, check).await.unwrap();
                counts.push(count - 1);
            }
            assert!(counts.iter().all(|count| *count >= acknowledged), "{counts:?}");
            assert!(qos(writer) == 1 || counts == [counts[0]; READERS], "{counts:?}");
        }
    }
}

#[tokio::test]
async fn a_backup_under_load_has_all_that_was_acknowledged_once_and_in_order() {
    let nodes = [Broker::start("").await];
    let (folder, acknowledged) = Traffic::back_up(&nodes).await;
    Traffic::check(&restored(&folder).await, acknowledged).await;
}

/// With one copy of each shard, the node that is asked holds only a third of them.
#[tokio::test]
async fn the_backup_of_a_busy_cluster_runs_alone_or_founds_a_new_cluster() {
    let mut cluster = Cluster::start(3, "cluster.replicas = 1").await;
    let (folder, acknowledged) = Traffic::back_up(&cluster.nodes).await;
    for node in &mut cluster.nodes {
        node.stop(crate::harness::Stop::Kill).await;
    }
    Traffic::check(&restored(&folder).await, acknowledged).await;

    let mut new = Cluster::prepare(3, "");
    assert!(run(&new[1].setup, "restore", &folder).await.unwrap().contains("new cluster"));
    new.nodes.iter_mut().for_each(Broker::spawn);
    new.settle(3).await;
    Traffic::check(&new[2], acknowledged).await;
}

#[tokio::test]
async fn traffic_flows_past_a_stalled_backup_which_keeps_its_moment_and_takes_no_memory() {
    let broker = Broker::start("").await;
    fill(&broker, 3000).await;
    let peak = broker.peak_rss_bytes();
    let paused = Paused::begin(&broker, &broker.token()).unwrap();
    let whole = back_up(&broker).await;
    assert!(whole.join(ARCHIVE).metadata().unwrap().len() > 300_000_000);
    assert!(broker.peak_rss_bytes() < peak + 64 * MIB, "it was {peak}");

    broker.publish(messages("bulk", 2, 3000..3100)).await;
    expect_numbers(&mut broker.connect(persistent(Version::V5, "away")).await, 0..3100).await;
    let (folder, setup) = (broker.setup.path("slow"), Setup::new(""));
    paused.finish(&folder).unwrap();
    eventually("the space to be freed", async || match broker.disk_bytes() {
        bytes if bytes < 100 * MIB => Ok(()),
        bytes => Err(bytes),
    })
    .await;

    run(&setup, "restore", &folder).await.unwrap();
    let copy = setup.start().await;
    let mut away = copy.connect(persistent(Version::V5, "away")).await;
    expect_numbers(&mut away, 0..3000).await;
    copy.expect_no_more(&mut away, "bulk", 1).await;
}
