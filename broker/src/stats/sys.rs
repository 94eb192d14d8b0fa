//! Mosquitto's `$SYS/broker/...` topics. They behave as retained, but live only in memory.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use keelmq_protocol::{QoS, matches};
use keelmq_storage::message::{Message, Parts};

use super::load::Load;
use super::{Counter, Snapshot};
use crate::node::Node;
use crate::worker::{Mail, SharedWorker};

const LOADS: [(&str, Counter); 5] = [
    ("messages/received", Counter::PacketsReceived),
    ("messages/sent", Counter::PacketsSent),
    ("bytes/received", Counter::BytesReceived),
    ("bytes/sent", Counter::BytesSent),
    ("connections", Counter::Connections),
];

/// The last value of each topic.
#[derive(Default)]
pub struct Board(Mutex<Vec<(String, Message)>>);

impl Board {
    pub fn matching(&self, pattern: &str) -> Vec<Message> {
        if !pattern.starts_with("$SYS") {
            return Vec::new();
        }
        let values = self.values();
        let matching = values.iter().filter(|(topic, _)| matches(pattern, topic));
        matching.map(|(_, message)| message.clone()).collect()
    }

    /// Returns the values that have changed. The topics always come in the same order.
    fn replace(&self, mut new: Vec<(String, Message)>) -> Vec<(String, Message)> {
        let old = std::mem::replace(&mut *self.values(), new.clone());
        let mut old = old.iter().map(|(_, message)| message.parts().payload);
        new.retain(|(_, message)| old.next() != Some(message.parts().payload));
        new
    }

    fn values(&self) -> MutexGuard<'_, Vec<(String, Message)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Has the first worker publish every `interval`, unless that is zero.
pub fn start(node: &Arc<Node>, interval: Duration) {
    if !interval.is_zero() {
        let spawn = move |worker: &SharedWorker| {
            tokio::task::spawn_local(publish(worker.clone(), interval));
        };
        node.mailboxes[0].send(Mail::call(spawn));
    }
}

async fn publish(worker: SharedWorker, interval: Duration) {
    let node = worker.borrow().node.clone();
    let (mut loads, mut sampled) = (LOADS.map(|_| Load::default()), Instant::now());
    loop {
        // A node of a cluster cannot always reach the shards.
        let Ok(snapshot) = Snapshot::take(&node).await else {
            tokio::time::sleep(interval.min(Duration::from_secs(1))).await;
            continue;
        };
        let elapsed = std::mem::replace(&mut sampled, Instant::now()).elapsed();
        let mut values = values(&node, &snapshot);
        for ((name, counter), load) in LOADS.into_iter().zip(&mut loads) {
            load.sample(snapshot.traffic[counter], elapsed);
            values.extend(load.averages().map(|(minutes, average)| {
                entry(&format!("load/{name}/{minutes}min"), &format!("{average:.2}"))
            }));
        }
        for (topic, message) in node.sys.replace(values) {
            worker.borrow_mut().announce(&topic, &message);
        }
        tokio::time::sleep(interval).await;
    }
}

fn values(node: &Node, Snapshot { totals, traffic, .. }: &Snapshot) -> Vec<(String, Message)> {
    let counts = [
        ("clients/total", totals.sessions),
        ("clients/maximum", node.registry.peak() as u64),
        ("clients/connected", node.registry.len() as u64),
        ("clients/disconnected", totals.sessions_away),
        ("clients/expired", totals.expired),
        ("messages/received", traffic[Counter::PacketsReceived]),
        ("messages/sent", traffic[Counter::PacketsSent]),
        ("messages/stored", totals.queued + totals.retained),
        ("bytes/received", traffic[Counter::BytesReceived]),
        ("bytes/sent", traffic[Counter::BytesSent]),
        ("publish/messages/received", traffic[Counter::PublishesReceived]),
        ("publish/messages/sent", traffic[Counter::PublishesSent]),
        ("publish/messages/dropped", totals.drops.total()),
        ("subscriptions/count", totals.subscriptions),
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
fn entry(name: &str, value: &str) -> (String, Message) {
    let topic = format!("$SYS/broker/{name}");
    let message = Message::new(Parts {
        qos: QoS::AtMostOnce,
        retain: true,
        expires_at: None,
        topic: topic.as_bytes(),
        publisher: b"",
        properties: b"",
        payload: value.as_bytes(),
    });
    (topic, message)
}
