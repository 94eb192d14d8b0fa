//! The two ends of a bridge.

use std::net::SocketAddr;
use std::time::Duration;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Publish, Version};
use rustix::process::Signal;

use crate::harness::{Broker, Cluster, Mosquitto, Session, Wan, Weather, eventually};

pub const SESSION: &str = "$bridge/hub";
pub const STATE: &str = "$SYS/broker/connection/hub/state";
pub const OUT: &str = "topics = [{ filter = 't/#', qos = 2 }]";
pub const BOTH: &str = "topics = [{ filter = 't/#', direction = 'both', qos = 2 }]";
pub const WAYS: &str =
    "topics = [{ filter = 'up', qos = 2 }, { filter = 'down', direction = 'in', qos = 2 }]";
pub const V311: &str = "protocol_version = '3.1.1'";
pub const ROUND_TRIP: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Mosquitto5,
    Mosquitto311,
    Cluster,
}

pub const KINDS: [Kind; 3] = [Kind::Mosquitto5, Kind::Mosquitto311, Kind::Cluster];

/// An upstream behind a link that is down at first.
pub struct Hub {
    pub kind: Kind,
    pub wan: Wan,
    pub server: Server,
}

pub enum Server {
    Mosquitto(Box<Mosquitto>),
    Cluster(Cluster),
}

impl Hub {
    pub async fn start(kind: Kind) -> Self {
        Self::configured(kind, "", "").await
    }

    pub async fn configured(kind: Kind, conf: &str, toml: &str) -> Self {
        let (address, server) = if kind == Kind::Cluster {
            let cluster = Cluster::start(3, &format!("storage.shards = 2\n{toml}")).await;
            (cluster[0].setup.address(0), Server::Cluster(cluster))
        } else {
            let mosquitto = Mosquitto::start(conf).await;
            (mosquitto.address, Server::Mosquitto(mosquitto.into()))
        };
        Self { kind, wan: Wan::start(address, ROUND_TRIP, Weather::Down), server }
    }

    /// A `[[bridges]]` section that leads here.
    pub fn bridge(&self, more: &str) -> String {
        let version = if self.kind == Kind::Mosquitto311 { V311 } else { "" };
        bridge(self.wan.address, &format!("{version}\n{more}"))
    }

    /// In a cluster, to another node than the bridge's.
    pub async fn connect(&self, connect: Connect) -> Client {
        match &self.server {
            Server::Mosquitto(mosquitto) => mosquitto.connect(connect).await,
            Server::Cluster(cluster) => cluster[1].connect(connect).await,
        }
    }

    pub async fn subscriber(&self, filter: &str) -> Client {
        subscribed(self.connect(watcher()).await, filter).await
    }
}

/// A bridge called `hub` that is quick to try again.
pub fn bridge(to: SocketAddr, more: &str) -> String {
    bridge_at(&format!("mqtt://{to}"), more)
}

pub fn bridge_at(url: &str, more: &str) -> String {
    let id = if more.contains("client_id") { "" } else { "client_id = 'edge'" };
    format!(
        "[[bridges]]\nname = 'hub'\nurl = '{url}'\nmin_retry_delay = '10ms'\n\
         max_retry_delay = '50ms'\n{id}\n{more}\n"
    )
}

/// A clean client that takes as much as it is sent.
pub fn watcher() -> Connect {
    use keelmq_conformance::wire::Property::ReceiveMaximum;
    Connect::new(Version::V5, "").keep_alive(0).with(ReceiveMaximum(60_000))
}

pub async fn subscribed(mut client: Client, filter: &str) -> Client {
    client.subscribe(filter, 2).await.unwrap();
    client
}

pub async fn texts(client: &mut Client, count: usize) -> Vec<String> {
    let messages = client.receive_many(count).await.unwrap();
    messages.iter().map(|message| message.text().into_owned()).collect()
}

pub fn text(topic: &str, payload: &str) -> Publish {
    Publish::new(topic, payload).qos(1)
}

pub(crate) trait Edge {
    async fn until_state(&self, state: &str);
    /// Waits until the upstream has acknowledged the whole queue.
    async fn drained(&self) -> Session;
    async fn reload(&mut self, toml: &str);
}

impl Edge for Broker {
    async fn until_state(&self, state: &str) {
        let mut monitor = self.subscriber(watcher(), STATE, 0).await;
        while monitor.receive().await.unwrap().text() != state {}
    }

    async fn drained(&self) -> Session {
        self.session_where(SESSION, |session| session.queued == 0).await
    }

    async fn reload(&mut self, toml: &str) {
        let before = self.lines_with(&["reloaded"]).len();
        self.setup.configure(toml);
        self.signal(Signal::HUP);
        let is_done = async || self.lines_with(&["reloaded"]).get(before).map(drop).ok_or("none");
        eventually("a reload", is_done).await;
    }
}
