//! `/api/v1/stats`: what each node has counted since it started. It needs no shard to be up.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use keelmq_storage::{DropCause, Drops, disk};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::metrics::Sample;
use super::{Metrics, Routes, health};
use crate::inquiry::Inquiry;
use crate::node::Node;
use crate::stats::{BOUNDS_SECS, Counter, Latency, Snapshot};

#[derive(Serialize, ToSchema)]
pub struct Stats {
    /// The sums over `nodes`. They fall when a node restarts or does not answer.
    pub total: Counts,
    pub nodes: Vec<NodeStats>,
    /// The nodes that have not answered.
    pub unanswered: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NodeStats {
    node: String,
    version: String,
    uptime_seconds: f64,
    /// Why it is not ready, if it is not.
    problem: Option<String>,
    /// Whether it refuses publishes that need storing.
    pub low_on_space: bool,
    /// Those of the data folder's volume.
    disk_free_bytes: Option<u64>,
    disk_size_bytes: Option<u64>,
    #[serde(flatten)]
    counts: Counts,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    pub connections: u64,
    pub clean_sessions: u64,
    pub clean_subscriptions: u64,
    connections_accepted: u64,
    /// PUBLISH packets.
    messages_received: u64,
    messages_sent: u64,
    packets_received: u64,
    packets_sent: u64,
    bytes_received: u64,
    bytes_sent: u64,
    /// Of the messages that were in no stored queue.
    #[serde(flatten)]
    pub dropped: Dropped,
    commit_latency: Histogram,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Dropped {
    pub dropped: u64,
    /// Only the causes that have occurred.
    dropped_by_cause: BTreeMap<String, u64>,
}

/// How long publishes have waited for their commit. About one in each commit is timed.
#[derive(Serialize, Deserialize, ToSchema)]
struct Histogram {
    /// The upper bound of each bucket but the last.
    bounds_seconds: Vec<f64>,
    /// The count in each bucket alone.
    counts: Vec<u64>,
    sum_seconds: f64,
}

#[derive(Serialize, Deserialize)]
pub struct ReadStats {}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_stats))
}

/// Each node's traffic, commit latency and disk
#[utoipa::path(get, path = "/stats", tag = "status",
    responses((status = OK, description = "The counters", body = Stats)))]
async fn get_stats(State(node): State<Arc<Node>>) -> Json<Stats> {
    Json(Stats::gather(&node).await)
}

pub async fn metrics(node: &Arc<Node>, metrics: &mut Metrics) {
    let stats = ReadStats {}.answer(node).await;
    stats.add_gauges(metrics);
    let counts = &stats.counts;
    metrics.gauge("connections", "Connected clients.", counts.connections);
    metrics.gauge(
        "clean_sessions",
        "Connected clients with a clean session.",
        counts.clean_sessions,
    );
    metrics.gauge(
        "clean_subscriptions",
        "Subscriptions of clean sessions.",
        counts.clean_subscriptions,
    );
    for (name, help, count) in [
        ("connections_accepted", "Connections accepted.", counts.connections_accepted),
        ("messages_received", "PUBLISH packets received.", counts.messages_received),
        ("messages_sent", "PUBLISH packets sent.", counts.messages_sent),
        ("packets_received", "MQTT packets received.", counts.packets_received),
        ("packets_sent", "MQTT packets sent.", counts.packets_sent),
        ("received_bytes", "Bytes of MQTT packets received.", counts.bytes_received),
        ("sent_bytes", "Bytes of MQTT packets sent.", counts.bytes_sent),
    ] {
        metrics.counter(name, help, count);
    }
    let help = "Messages that this node has dropped outside the stored queues.";
    counts.dropped.add_to("messages_dropped", help, metrics);
    let Histogram { bounds_seconds, counts, sum_seconds } = &counts.commit_latency;
    let bounds = bounds_seconds.iter().copied().chain([f64::INFINITY]);
    let sample = Sample::Histogram(*sum_seconds, bounds.zip(counts.iter().copied()).collect());
    metrics.histogram("commit_latency_seconds", "Time from a publish to its commit.", sample);
}

impl Stats {
    pub async fn gather(node: &Arc<Node>) -> Self {
        let answers = node.ask_all(ReadStats {}).await;
        let (mut total, unanswered) = (Counts::default(), answers.unanswered());
        let nodes = Vec::from_iter(answers.given.into_iter().map(|(_, stats)| stats));
        nodes.iter().for_each(|node| total.add(&node.counts));
        Self { total, nodes, unanswered }
    }
}

impl Inquiry for ReadStats {
    const NAME: &str = "stats";
    type Answer = NodeStats;

    async fn answer(self, node: &Arc<Node>) -> NodeStats {
        let Snapshot { totals, traffic, latency } = Snapshot::of_workers(node).await;
        let volume = disk::volume(&node.data_dir).ok().filter(|it| it.total_bytes < u64::MAX);
        NodeStats {
            node: node.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: node.started.elapsed().as_secs_f64(),
            problem: health::problem(node).await,
            low_on_space: node.store.is_low_on_space(),
            disk_free_bytes: volume.as_ref().map(|it| it.free_bytes),
            disk_size_bytes: volume.as_ref().map(|it| it.total_bytes),
            counts: Counts {
                connections: node.registry.len() as u64,
                clean_sessions: totals.sessions,
                clean_subscriptions: totals.subscriptions,
                connections_accepted: traffic[Counter::Connections],
                messages_received: traffic[Counter::PublishesReceived],
                messages_sent: traffic[Counter::PublishesSent],
                packets_received: traffic[Counter::PacketsReceived],
                packets_sent: traffic[Counter::PacketsSent],
                bytes_received: traffic[Counter::BytesReceived],
                bytes_sent: traffic[Counter::BytesSent],
                dropped: Dropped::from(&totals.drops),
                commit_latency: latency.into(),
            },
        }
    }
}

impl NodeStats {
    fn add_gauges(&self, metrics: &mut Metrics) {
        let about = metrics.gauge("node_info", "The node's name and version.", 1);
        about.label("node", &self.node).label("version", &self.version);
        metrics.gauge("ready", "Whether /readyz answers 200.", self.problem.is_none());
        metrics.gauge("uptime_seconds", "Time since the start.", self.uptime_seconds);
        let help = "Whether publishes that need storing are refused.";
        metrics.gauge("disk_low_on_space", help, self.low_on_space);
        if let Some((free, size)) = self.disk_free_bytes.zip(self.disk_size_bytes) {
            metrics.gauge("disk_free_bytes", "Free space on the data folder's volume.", free);
            metrics.gauge("disk_size_bytes", "The size of the data folder's volume.", size);
        }
    }
}

impl Counts {
    fn add(&mut self, other: &Self) {
        self.connections += other.connections;
        self.clean_sessions += other.clean_sessions;
        self.clean_subscriptions += other.clean_subscriptions;
        self.connections_accepted += other.connections_accepted;
        self.messages_received += other.messages_received;
        self.messages_sent += other.messages_sent;
        self.packets_received += other.packets_received;
        self.packets_sent += other.packets_sent;
        self.bytes_received += other.bytes_received;
        self.bytes_sent += other.bytes_sent;
        self.dropped.add(&other.dropped);
        let (latency, more) = (&mut self.commit_latency, &other.commit_latency);
        latency.counts.iter_mut().zip(&more.counts).for_each(|(sum, count)| *sum += count);
        latency.sum_seconds += more.sum_seconds;
    }
}

impl Dropped {
    pub fn add(&mut self, other: &Self) {
        self.dropped += other.dropped;
        for (cause, count) in &other.dropped_by_cause {
            *self.dropped_by_cause.entry(cause.clone()).or_default() += count;
        }
    }

    /// Every cause has a series from the start, or a rate would miss its first drops.
    pub fn add_to(&self, name: &'static str, help: &'static str, metrics: &mut Metrics) {
        for cause in DropCause::ALL.iter().map(|cause| cause.name()) {
            let count = self.dropped_by_cause.get(cause).copied().unwrap_or(0);
            metrics.counter(name, help, count).label("cause", cause);
        }
    }
}

impl From<&Drops> for Dropped {
    fn from(drops: &Drops) -> Self {
        let by_cause = drops.iter().map(|(cause, count)| (cause.name().into(), count));
        Self { dropped: drops.total(), dropped_by_cause: by_cause.collect() }
    }
}

impl From<Latency> for Histogram {
    fn from(Latency { counts, sum }: Latency) -> Self {
        let (bounds_seconds, sum_seconds) = (BOUNDS_SECS.into(), sum.as_secs_f64());
        Self { bounds_seconds, counts: counts.into(), sum_seconds }
    }
}

impl Default for Histogram {
    fn default() -> Self {
        Latency::default().into()
    }
}
