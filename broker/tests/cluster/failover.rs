//! Nodes that die, hang or lose their disk.

use keelmq_conformance::durability;
use keelmq_conformance::wire::{Connect, Publish, Version, Will};

use rustix::process::Signal;

use crate::harness::{Cluster, Stop, expect_numbers, message, messages, padded, persistent};
use crate::{assert_all_pairs_deliver, expect_each_number, load};

#[tokio::test]
async fn kills_pauses_and_restarts_lose_reorder_and_repeat_nothing() {
    let mut cluster = Cluster::start(3, "").await;
    let targets = cluster.targets();
    let fault = async |round: usize| {
        let (victim, witness) = (round % 3, (round + 1) % 3);
        if round % 2 == 1 {
            cluster[victim].restart(if round == 3 { Stop::Term } else { Stop::Kill }).await;
        } else {
            cluster[victim].signal(Signal::STOP);
            cluster[witness]
                .cluster_where(|it| it.nodes[victim].state != "serving" && it.problem.is_none())
                .await;
            cluster[victim].signal(Signal::CONT);
        }
        cluster.settle(3).await;
        Ok(())
    };
    let report = durability::run(&targets, &load(5), fault).await.unwrap();
    assert!(report.verdict.passed() && report.broken_connections >= 3, "{report}");
}

#[tokio::test]
async fn a_node_that_dies_for_good_has_its_wills_fired_and_is_replaced() {
    let mut cluster = Cluster::start(4, "storage.shards = 4\ncluster.replace_after = '6s'").await;
    let mut watcher = cluster[0].subscriber(persistent(Version::V5, "watcher"), "gone", 1).await;
    let will = |id: usize| Will::new("gone", id.to_string()).qos(1);
    let mut devices = Vec::new();
    for id in 0..8 {
        let connect = persistent(Version::V5, &format!("device-{id}")).will(will(id));
        devices.push(cluster[3].subscriber(connect, "orders", 1).await);
    }
    cluster[3].stop(Stop::Kill).await;
    cluster[1].publish(messages("orders", 1, 0..10)).await;
    expect_each_number(&mut watcher, 8).await;
    expect_numbers(&mut cluster[2].connect(persistent(Version::V5, "device-0")).await, 0..10).await;
    cluster[1].expect_no_more(&mut watcher, "gone", 1).await;

    cluster[0].cluster_where(|it| it.nodes[3].state == "replaced" && it.nodes[3].copies == 0).await;
    cluster[0].cluster_where(|status| status.tolerated_failures == 1).await;
    assert!(cluster[0].setup.keelmq(&["cluster", "remove", "n3"]).await.status.success());
    cluster[3].resume().await;
    cluster[3].logged(&["has left the cluster"]).await;
    cluster[3].stop(Stop::Term).await;
    cluster[0].stop(Stop::Kill).await;
    cluster.settle(2).await;
    expect_numbers(&mut cluster[1].connect(persistent(Version::V5, "device-1")).await, 0..10).await;
}

#[tokio::test]
async fn a_node_that_is_far_behind_or_has_lost_its_disk_is_sent_a_snapshot() {
    let mut cluster = Cluster::start(3, "storage.shards = 1").await;
    cluster[0].subscribe_and_leave(persistent(Version::V5, "away"), "jobs", 1).await;
    cluster[2].stop(Stop::Term).await;
    cluster[0].publish(messages("jobs", 1, 0..500).map(|job| padded(job, 10_000))).await;
    // More than the 256 MiB of journal for which a log is kept.
    let update = Publish { retain: true, ..padded(message("filler", 1, 0), 1 << 20) };
    cluster[0].publish(std::iter::repeat_n(update, 300)).await;
    cluster[2].spawn();
    cluster[2].logged(&["received a snapshot"]).await;
    cluster.settle(3).await;

    for index in [0, 1] {
        cluster[2].cluster_where(|status| status.tolerated_failures == 1).await;
        cluster[index].stop(Stop::Kill).await;
        cluster[index].wipe();
        cluster[index].spawn();
        cluster.settle(3).await;
        cluster[2].cluster_where(|status| status.nodes.len() == 3).await;
    }
    expect_numbers(&mut cluster[0].connect(persistent(Version::V5, "away")).await, 0..500).await;
}

#[tokio::test]
async fn a_minority_acknowledges_nothing_and_rejoins_by_itself() {
    let mut cluster = Cluster::start(3, "storage.shards = 2\ncluster.failure_timeout = '2s'").await;
    let mut client = cluster[0].connect(Connect::new(Version::V5, "stranded")).await;
    [1, 2].into_iter().for_each(|index| cluster[index].signal(Signal::STOP));
    cluster[0]
        .cluster_where(|it| it.problem.as_ref().is_some_and(|it| it.contains("no lease")))
        .await;
    client.send(message("nobody", 1, 0).id(1)).await.unwrap();
    assert_eq!(client.expect_closed().await.unwrap().unwrap().code, 0x9C);
    [1, 2].into_iter().for_each(|index| cluster[index].signal(Signal::CONT));
    cluster.settle(3).await;
    assert_all_pairs_deliver(&cluster).await;
}
