//! Nodes that die, hang or lose their disk.

use keelmq_conformance::client::Client;
use keelmq_conformance::durability;
use keelmq_conformance::wire::{Connect, Publish, Subscribe, Version, Will};
use keelmq_storage::ids::ShardId;
use rustix::process::Signal;

use crate::harness::{
    Broker, Cluster, ClusterStatus, Stop, expect_numbers, message, messages, padded, persistent,
};
use crate::{assert_all_pairs_deliver, load};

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

fn lacks_only_shards(status: &ClusterStatus) -> bool {
    status.nodes[2].state == "down"
        && status.problem.as_ref().is_some_and(|it| it.contains("shards have no leader"))
}

#[tokio::test]
async fn without_replicas_a_dead_nodes_shards_wait_for_it() {
    let mut cluster = Cluster::start(3, "cluster.replicas = 1\ncluster.replace_after = '1s'").await;
    cluster[0]
        .publish((0..50).map(|index| message(&format!("r/{index}"), 1, index).retain()))
        .await;
    cluster[2].stop(Stop::Kill).await;
    cluster[0].cluster_where(lacks_only_shards).await;
    cluster[0]
        .cluster_where(|it| it.shards.iter().filter(|it| it.leader.is_none()).count() < 23)
        .await;
    let mut served = 0;
    for index in 0..16 {
        // A client id and a topic of one name are in one shard.
        let name = format!("r/{index}");
        let connect = persistent(Version::V5, &name);
        let Ok(mut client) = Client::connect(&cluster[0].target(), connect).await else { continue };
        client.subscribe(name, 1).await.unwrap();
        expect_numbers(&mut client, index..index + 1).await;
        served += 1;
    }
    assert!((1..16).contains(&served), "{served} of 16 clients were served");
    let refusal = cluster[0].setup.keelmq(&["cluster", "remove", "n2"]).await.stderr;
    assert!(String::from_utf8_lossy(&refusal).contains("unavailable until it is back"));
    cluster[2].spawn();
    cluster.settle(3).await;
    assert_eq!(cluster[1].status().await.retained, 50);
}

#[tokio::test]
async fn a_subscriber_does_not_hang_behind_a_retained_update_for_a_dead_shard() {
    let toml = "cluster.replicas = 1\nstorage.shards = 3\ncluster.failure_timeout = '2s'";
    let mut cluster = Cluster::start(3, toml).await;
    let ids = Vec::from_iter((0..12).map(|index| format!("c{index}")));
    cluster[2].stop(Stop::Kill).await;
    cluster[1].cluster_where(lacks_only_shards).await;
    let mut served = Vec::new();
    for id in &ids {
        let client = Client::connect(&cluster[1].target(), Connect::new(Version::V5, id)).await;
        served.extend(client.ok().map(|_| id));
    }
    let mut publisher = cluster[0].client(served[0]).await;
    ids.iter().for_each(|topic| publisher.queue(message(topic, 0, 0).retain()));
    publisher.ping().await.unwrap();

    // Whichever node holds the update for the dead shard refuses at once. The other cannot know.
    let mut reasons = String::new();
    for node in [0, 1] {
        let mut subscriber = cluster[node].client(served[1]).await;
        subscriber.send(Subscribe::new(served[1], 1).id(1)).await.unwrap();
        let reason = subscriber.expect_closed().await.unwrap().unwrap();
        reasons += &reason.properties.reason_string().unwrap();
    }
    assert!(reasons.contains("wait for a shard that is unavailable"), "{reasons}");
    // What needs no retained messages is served.
    let mut subscriber = cluster[1].client(served[1]).await;
    subscriber.subscribe("live", 1 | Subscribe::RETAINED_NEVER).await.unwrap();
    publisher.publish(message("live", 1, 0)).await.unwrap();
    expect_numbers(&mut subscriber, 0..1).await;
}

/// Names that start with `prefix`, in turn for each of the shards whose leader `is_wanted`.
fn names_led_by(
    status: &ClusterStatus,
    prefix: &str,
    is_wanted: impl Fn(&str) -> bool,
) -> impl Iterator<Item = String> {
    let count = status.shards.len();
    let shards =
        (0..count).filter(|it| status.shards[*it].leader.as_deref().is_some_and(&is_wanted));
    let mut names = (0..).map(move |number| format!("{prefix}-{number}"));
    Vec::from_iter(shards).into_iter().cycle().map(move |shard| {
        names.find(|name| ShardId::of(name.as_bytes(), count).index() == shard).unwrap()
    })
}

#[tokio::test]
async fn wills_for_a_dead_shard_hold_up_no_login_or_publish_on_the_others() {
    const WILLS: usize = 60;
    let toml = "cluster.replicas = 1\nstorage.shards = 6\ncluster.failure_timeout = '6s'\n\
                auth.password_file = 'passwd'";
    let mut cluster = Cluster::prepare(3, toml);
    for node in &mut cluster.nodes {
        assert!(node.setup.passwd(&["ann"], "secret").status.success());
    }
    cluster.nodes.iter_mut().for_each(Broker::spawn);
    let status = cluster.settle(3).await;
    assert!(status.nodes.iter().all(|node| node.leads > 0), "{status:?}");
    // A node that lost its lease would not serve again while a shard is down. So the leases are
    // long, and the controller survives, since they could run out during an election.
    let mut nodes = [0, 1, 2];
    nodes.sort_by_cached_key(|it| cluster[*it].lines_with(&["now grants the leases"]).len());
    let [victim, a, b] = nodes;
    let is_victim = |name: &str| name == format!("n{victim}");
    let login = |id: &str| persistent(Version::V5, id).keep_alive(0).login("ann", "secret");
    let mut healthy = names_led_by(&status, "healthy", |it| !is_victim(it));

    // Each healthy shard is to hold wills for a session that dies with its shard.
    let stranded = names_led_by(&status, "stranded", is_victim).next().unwrap();
    cluster[a].subscribe_and_leave(login(&stranded), "gone", 1).await;
    let mut watcher = cluster[a].subscriber(login(&healthy.next().unwrap()), "gone", 1).await;
    let mut devices = Vec::new();
    for (number, id) in healthy.by_ref().take(WILLS).enumerate() {
        let will = Will::new("gone", number.to_string()).qos(1);
        devices.push(cluster[victim].connect(login(&id).will(will)).await);
    }
    cluster[victim].stop(Stop::Kill).await;
    // The wills are published once the dead node's lease has ended.
    expect_each_number(&mut watcher, WILLS).await;

    // A subscription reads its retained message, so its topic must be in a healthy shard too.
    let news = healthy.next().unwrap();
    let mut reader = cluster[b].subscriber(login(&healthy.next().unwrap()), &news, 2).await;
    for (number, id) in healthy.take(status.shards.len()).enumerate() {
        let mut client = cluster[[a, b][number % 2]].connect(login(&id)).await;
        client.publish(message(&news, 2, number)).await.unwrap();
        expect_numbers(&mut reader, number..number + 1).await;
        // A topic that is named like the client is retained in the client's shard.
        client.publish(message(&id, 1, number).retain()).await.unwrap();
        client.subscribe(&id, 1).await.unwrap();
        expect_numbers(&mut client, number..number + 1).await;
        client.disconnect().await.unwrap();
    }

    cluster[victim].spawn();
    cluster.settle(3).await;
    let mut stranded = cluster[a].connect(login(&stranded)).await;
    expect_each_number(&mut stranded, WILLS).await;
}

/// Receives each number below `count` once, in any order.
async fn expect_each_number(client: &mut Client, count: usize) {
    let mut numbers =
        Vec::from_iter(client.receive_many(count).await.unwrap().iter().map(crate::number));
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..count));
}
