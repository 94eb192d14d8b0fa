//! A network split between processes that all keep running.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use keelmq_conformance::wire::{Version, Will};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::assert_all_pairs_deliver;
use crate::harness::{Broker, Cluster, expect_numbers, message, messages, number, persistent};

/// The node that is cut off: its address and its process.
type Island = Option<(SocketAddr, u32)>;

/// Carries the links to `node`, and holds up those that cross the split until it is healed.
async fn carry(listener: TcpListener, node: SocketAddr, island: watch::Receiver<Island>) {
    while let Ok((mut near, from)) = listener.accept().await {
        let (mut island, via) = (island.clone(), near.local_addr().unwrap());
        tokio::spawn(async move {
            let Ok(mut far) = TcpStream::connect(node).await else { return };
            let mut copy = std::pin::pin!(copy_bidirectional(&mut near, &mut far));
            loop {
                let cut = *island.borrow_and_update();
                let crosses = cut.is_some_and(|(it, pid)| it == node || dialled(pid, from, via));
                tokio::select! {
                    _ = &mut copy, if !crosses => return,
                    changed = island.changed() => if changed.is_err() { return },
                }
            }
        });
    }
}

fn dialled(pid: u32, from: SocketAddr, to: SocketAddr) -> bool {
    let ends = format!(":{:04X} 0100007F:{:04X} ", from.port(), to.port());
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let Some(line) = table.lines().find(|line| line.contains(&ends)) else { return false };
    let socket = format!("socket:[{}]", line.split_whitespace().nth(9).unwrap());
    let mut files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    files.any(|file| fs::read_link(file.path()).is_ok_and(|it| it.as_os_str() == &*socket))
}

async fn retained_value(node: &Broker) -> usize {
    let mut reader = node.client("").await;
    reader.subscribe("state", 1).await.unwrap();
    number(&reader.receive().await.unwrap())
}

#[tokio::test]
async fn a_split_that_outlasts_every_timeout_heals_to_one_connection_and_one_value() {
    let mut cluster = Cluster::prepare(3, "storage.shards = 2\ncluster.failure_timeout = '2s'");
    let (split, island) = watch::channel(None);
    for index in 0..3 {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let advertise = format!("\ncluster.advertise = '{}'", listener.local_addr().unwrap());
        let config = cluster.config(index) + &advertise;
        cluster[index].setup.configure(&config);
        tokio::spawn(carry(listener, cluster.address(index), island.clone()));
        cluster[index].spawn();
    }
    cluster.settle(3).await;
    let device = || persistent(Version::V5, "device");
    let mut watcher = cluster[2].subscriber(persistent(Version::V5, "watcher"), "gone", 1).await;
    let will = Will::new("gone", "0").qos(1);
    let mut stranded = cluster[0].subscriber(device().will(will), "orders", 1).await;
    stranded.ping().await.unwrap();

    split.send_replace(Some((cluster.address(0), cluster[0].pid())));
    stranded.send(message("state", 1, 1).retain().id(1)).await.unwrap();
    expect_numbers(&mut watcher, 0..1).await;
    let mut moved = cluster[1].connect(device()).await;
    moved.publish_all([message("state", 1, 2).retain()]).await.unwrap();
    assert_eq!(stranded.expect_closed().await.unwrap().unwrap().code, 0x9C);
    assert_eq!(cluster[0].http_get("/readyz", None).await.0, 503);
    // Long enough for gossip to declare each side down.
    tokio::time::sleep(Duration::from_secs(2)).await;

    split.send_replace(None);
    cluster.settle(3).await;
    for node in &cluster.nodes {
        assert_eq!(retained_value(node).await, 2);
    }
    cluster[0].publish(messages("orders", 1, 0..3)).await;
    expect_numbers(&mut moved, 0..3).await;
    cluster[0].expect_no_more(&mut watcher, "gone", 1).await;
    assert_all_pairs_deliver(&cluster).await;
}
