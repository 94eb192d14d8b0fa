//! What a cluster costs at full size, on its default timeouts.

use std::time::{Duration, Instant};

use keelmq_conformance::wire::{Connect, Subscribe, Version};

use crate::harness::{Cluster, MIB, each, expect_numbers, files, message, padded, persistent};
use crate::workloads::{Visit, churn_on};

const DEFAULTS: &str = "cluster.failure_timeout = '1500ms'";

#[tokio::test]
async fn an_idle_cluster_uses_little_cpu_and_writes_nothing() {
    const WATCHED: Duration = Duration::from_secs(20);
    let cluster = Cluster::start(3, DEFAULTS).await;
    tokio::time::sleep(Duration::from_secs(10)).await;
    let sample =
        |index: usize| (cluster[index].cpu_time(), files(&cluster[index].setup.data_dir()));
    let before = [0, 1, 2].map(sample);
    tokio::time::sleep(WATCHED).await;
    for (before, after) in before.into_iter().zip([0, 1, 2].map(sample)) {
        let share = (after.0 - before.0).div_duration_f64(WATCHED);
        println!("{:.2}% of a core", 100.0 * share);
        assert!(share < 0.02 && after.1 == before.1);
    }
}

#[tokio::test]
async fn a_node_joins_a_hundred_thousand_filters_quickly_and_a_small_one_drains() {
    let mut cluster = Cluster::start(3, DEFAULTS).await;
    let mut subscribers = Vec::new();
    for index in 0..100 {
        let id = format!("subscriber-{index}");
        let connect = if index % 2 == 0 {
            persistent(Version::V5, &id)
        } else {
            Connect::new(Version::V5, &id)
        };
        let filter = |number| format!("site/{index}/device/{number}/+");
        let all = (1..1000).fold(Subscribe::new(filter(0), 1), |all, it| all.and(filter(it), 1));
        subscribers
            .push_mut(cluster[index % 3].connect(connect).await)
            .subscribe_with(all)
            .await
            .unwrap();
    }
    let started = Instant::now();
    cluster.add().spawn();
    cluster[3].until_ready().await;
    println!("ready in {:.1?}", started.elapsed());
    assert!(started.elapsed() < Duration::from_secs(5));
    for (index, subscriber) in subscribers.iter_mut().enumerate() {
        cluster[3].publish([message(&format!("site/{index}/device/999/a"), 1, 0)]).await;
        expect_numbers(subscriber, 0..1).await;
    }

    cluster.settle(4).await;
    let started = Instant::now();
    assert!(cluster[0].setup.keelmq(&["cluster", "drain", "n1"]).await.status.success());
    println!("drained in {:.1?}", started.elapsed());
    assert!(started.elapsed() < Duration::from_secs(20));
}

#[tokio::test]
async fn two_gigabytes_migrate_in_flat_memory() {
    let mut cluster =
        Cluster::start(1, &format!("{DEFAULTS}\ncluster.replicas = 1\ncluster.expect = 1")).await;
    let ids = Vec::from_iter((0..100).map(|index| format!("away-{index}")));
    for id in &ids {
        cluster[0].subscribe_and_leave(persistent(Version::V5, id), id, 1).await;
    }
    let for_all = |number| ids.iter().map(move |id| padded(message(id, 1, number), 1000));
    cluster[0].publish((0..20_000).flat_map(for_all)).await;

    let started = Instant::now();
    cluster.add().spawn();
    cluster[1].until_ready().await;
    let mut drain =
        tokio::process::Command::from(cluster[1].setup.command(&["cluster", "drain", "n0"]));
    assert!(drain.status().await.unwrap().success());
    let peaks = [0, 1].map(|index| cluster[index].peak_rss_bytes() / MIB);
    println!("migrated in {:.1?}, peak RSS {peaks:?} MiB", started.elapsed());
    assert!(peaks.iter().all(|peak| *peak < 250));
    each(&ids, async |id| {
        let mut client = cluster[1].connect(persistent(Version::V5, id).keep_alive(0)).await;
        expect_numbers(&mut client, 0..20_000).await;
    });
}

#[tokio::test]
async fn a_million_client_ids_and_filters_level_off() {
    let cluster = Cluster::start(3, DEFAULTS).await;
    let kinds = [Visit::Clean, Visit::WithWill, Visit::Persistent];
    churn_on(&cluster.nodes, 1_000_000, 64, &kinds).await.assert_level(16);
}
