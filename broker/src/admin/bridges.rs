//! `/api/v1/bridges`: each bridge's link, from the node that runs it, joined with its queue.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use keelmq_storage::{Listing, Order, Rank, Request, SessionReport};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::stats::Dropped;
use super::{Metrics, Routes, shards};
use crate::bridge::{self, SESSION_PREFIX};
use crate::inquiry::Inquiry;
use crate::node::Node;

/// The links are shown also while the store does not answer.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(2);

const MAX_ORPHANS: usize = 1000;

#[derive(Serialize, ToSchema)]
struct Bridges {
    /// In the config's order.
    bridges: Vec<Bridge>,
    /// The nodes that have not answered.
    unanswered: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct Bridge {
    #[serde(flatten)]
    link: BridgeLink,
    /// The client id under which `/sessions` shows its queue.
    session: String,
    /// What the upstream has yet to acknowledge. `null`, like the next two, if the store is down.
    queued: Option<u64>,
    queued_bytes: Option<u64>,
    /// Also `null` if the queue is empty.
    oldest_age_seconds: Option<f64>,
}

/// The counts are since the nodes started.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct BridgeLink {
    name: String,
    /// The one in use, or else the first.
    url: String,
    state: BridgeState,
    /// How long it has been in that state.
    state_seconds: f64,
    /// The node that runs it, if any does.
    node: Option<String>,
    /// `5` or `3.1.1`, while it is connected.
    protocol_version: Option<String>,
    /// Why the link is down, or what it lacks.
    problem: Option<String>,
    connects: u64,
    /// PUBLISH packets, resends included.
    sent: u64,
    received: u64,
    /// Messages that were not carried back to a broker that they had passed.
    looped: u64,
    #[serde(flatten)]
    dropped: Dropped,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum BridgeState {
    /// No node runs it at the moment.
    Standby,
    Connecting,
    Connected,
}

#[derive(Serialize, Deserialize)]
pub struct ReadBridges {}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_bridges))
}

/// The bridges, with their links and queues
#[utoipa::path(get, path = "/bridges", tag = "status",
    responses((status = OK, description = "The bridges", body = Bridges)))]
async fn get_bridges(State(node): State<Arc<Node>>) -> Json<Bridges> {
    let answers = node.ask_all(ReadBridges {}).await;
    let (unanswered, mut links) = (answers.unanswered(), Vec::<BridgeLink>::new());
    for link in answers.given.into_iter().flat_map(|(_, links)| links) {
        match links.iter_mut().find(|known| known.name == link.name) {
            Some(known) => known.join(link),
            None => links.push(link),
        }
    }
    Json(Bridges { bridges: with_queues(&node, links).await, unanswered })
}

/// Only the node that runs a bridge shows its queue, so a sum over the nodes is right.
pub async fn metrics(node: &Arc<Node>, metrics: &mut Metrics) {
    let (mut running, links) = (Vec::new(), ReadBridges {}.answer(node).await);
    for link in links {
        let (name, is_up) = (&link.name, link.state == BridgeState::Connected);
        metrics.gauge("bridge_up", "Whether this node has the link.", is_up).label("bridge", name);
        for (metric, help, count) in [
            ("bridge_connects", "Links that have come up.", link.connects),
            ("bridge_messages_sent", "PUBLISH packets sent upstream.", link.sent),
            ("bridge_messages_received", "PUBLISH packets from upstream.", link.received),
            ("bridge_messages_looped", "Messages kept from going round a loop.", link.looped),
        ] {
            metrics.counter(metric, help, count).label("bridge", name);
        }
        running.extend(link.node.is_some().then_some(link));
    }
    for Bridge { link, queued, queued_bytes, oldest_age_seconds, .. } in
        with_queues(node, running).await
    {
        let (name, Some((queued, bytes))) = (&link.name, queued.zip(queued_bytes)) else {
            continue;
        };
        let age = oldest_age_seconds.unwrap_or(0.0);
        metrics
            .gauge("bridge_queued_messages", "Messages in its queue.", queued)
            .label("bridge", name);
        metrics.gauge("bridge_queued_bytes", "Their size.", bytes).label("bridge", name);
        metrics
            .gauge("bridge_oldest_age_seconds", "The age of the first.", age)
            .label("bridge", name);
        let help = "Messages that it has dropped, in either direction.";
        metrics
            .counter("bridge_messages_dropped", help, link.dropped.dropped)
            .label("bridge", name);
    }
}

/// Names the queues of bridges that the broker was started without. They go on filling.
pub async fn warn_of_orphans(node: Arc<Node>) {
    node.leased().await;
    node.bridges.started().await;
    let rank = |id: String| Some(Rank { weight: Reverse(0), client_id: id.into() });
    let mut listing = Listing {
        order: Order::ClientId,
        search: SESSION_PREFIX.into(),
        only_behind: false,
        limit: MAX_ORPHANS,
        after: rank(SESSION_PREFIX.into()),
        before: rank(format!("{SESSION_PREFIX}{}", char::MAX)),
    };
    let mut found = Vec::new();
    _ = shards::rank(&node, &mut listing, &mut found).await;
    for session in found.iter().map(|rank| &*rank.client_id) {
        if node.bridges.of_session(session).is_none() {
            tracing::warn!(session, "keeping the queue of a bridge that the config lacks");
        }
    }
}

async fn with_queues(node: &Node, links: Vec<BridgeLink>) -> Vec<Bridge> {
    let (mut bridges, deadline) = (Vec::new(), tokio::time::Instant::now() + QUEUE_TIMEOUT);
    for mut link in links {
        let session = format!("{SESSION_PREFIX}{}", link.name);
        let read = node.store.call(|reply| Request::ReadSession(session.clone(), reply));
        let stored = tokio::time::timeout_at(deadline, read).await.ok().and_then(Result::ok);
        let stored: Option<SessionReport> = stored.map(Option::unwrap_or_default);
        stored.iter().for_each(|stored| link.dropped.add(&Dropped::from(&stored.drops)));
        bridges.push(Bridge {
            link,
            session,
            queued: stored.as_ref().map(|it| it.queued),
            queued_bytes: stored.as_ref().map(|it| it.queued_bytes),
            oldest_age_seconds: stored.and_then(|it| it.oldest_age).map(|age| age.as_secs_f64()),
        });
    }
    bridges
}

impl Inquiry for ReadBridges {
    const NAME: &str = "bridges";
    type Answer = Vec<BridgeLink>;

    async fn answer(self, node: &Arc<Node>) -> Vec<BridgeLink> {
        node.bridges.statuses().iter().map(|status| BridgeLink::of(status, node)).collect()
    }
}

impl BridgeLink {
    fn of(status: &bridge::Status, node: &Node) -> Self {
        let tally = status.tally();
        let (state, version) = match tally.state {
            bridge::State::Standby => (BridgeState::Standby, None),
            bridge::State::Connecting => (BridgeState::Connecting, None),
            bridge::State::Connected(version) => (BridgeState::Connected, Some(version)),
        };
        Self {
            name: status.name.clone(),
            url: tally.url.clone(),
            state,
            state_seconds: tally.since.elapsed().as_secs_f64(),
            node: (state != BridgeState::Standby).then(|| node.name.clone()),
            protocol_version: version.map(|version| version.to_string()),
            problem: tally.problem.clone(),
            connects: tally.connects,
            sent: tally.sent,
            received: tally.received,
            looped: tally.looped,
            dropped: Dropped::from(&tally.drops),
        }
    }

    /// Keeps the word of the node that runs it, and adds up what each has counted.
    fn join(&mut self, mut other: Self) {
        if other.state > self.state {
            std::mem::swap(self, &mut other);
        }
        self.connects += other.connects;
        self.sent += other.sent;
        self.received += other.received;
        self.looped += other.looped;
        self.dropped.add(&other.dropped);
    }
}
