//! A shard that is down, because the node with its only replica is.

use std::fs;
use std::time::Duration;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Version, Will};

use crate::expect_each_number;
use crate::harness::{
    Broker, Cluster, ClusterStatus, Stop, eventually, expect_numbers, message, number, padded,
    persistent,
};

/// Three nodes, with the names of the shards that node 2 has and of the others.
struct Site {
    cluster: Cluster,
    status: ClusterStatus,
}

impl Site {
    async fn start(toml: &str) -> Self {
        Self::of(Cluster::prepare(3, &format!("cluster.replicas = 1\nstorage.shards = 6\n{toml}")))
            .await
    }

    async fn of(mut cluster: Cluster) -> Self {
        cluster.nodes.iter_mut().for_each(Broker::spawn);
        Self { status: cluster.settle(3).await, cluster }
    }

    fn doomed(&self, prefix: &'static str) -> impl Iterator<Item = String> + use<> {
        self.status.names_in(prefix, |shard| shard.is_on(2))
    }

    fn healthy(&self, prefix: &'static str) -> impl Iterator<Item = String> + use<> {
        self.status.names_in(prefix, |shard| !shard.is_on(2))
    }

    /// Returns once both other nodes count its shards as down, and so refuse their clients at once.
    async fn lose_node(&mut self) {
        self.cluster[2].stop(Stop::Kill).await;
        let connect = Connect::new(Version::V5, self.doomed("probe").next().unwrap());
        for node in &self.cluster.nodes[..2] {
            let is_refused = async || match Client::connect(&node.target(), connect.clone()).await {
                Err(error) if error.is_timeout() => Err(error),
                Err(_) => Ok(()),
                Ok(_) => panic!("a client of a dead shard was let in"),
            };
            eventually("a refusal", is_refused).await;
            node.cluster_where(|it| it.nodes[2].state == "down" && it.problem.is_none()).await;
        }
    }

    async fn bring_node_back(&mut self) {
        self.cluster[2].spawn();
        self.cluster.settle(3).await;
    }
}

fn sockets(node: &Broker) -> usize {
    let links = fs::read_dir(format!("/proc/{}/fd", node.pid())).unwrap().flatten();
    links
        .filter(|it| {
            fs::read_link(it.path()).is_ok_and(|it| it.to_string_lossy().starts_with("socket"))
        })
        .count()
}

#[tokio::test]
async fn the_others_stay_ready_say_whom_they_wait_for_and_may_restart() {
    let mut site = Site::start("cluster.replace_after = '1s'").await;
    let (stranded, client) = (site.doomed("c").next().unwrap(), site.healthy("c").next().unwrap());
    site.cluster[0].subscribe_and_leave(persistent(Version::V5, &stranded), "jobs", 1).await;
    site.lose_node().await;
    let status =
        site.cluster[0].cluster_where(|it| it.shards.iter().any(|it| it.leader.is_none())).await;
    assert!(status.shards.iter().all(|it| it.is_on(2) == (it.waits_for == ["n2"])), "{status:?}");
    let refusal = site.cluster[0].setup.keelmq(&["cluster", "remove", "n2"]).await.stderr;
    assert!(String::from_utf8_lossy(&refusal).contains("unavailable until it is back"));

    // It learns the dead shard's routes from its peer, so it acknowledges nothing that is for those.
    site.cluster[1].restart(Stop::Kill).await;
    site.cluster[1].until_ready().await;
    let mut publisher = site.cluster[1].client(&client).await;
    publisher.publish(message("nobody", 1, 0)).await.unwrap();
    publisher.send(message("jobs", 1, 0).id(9)).await.unwrap();
    publisher.expect_silence(Duration::from_millis(500)).await.unwrap();
    site.bring_node_back().await;
    publisher.expect_puback(9).await.unwrap();
    expect_numbers(&mut site.cluster[0].connect(persistent(Version::V5, &stranded)).await, 0..1)
        .await;
}

#[tokio::test]
async fn a_publisher_that_waits_for_it_and_retries_leaves_no_socket_behind() {
    let mut site =
        Site::start("limits.max_connections = 20\nlimits.queue_overflow = 'reject'").await;
    let (stranded, mut names) = (site.doomed("c").next().unwrap(), site.healthy("c"));
    site.cluster[0].subscribe_and_leave(persistent(Version::V5, &stranded), "jobs", 1).await;
    let mut reader = site.cluster[0]
        .subscriber(persistent(Version::V5, &names.next().unwrap()), "news", 1)
        .await;
    let (retrier, before) = (names.next().unwrap(), sockets(&site.cluster[0]));

    // The first attempt is made before anyone knows of the outage.
    let mut first = site.cluster[0].client(&retrier).await;
    site.cluster[2].signal(rustix::process::Signal::STOP);
    first.send(message("jobs", 1, 0).id(1)).await.unwrap();
    drop(first);
    site.lose_node().await;
    for attempt in 0..100 {
        let id = if attempt % 2 == 0 { retrier.clone() } else { names.next().unwrap() };
        let mut client = site.cluster[0].client(&id).await;
        client.send(message("jobs", 1, attempt).id(1)).await.unwrap();
        client.hang_up().await.unwrap();
    }
    eventually("the sockets to close", async || match sockets(&site.cluster[0]) {
        count if count <= before => Ok(()),
        count => Err((count, before)),
    })
    .await;

    // Nor does one that stays hold up the others of its worker.
    let mut waiting = Vec::new();
    for name in names.by_ref().take(4) {
        waiting
            .push_mut(site.cluster[0].client(&name).await)
            .send(message("jobs", 1, 0).id(1))
            .await
            .unwrap();
    }
    for (number, name) in names.take(4).enumerate() {
        site.cluster[0].client(&name).await.publish(message("news", 1, number)).await.unwrap();
    }
    expect_numbers(&mut reader, 0..4).await;
    let farewell = waiting[0].expect_closed().await.unwrap().unwrap();
    assert!(
        farewell.code == 0x89
            && farewell.properties.reason_string().unwrap().contains("unavailable")
    );
}

#[tokio::test]
async fn a_wildcard_subscriber_gets_its_retained_messages_when_it_is_back() {
    let mut site = Site::start("").await;
    let topics = Vec::from_iter(site.healthy("r/t").take(8).chain(site.doomed("r/t").take(4)));
    let mut names = site.healthy("c");
    let mut publisher = site.cluster[0].client(&names.next().unwrap()).await;
    publisher
        .publish_all(topics.iter().enumerate().map(|(number, it)| message(it, 1, number).retain()))
        .await
        .unwrap();
    site.lose_node().await;
    // An update that waits for the dead shard delays no subscription either.
    let mut blocked = site.cluster[0].client(&names.next().unwrap()).await;
    blocked
        .send(message(&site.doomed("other").next().unwrap(), 1, 0).retain().id(1))
        .await
        .unwrap();

    let mut subscribers = Vec::new();
    for (node, is_persistent) in [(0, false), (1, true)] {
        let connect = Connect::new(Version::V5, names.next().unwrap());
        let connect = if is_persistent { connect.persistent(60) } else { connect };
        expect_each_number(
            subscribers.push_mut(site.cluster[node].subscriber(connect, "r/#", 1).await),
            8,
        )
        .await;
    }
    publisher.publish(message("r/live", 1, 99)).await.unwrap();
    for subscriber in &mut subscribers {
        expect_numbers(subscriber, 99..100).await;
    }
    site.bring_node_back().await;
    for subscriber in &mut subscribers {
        let mut late = Vec::from_iter(subscriber.receive_many(4).await.unwrap().iter().map(number));
        late.sort_unstable();
        assert_eq!(late, [8, 9, 10, 11]);
    }
    site.cluster[0].expect_no_more(&mut subscribers[0], "r/live", 1).await;
}

#[tokio::test]
async fn wills_for_it_hold_up_no_login_or_publish_on_the_other_shards() {
    const WILLS: usize = 60;
    let mut cluster = Cluster::prepare(
        3,
        "cluster.replicas = 1\nstorage.shards = 6\nauth.password_file = 'passwd'",
    );
    for node in &mut cluster.nodes {
        assert!(node.setup.passwd(&["ann"], "secret").status.success());
    }
    let mut site = Site::of(cluster).await;
    let login = |id: &str| persistent(Version::V5, id).keep_alive(0).login("ann", "secret");
    let (stranded, mut healthy) =
        (site.doomed("stranded").next().unwrap(), site.healthy("healthy"));

    // Each healthy shard is to hold wills for a session that dies with its shard.
    site.cluster[0].subscribe_and_leave(login(&stranded), "gone", 1).await;
    let mut watcher = site.cluster[0].subscriber(login(&healthy.next().unwrap()), "gone", 1).await;
    let (ids, mut devices) = (Vec::from_iter(healthy.by_ref().take(WILLS)), Vec::new());
    for (number, id) in ids.iter().enumerate() {
        let will = Will::new("gone", number.to_string()).qos(1);
        devices.push(site.cluster[2].connect(login(id).will(will)).await);
    }
    site.cluster[2].stop(Stop::Kill).await;
    // The wills are published once the dead node's lease has ended.
    expect_each_number(&mut watcher, WILLS).await;

    // The very devices whose wills wait are served.
    let mut reader = site.cluster[1].subscriber(login(&healthy.next().unwrap()), "news", 2).await;
    for (number, id) in ids.iter().take(8).enumerate() {
        let mut client = site.cluster[number % 2].connect(login(id)).await;
        client.publish(message("news", 2, number)).await.unwrap();
        expect_numbers(&mut reader, number..number + 1).await;
        // A topic that is named like the client is retained in the client's shard.
        client.publish(message(id, 1, number).retain()).await.unwrap();
        client.subscribe(id, 1).await.unwrap();
        expect_numbers(&mut client, number..number + 1).await;
        client.disconnect().await.unwrap();
    }

    // What a device sends to the dead shard now stays behind its will.
    let mut device = site.cluster[0].connect(login(&ids[0])).await;
    device.send(message("gone", 1, WILLS).id(1)).await.unwrap();
    site.bring_node_back().await;
    device.expect_puback(1).await.unwrap();
    let mut stranded = site.cluster[0].connect(login(&stranded)).await;
    let numbers =
        Vec::from_iter(stranded.receive_many(WILLS + 1).await.unwrap().iter().map(number));
    let place = |wanted| numbers.iter().position(|it| *it == wanted).unwrap();
    assert!((0..WILLS).all(|it| place(it) <= WILLS) && place(0) < place(WILLS), "{numbers:?}");
}

#[tokio::test]
async fn a_group_goes_on_however_much_it_has_assigned_to_members_in_it() {
    let mut site = Site::start("").await;
    let filter = format!("$share/{}/jobs", site.healthy("group").next().unwrap());
    let (mut names, mut workers) = (site.healthy("c"), Vec::new());
    for id in site.doomed("c").take(4).chain(names.next()) {
        workers.push(site.cluster[0].subscriber(persistent(Version::V5, &id), &filter, 1).await);
    }
    site.lose_node().await;
    // The four that cannot be reached get one each, which is more than an outbox buffers.
    let mut publisher = site.cluster[0].client(&names.next().unwrap()).await;
    for number in 0..8 {
        publisher.publish(padded(message("jobs", 1, number), 3 << 20)).await.unwrap();
    }
    workers[4].receive_many(4).await.unwrap();
}

#[tokio::test]
async fn a_retained_update_for_it_at_qos_0_holds_up_nothing() {
    let mut site = Site::start("").await;
    let (topic, mut names) = (site.doomed("t").next().unwrap(), site.healthy("c"));
    let reader = Connect::new(Version::V5, names.next().unwrap());
    let mut reader = site.cluster[1].subscriber(reader, "#", 0).await;
    let mut device = site.cluster[0].client(&names.next().unwrap()).await;
    site.lose_node().await;
    device.send(message(&topic, 0, 0).retain()).await.unwrap();
    device.publish(message("news", 1, 1)).await.unwrap();
    expect_numbers(&mut reader, 0..2).await;
}
