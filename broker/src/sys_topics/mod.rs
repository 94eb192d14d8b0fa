//! Publishes Mosquitto's `$SYS/broker/...` topics.

mod load;

use std::sync::Arc;
use std::time::{Duration, Instant};

use keelmq_protocol::QoS;
use keelmq_session::statistics::{Counter, Statistics};
use keelmq_storage::message::{Message, Parts};
use keelmq_storage::request::Request;

use self::load::Load;
use crate::machine_memory::resident_bytes;
use crate::node::Node;
use crate::worker::LocalWorker;

type Count = fn(&Statistics) -> u64;

const LOADS: [(&str, Count); 9] = [
    ("messages/received", |it| it.traffic[Counter::PacketsReceived]),
    ("messages/sent", |it| it.traffic[Counter::PacketsSent]),
    ("bytes/received", |it| it.traffic[Counter::BytesReceived]),
    ("bytes/sent", |it| it.traffic[Counter::BytesSent]),
    ("publish/received", |it| it.traffic[Counter::PublishesReceived]),
    ("publish/sent", |it| it.traffic[Counter::PublishesSent]),
    ("publish/dropped", |it| it.totals.drops.total()),
    ("sockets", |it| it.traffic[Counter::Connections]),
    ("connections", |it| it.traffic[Counter::Connects]),
];

/// Has the first worker publish every `interval`, unless that is zero.
pub fn start(node: &Arc<Node>, interval: Duration) {
    if !interval.is_zero() {
        let own = node.clone();
        node.workers[0].spawn(async move |worker| publish(&own, &worker, interval).await);
    }
}

async fn publish(node: &Node, worker: &LocalWorker, interval: Duration) {
    let (mut loads, mut sampled) = (LOADS.map(|_| Load::default()), Instant::now());
    let mut peak_bytes = 0;
    loop {
        let mut statistics = node.worker_statistics().await;
        // A node of a cluster cannot always reach the shards.
        let Ok(stored) = node.store.call(Request::ReadTotals).await else {
            tokio::time::sleep(interval.min(Duration::from_secs(1))).await;
            continue;
        };
        statistics.totals.add(&stored);
        let elapsed = std::mem::replace(&mut sampled, Instant::now()).elapsed();
        let mut values = values(node, &statistics);
        if let Some(bytes) = resident_bytes() {
            peak_bytes = bytes.max(peak_bytes);
            values.push(entry("heap/current", &bytes.to_string()));
            values.push(entry("heap/maximum", &peak_bytes.to_string()));
        }
        for ((name, count), load) in LOADS.into_iter().zip(&mut loads) {
            load.sample(count(&statistics), elapsed);
            values.extend(load.averages().map(|(minutes, average)| {
                entry(&format!("load/{name}/{minutes}min"), &format!("{average:.2}"))
            }));
        }
        for message in node.shared.sys_topics.replace(values) {
            worker.with(|worker| worker.publish_statistic(&message));
        }
        tokio::time::sleep(interval).await;
    }
}

fn values(node: &Node, statistics: &Statistics) -> Vec<Message> {
    let Statistics { totals, traffic, unsent_bytes, .. } = statistics;
    let connected = node.shared.registry.connections() as u64;
    let counts = [
        ("clients/total", totals.sessions),
        ("clients/maximum", node.shared.registry.peak() as u64),
        ("clients/connected", connected),
        ("clients/active", connected),
        ("clients/disconnected", totals.sessions_away),
        ("clients/inactive", totals.sessions_away),
        ("clients/expired", totals.expired),
        ("messages/received", traffic[Counter::PacketsReceived]),
        ("messages/sent", traffic[Counter::PacketsSent]),
        ("messages/stored", totals.queued + totals.retained),
        ("store/messages/count", totals.queued + totals.retained),
        ("store/messages/bytes", totals.queued_bytes),
        ("packet/out/bytes", *unsent_bytes),
        ("connections/socket/count", traffic[Counter::Connections]),
        ("publish/bytes/received", traffic[Counter::PayloadBytesReceived]),
        ("publish/bytes/sent", traffic[Counter::PayloadBytesSent]),
        ("bytes/received", traffic[Counter::BytesReceived]),
        ("bytes/sent", traffic[Counter::BytesSent]),
        ("publish/messages/received", traffic[Counter::PublishesReceived]),
        ("publish/messages/sent", traffic[Counter::PublishesSent]),
        ("publish/messages/dropped", totals.drops.total()),
        ("subscriptions/count", totals.subscriptions),
        ("shared_subscriptions/count", totals.group_members),
        ("retained messages/count", totals.retained),
    ];
    let mut values = vec![
        entry("version", concat!("keelmq version ", env!("CARGO_PKG_VERSION"))),
        entry("uptime", &format!("{} seconds", node.started.elapsed().as_secs())),
    ];
    values.extend(counts.map(|(name, count)| entry(name, &count.to_string())));
    values
}

/// At QoS 0, so that no session's queue ever stores one.
fn entry(name: &str, value: &str) -> Message {
    let topic = format!("$SYS/broker/{name}");
    Message::new(Parts {
        qos: QoS::AtMostOnce,
        retain: true,
        expires_at: None,
        topic: topic.as_bytes(),
        publisher: b"",
        properties: b"",
        payload: value.as_bytes(),
    })
}
