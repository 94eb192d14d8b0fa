//! `/api/v1/bridges`: each bridge's link, from the node that runs it, joined with its queue.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use futures_util::future::join_all;
use keelmq_storage::{BridgeReport, Finding, Inspection, Intervention, Request, ShardId, ShardSet};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::stats::Dropped;
use super::{ApiError, Metrics, Routes, connections, publish, retained, shards};
use crate::bridge::{self, SESSION_PREFIX, session_id};
use crate::inquiry::Inquiry;
use crate::node::Node;

/// The links are shown also while the store does not answer.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(2);

/// A scrape asks the store for other things too, and has a deadline of its own.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Serialize, ToSchema)]
struct Bridges {
    /// In the config's order, and then those that were removed.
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
    /// What the upstream has yet to acknowledge. `null`, like the next three, if the store is down.
    queued: Option<u64>,
    queued_bytes: Option<u64>,
    /// How many messages it has set aside, in both directions.
    dead_letters: Option<u64>,
    /// Also `null` if the queue is empty.
    oldest_age_seconds: Option<f64>,
}

/// The counts are since the nodes started.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct BridgeLink {
    name: String,
    /// The one in use, or else the first. `null`, like `state_seconds`, if it was removed.
    url: Option<String>,
    state: BridgeState,
    /// How long it has been in that state.
    state_seconds: Option<f64>,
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

#[derive(
    Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
enum BridgeState {
    /// No config has it, and its queue is kept.
    Removed,
    /// No node runs it at the moment.
    #[default]
    Standby,
    Connecting,
    Connected,
}

/// What has gone with a bridge.
#[derive(Serialize, ToSchema)]
struct DeletedBridge {
    queued: u64,
    dead_letters: u64,
}

#[derive(Serialize, Deserialize)]
pub struct ReadBridges {}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_bridges)).routes(routes!(delete_bridge))
}

/// The bridges, with their links and queues
#[utoipa::path(get, path = "/bridges", tag = "bridges",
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
    Json(Bridges { bridges: with_queues(&node, links, QUEUE_TIMEOUT).await, unanswered })
}

/// Delete what is kept of a bridge that no node's config has
///
/// Its queue counts as `session_ended` drops. Its session at the upstream stays.
#[utoipa::path(delete, path = "/bridges/{name}", tag = "bridges", params(("name" = String, Path)),
    responses((status = OK, description = "It is gone, on disk", body = DeletedBridge)))]
async fn delete_bridge(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
) -> Result<Json<DeletedBridge>, ApiError> {
    let answers = node.ask_all(ReadBridges {}).await;
    connections::all_have_answered(&answers)?;
    let has_it = |(_, links): &&(String, Vec<BridgeLink>)| links.iter().any(|it| it.name == name);
    if let Some((owner, _)) = answers.given.iter().find(has_it) {
        let why = format!("the config of {owner} has this bridge; remove it there first");
        return Err(ApiError::conflict(why));
    }
    let BridgeReport { key, session, dead_letters, .. } = find_session(&node, &name).await?;
    if session.connected {
        return Err(ApiError::conflict("a node still runs this bridge; try again in a moment"));
    }
    shards::intervene(&node, key, Intervention::End).await?;
    tracing::info!(
        bridge = name,
        queued = session.queued,
        dead_letters,
        "deleted a bridge for an operator"
    );
    publish::send(&node, vec![retained::empty_message(&bridge::state_topic(&name))]).await?;
    Ok(Json(DeletedBridge { queued: session.queued, dead_letters }))
}

pub async fn find_session(node: &Node, name: &str) -> Result<BridgeReport, ApiError> {
    let id = session_id(name);
    let found =
        read_shard(node, node.shard_of(&id)).await?.into_iter().find(|it| *it.client_id == id);
    found.ok_or_else(|| ApiError::not_found("no bridge has this name"))
}

/// Only the node that runs a bridge shows its queue, so a sum over the nodes is right. No node runs
/// one that was removed, so each shows that, under a name of its own.
pub async fn metrics(node: &Arc<Node>, metrics: &mut Metrics) {
    let links = ReadBridges {}.answer(node).await;
    for link in &links {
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
    }
    for Bridge { link, queued, queued_bytes, dead_letters, oldest_age_seconds, .. } in
        with_queues(node, links, SCRAPE_TIMEOUT).await
    {
        let (Some(queued), Some(bytes), Some(dead_letters)) = (queued, queued_bytes, dead_letters)
        else {
            continue;
        };
        let name = &link.name;
        if link.state == BridgeState::Removed {
            let help = "Queued messages and dead letters of a bridge that the config lacks.";
            metrics
                .gauge("bridge_removed_messages", help, queued + dead_letters)
                .label("bridge", name);
        }
        if link.node.is_none() {
            continue;
        }
        for (metric, help, value) in [
            ("bridge_queued_messages", "Messages in its queue.", queued),
            ("bridge_queued_bytes", "Their size.", bytes),
            ("bridge_dead_letters", "Messages that it has set aside.", dead_letters),
        ] {
            metrics.gauge(metric, help, value).label("bridge", name);
        }
        let age = oldest_age_seconds.unwrap_or(0.0);
        metrics
            .gauge("bridge_oldest_age_seconds", "The age of the first.", age)
            .label("bridge", name);
        let help = "Messages that it has dropped, in either direction.";
        metrics
            .counter("bridge_messages_dropped", help, link.dropped.dropped)
            .label("bridge", name);
    }
}

/// Names the queues of bridges that the broker was started without.
pub async fn warn_of_orphans(node: Arc<Node>) {
    node.leased().await;
    node.bridges.started().await;
    for (name, stored) in read_all(&node, Duration::MAX).await.0 {
        if node.bridges.of_session(&stored.client_id).is_none() {
            bridge::warn_of_removed(&name);
        }
    }
}

/// Also has the queues that belong to none of `links`.
async fn with_queues(node: &Node, mut links: Vec<BridgeLink>, timeout: Duration) -> Vec<Bridge> {
    let (mut all, answered) = read_all(node, timeout).await;
    let missing = all.iter().filter(|(name, _)| links.iter().all(|link| link.name != **name));
    links.extend(Vec::from_iter(missing.map(|(name, stored)| BridgeLink::missing(name, stored))));
    let join = |mut link: BridgeLink| {
        let (session, stored) = (session_id(&link.name), all.remove(&link.name));
        stored.iter().for_each(|it| link.dropped.add(&Dropped::from(&it.session.drops)));
        let is_known = answered.contains(node.shard_of(&session));
        let count = |of: fn(&BridgeReport) -> u64| is_known.then(|| stored.as_ref().map_or(0, of));
        Bridge {
            link,
            session,
            queued: count(|it| it.session.queued),
            queued_bytes: count(|it| it.session.queued_bytes),
            dead_letters: count(|it| it.dead_letters),
            oldest_age_seconds: stored.and_then(|it| Some(it.session.oldest_age?.as_secs_f64())),
        }
    };
    links.into_iter().map(join).collect()
}

/// By name, and with the shards that have answered in time.
async fn read_all(node: &Node, timeout: Duration) -> (BTreeMap<String, BridgeReport>, ShardSet) {
    let read = |shard| async move {
        Some((shard, tokio::time::timeout(timeout, read_shard(node, shard)).await.ok()?.ok()?))
    };
    let answers = join_all(ShardId::all(node.shards).map(read)).await;
    let answered = answers.iter().flatten().map(|(shard, _)| *shard).collect();
    let all = answers.into_iter().flatten().flat_map(|(_, found)| found);
    let named = all.filter_map(|it| Some((it.client_id.strip_prefix(SESSION_PREFIX)?.into(), it)));
    (named.collect(), answered)
}

async fn read_shard(node: &Node, shard: ShardId) -> Result<Vec<BridgeReport>, ApiError> {
    let question = Box::new(Inspection::Bridges(SESSION_PREFIX.into()));
    match ApiError::timely(node.store.call(|it| Request::Inspect(shard, question, it))).await? {
        Finding::Bridges(found) => Ok(found),
        _ => Err(ApiError::unavailable("a shard has answered another question")),
    }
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
            url: Some(tally.url.clone()),
            state,
            state_seconds: Some(tally.since.elapsed().as_secs_f64()),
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

    /// For a queue that none of the configs which were asked has.
    fn missing(name: &str, stored: &BridgeReport) -> Self {
        let link = Self { name: name.into(), ..Self::default() };
        // A node that was not asked, or has not answered, runs it.
        if stored.session.connected {
            return link;
        }
        let problem = format!(
            "the config lacks it, and its queue goes on filling; put it back, or drop its queue \
             and dead letters with `keelmq bridges delete {name}`"
        );
        Self { state: BridgeState::Removed, problem: Some(problem), ..link }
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
