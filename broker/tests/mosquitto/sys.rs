//! `$SYS/broker/...`.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Packet, Publish, Subscribe, Version};

use crate::harness::{Broker, Mosquitto, Setup, Stop, eventually, files};

const QUICK: &str = "node.sys_interval = '20ms'\nnode.workers = 3";

async fn connect(broker: &Broker, id: &str) -> Client {
    broker.connect(Connect::new(Version::V5, id)).await
}

/// Waits until the last value of each of these topics is as given.
async fn expect(watcher: &mut Client, wanted: &[(&str, usize)]) {
    let mut seen = BTreeMap::new();
    let wanted = wanted.iter().map(|(name, it)| (format!("$SYS/broker/{name}"), it.to_string()));
    let wanted: BTreeMap<_, _> = wanted.collect();
    for topic in wanted.keys() {
        watcher.subscribe(topic, 0).await.unwrap();
    }
    while seen != wanted {
        let message = watcher.receive().await.unwrap_or_else(|_| panic!("saw only {seen:#?}"));
        seen.insert(message.topic.clone(), message.text().into_owned());
    }
}

#[tokio::test]
async fn a_new_subscriber_gets_every_topic_as_retained() {
    let broker = Broker::start("node.sys_interval = '1h'").await;
    let mut first = connect(&broker, "first").await;
    first.subscribe("$SYS/broker/version", 0).await.unwrap();
    assert!(first.receive().await.unwrap().text().starts_with("keelmq version 0."));

    let mut names: Vec<String> = "version,uptime,clients/total,clients/maximum,clients/connected,\
        clients/disconnected,clients/expired,messages/received,messages/sent,messages/stored,\
        bytes/received,bytes/sent,publish/messages/received,publish/messages/sent,\
        publish/messages/dropped,subscriptions/count,retained messages/count,clients/active,\
        clients/inactive,store/messages/count,store/messages/bytes,publish/bytes/received,\
        publish/bytes/sent,shared_subscriptions/count,heap/current,heap/maximum,packet/out/bytes,\
        connections/socket/count"
        .split(',')
        .map(String::from)
        .collect();
    let loads = "messages/received messages/sent bytes/received bytes/sent publish/received \
        publish/sent publish/dropped sockets connections";
    for load in loads.split(' ') {
        names.extend([1, 5, 15].map(|minutes| format!("load/{load}/{minutes}min")));
    }
    let mut watcher = broker.connect(Connect::new(Version::V311, "watcher").persistent(60)).await;
    for filter in ["#", "+/broker/#", "$SYS/#"] {
        watcher.subscribe(filter, 1).await.unwrap();
    }
    for message in watcher.receive_many(names.len()).await.unwrap() {
        let name = message.topic.strip_prefix("$SYS/broker/").unwrap();
        names.remove(names.iter().position(|it| it == name).expect(name));
        assert_eq!((message.retain, message.qos), (true, 0));
        let text = message.text();
        let number = if name == "uptime" { text.strip_suffix(" seconds").unwrap() } else { &text };
        assert!(name == "version" || number.parse::<f64>().unwrap().is_finite(), "{name}");
    }
}

#[tokio::test]
async fn every_topic_of_a_real_mosquitto_is_there() {
    let (mosquitto, broker) =
        (Mosquitto::start("sys_interval 1").await, Broker::start(QUICK).await);
    let watcher = || Connect::new(Version::V5, "watcher");
    let (mut theirs, mut wanted) = (mosquitto.connect(watcher()).await, BTreeSet::new());
    theirs.subscribe("$SYS/#", 0).await.unwrap();
    // It publishes a topic only once that has a value.
    let mut updates = 0;
    while updates < 3 {
        let topic = theirs.receive().await.unwrap().topic;
        updates += usize::from(topic == "$SYS/broker/uptime");
        wanted.insert(topic);
    }
    assert!(wanted.len() > 40, "{wanted:?}");
    // KeelMQ's send buffers hold bytes, and do not count packets.
    wanted.remove("$SYS/broker/packet/out/count");
    let mut ours = broker.subscriber(watcher(), "$SYS/#", 0).await;
    eventually("every topic", async || {
        for message in ours.receive_many(10).await.unwrap() {
            wanted.remove(&message.topic);
        }
        wanted.is_empty().then_some(()).ok_or(wanted.clone())
    })
    .await;
}

#[tokio::test]
async fn the_counts_follow_clients_sessions_and_messages() {
    let broker = Broker::start(&format!("{QUICK}\nlimits.max_queue_messages = 2")).await;
    let mut source = connect(&broker, "source").await;
    let mut away = broker.connect(Connect::new(Version::V5, "away").persistent(3600)).await;
    let brief = broker.connect(Connect::new(Version::V5, "brief").persistent(1)).await;
    let mut watcher = connect(&broker, "watcher").await;
    away.subscribe("t", 1).await.unwrap();
    source.subscribe("$share/g/jobs", 0).await.unwrap();
    away.disconnect().await.unwrap();
    brief.disconnect().await.unwrap();
    broker.session_where("away", |session| !session.connected).await;
    source.publish_all((0..5).map(|_| Publish::new("t", "m").qos(1))).await.unwrap();
    source.publish(Publish::new("r", "m").qos(1).retain()).await.unwrap();
    let wanted = [
        ("clients/total", 3),
        ("clients/maximum", 4),
        ("clients/connected", 2),
        ("clients/disconnected", 1),
        ("clients/expired", 1),
        ("messages/stored", 3),
        ("publish/messages/received", 6),
        ("publish/messages/dropped", 3),
        ("retained messages/count", 1),
        ("clients/active", 2),
        ("clients/inactive", 1),
        ("store/messages/count", 3),
        ("store/messages/bytes", 4),
        ("publish/bytes/received", 6),
        ("shared_subscriptions/count", 1),
        ("connections/socket/count", 4),
        // Those of the watcher count too.
        ("subscriptions/count", 19),
    ];
    expect(&mut watcher, &wanted).await;
}

#[tokio::test]
async fn traffic_is_summed_over_the_workers() {
    let broker = Broker::start(QUICK).await;
    let size = |packet: Packet| packet.encode(Version::V311).len();
    let (mut clients, mut bytes) = (Vec::new(), 0);
    for id in ["a", "b", "c"] {
        let (connect, publish) = (Connect::new(Version::V311, id), Publish::new("t", [0; 1000]));
        bytes += size(connect.clone().into()) + size(publish.clone().into());
        let mut client = broker.connect(connect).await;
        client.publish(publish).await.unwrap();
        clients.push(client);
    }
    let topics = ["$SYS/broker/bytes/received", "$SYS/broker/messages/received"];
    bytes += topics.map(|it| size(Subscribe::new(it, 0).id(1).into())).iter().sum::<usize>();
    expect(&mut clients[0], &[("bytes/received", bytes), ("messages/received", 8)]).await;
}

#[tokio::test]
async fn what_is_sent_counts_the_statistics_themselves() {
    let broker = Broker::start(QUICK).await;
    // Each value is sent in one packet, which makes the next one larger by that packet.
    for (name, step) in
        [("publish/messages/sent", Some(1)), ("messages/sent", Some(1)), ("bytes/sent", None)]
    {
        let mut watcher = broker.connect(Connect::new(Version::V311, "watcher")).await;
        watcher.subscribe(format!("$SYS/broker/{name}"), 0).await.unwrap();
        eventually("a step of one packet", async || {
            let [a, b] = &watcher.receive_many(2).await.unwrap()[..] else { unreachable!() };
            let step = step.unwrap_or(Packet::from(a.clone()).encode(Version::V311).len());
            let [a, b] = [a, b].map(|message| message.text().parse::<usize>().unwrap());
            (b == a + step).then_some(()).ok_or((a, b))
        })
        .await;
    }
}

#[tokio::test]
async fn nothing_of_them_is_written_even_for_a_persistent_subscriber() {
    let mut broker = Broker::start(QUICK).await;
    let mut away = broker.connect(Connect::new(Version::V5, "away").persistent(3600)).await;
    away.subscribe("$SYS/#", 2).await.unwrap();
    // After a clean restart, no checkpoint is due.
    broker.restart(Stop::Term).await;
    let mut watcher = connect(&broker, "watcher").await;
    watcher.subscribe("$SYS/broker/messages/sent", 0).await.unwrap();
    let logs = || {
        let mut files = files(&broker.setup.data_dir());
        files.retain(|path, _| path.extension().is_some_and(|it| it == "log"));
        files
    };
    // The start itself writes a little.
    eventually("20 updates without a write", async || {
        let before = logs();
        watcher.receive_many(20).await.unwrap();
        (!before.is_empty() && logs() == before).then_some(()).ok_or(before)
    })
    .await;
    let status = broker.status().await;
    assert_eq!((status.queued, status.retained), (0, 0));
}

#[tokio::test]
async fn the_acl_decides_who_reads_them() {
    let setup = Setup::new(&format!("{QUICK}\nauth.acl_file = 'acl'"));
    setup.write("acl", "topic #\ntopic read $SYS/broker/messages/sent");
    let broker = setup.start().await;
    let mut watcher = connect(&broker, "watcher").await;
    watcher.subscribe("$SYS/#", 0).await.unwrap();
    for message in watcher.receive_many(5).await.unwrap() {
        assert_eq!(message.topic, "$SYS/broker/messages/sent");
    }
}

#[tokio::test]
async fn an_interval_of_zero_turns_them_off() {
    let broker = Broker::start("node.sys_interval = 0").await;
    let mut watcher = connect(&broker, "watcher").await;
    watcher.publish(Publish::new("last", "m").qos(1).retain()).await.unwrap();
    // The retained messages of one filter go before those of the next.
    watcher.subscribe("$SYS/#", 0).await.unwrap();
    watcher.subscribe("last", 0).await.unwrap();
    assert_eq!(watcher.receive().await.unwrap().topic, "last");
}
