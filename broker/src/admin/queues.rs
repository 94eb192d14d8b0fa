//! `/api/v1/queues`: the groups of shared subscriptions, each with its backlog.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, State};
use keelmq_storage::{
    Backlogs, Dispatch, DropCause, Extent, GroupReport, Intervention, Request, ShardId,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::params::Page;
use super::stats::Dropped;
use super::{ApiError, Metrics, Routes, shards, streams};
use crate::node::Node;

/// A scrape that waited longer for the store would be given up, with the node's own metrics.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Serialize, ToSchema)]
struct QueuePage {
    queues: Vec<Queue>,
    next: Option<String>,
}

/// The sums over all filters of one group.
#[derive(Default, Serialize, ToSchema)]
struct Queue {
    group: String,
    /// Each has a backlog of its own.
    filters: Vec<String>,
    /// Whether it has a `[[queues]]` section, so that its backlogs outlive their members.
    declared: bool,
    /// The filters that have no member, and that no config names. These can be deleted.
    unused_filters: Vec<String>,
    /// `spread`, `sticky` or `single`. `null` if only dead letters are left of the group.
    dispatch: Option<&'static str>,
    /// Whether it has a backlog. If not, its clean members take turns.
    durable: bool,
    /// Its subscriptions, and those of them that have a connection.
    members: u64,
    connected: u64,
    /// Up to 100 for each filter.
    member_list: Vec<QueueMember>,
    /// The messages that no member has acknowledged, those in flight included.
    depth: u64,
    bytes: u64,
    inflight: u64,
    /// Those that wait because no member may read them, or takes packets of their size.
    blocked: u64,
    oldest_age_seconds: Option<f64>,
    /// How often a message has come back unacknowledged, to be sent again.
    redeliveries: u64,
    /// How many dead letters it has made, and how many of those are listed.
    dead_lettered: u64,
    dead_letters: u64,
    /// Dead letters included.
    #[serde(flatten)]
    dropped: Dropped,
}

#[derive(Serialize, ToSchema)]
struct QueueMember {
    client_id: String,
    filter: String,
    connected: bool,
    inflight: u64,
}

#[derive(Serialize, ToSchema)]
pub struct Emptied {
    pub purged: u64,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Unused {
    /// One of the group's `unused_filters`.
    filter: String,
}

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_queues))
        .routes(routes!(get_queue, delete_queue))
        .routes(routes!(purge_queue))
}

/// The groups that have members, a backlog or dead letters, by name
#[utoipa::path(get, path = "/queues", tag = "queues", params(Page),
    responses((status = OK, description = "A page", body = QueuePage)))]
async fn list_queues(
    State(node): State<Arc<Node>>,
    Query(page): Query<Page>,
) -> Result<Json<QueuePage>, ApiError> {
    let (limit, after) = (page.limit()?, page.cursor::<String>()?);
    let mut all = by_group(&shards::all_backlogs(&node).await?, |group| group);
    let after = after.map_or(Bound::Unbounded, Bound::Excluded);
    let mut rest = all.extract_if((after, Bound::Unbounded), |_, _| true).map(|(_, queue)| queue);
    let queues = Vec::from_iter(rest.by_ref().take(limit));
    let next = rest.next().and(queues.last()).map(|last| Page::next(&last.group));
    Ok(Json(QueuePage { queues, next }))
}

/// One group
#[utoipa::path(get, path = "/queues/{group}", tag = "queues", params(("group" = String, Path)),
    responses((status = OK, description = "The group", body = Queue)))]
async fn get_queue(
    State(node): State<Arc<Node>>,
    Path(group): Path<String>,
) -> Result<Json<Queue>, ApiError> {
    let backlogs = shards::backlogs(&node, node.shard_of(&group)).await?;
    by_group(&backlogs, |group| group).remove(&group).map(Json).ok_or_else(no_group)
}

/// Delete a backlog that no member uses any more
///
/// It stops collecting, and what it holds counts as `session_ended` drops.
#[utoipa::path(delete, path = "/queues/{group}", tag = "queues",
    params(("group" = String, Path), Unused),
    responses((status = OK, description = "It is gone, on disk", body = Emptied)))]
async fn delete_queue(
    State(node): State<Arc<Node>>,
    Path(group): Path<String>,
    Query(Unused { filter }): Query<Unused>,
) -> Result<Json<Emptied>, ApiError> {
    let find = async || {
        let all = shards::backlogs(&node, node.shard_of(&group)).await?.groups;
        Ok::<_, ApiError>(all.into_iter().find(|it| it.group == group && it.pattern == filter))
    };
    let queue = find().await?;
    let queue = queue.ok_or_else(|| ApiError::not_found("the group has no such filter"))?;
    if queue.is_named {
        return Err(ApiError::conflict("a [[queues]] section names this filter; remove it first"));
    }
    let Extent { key, depth: purged, .. } = queue.extent;
    ApiError::timely(node.store.call(|reply| Request::DeleteBacklog(key, reply))).await?;
    if find().await?.is_some_and(|it| it.extent.key == key) {
        return Err(ApiError::conflict(
            "it has members; unsubscribe them, or delete their sessions",
        ));
    }
    tracing::info!(group, filter, purged, "deleted a group's backlog for an operator");
    Ok(Json(Emptied { purged }))
}

/// Purge a group's backlog
///
/// What it holds now counts as `purged` drops, except for the messages that are in flight.
#[utoipa::path(delete, path = "/queues/{group}/messages", tag = "queues",
    params(("group" = String, Path)),
    responses((status = OK, description = "They are gone, on disk", body = Emptied)))]
async fn purge_queue(
    State(node): State<Arc<Node>>,
    Path(group): Path<String>,
) -> Result<Json<Emptied>, ApiError> {
    let (shard, mut purged) = (node.shard_of(&group), None);
    for queue in shards::backlogs(&node, shard).await?.groups.iter().filter(|it| it.group == group)
    {
        *purged.get_or_insert(0) += purge(&node, shard, &queue.extent).await?;
    }
    let purged = purged.ok_or_else(no_group)?;
    tracing::info!(group, purged, "purged a group's backlog for an operator");
    Ok(Json(Emptied { purged }))
}

/// Drops what a backlog held at `first`, a step at a time. Returns how many messages that were.
pub async fn purge(node: &Node, shard: ShardId, first: &Extent) -> Result<u64, ApiError> {
    let (count, mut last) = (|it: &Extent| it.drops.of(DropCause::Purged), first.clone());
    loop {
        shards::intervene(node, first.key, Intervention::Purge(first.end)).await?;
        let Backlogs { groups, dead_letters, streams, .. } = shards::backlogs(node, shard).await?;
        let all =
            groups.into_iter().map(|it| it.extent).chain(streams.into_iter().map(|it| it.extent));
        let found =
            all.chain(dead_letters.into_iter().map(|it| it.1)).find(|it| it.key == first.key);
        // One that nothing else keeps ends with its last message.
        let Some(now) = found else { return Ok(count(&last) + last.depth - count(first)) };
        if count(&now) - count(&last) < Intervention::PURGE_STEP {
            return Ok(count(&now) - count(first));
        }
        last = now;
    }
}

pub fn no_group() -> ApiError {
    ApiError::not_found("no group of this name has members, a backlog or dead letters")
}

/// These cover the whole cluster. Clients choose the names of groups, so only the declared ones
/// have a label of their own.
pub async fn metrics(node: &Arc<Node>, metrics: &mut Metrics) {
    let backlogs = tokio::time::timeout(SCRAPE_TIMEOUT, shards::all_backlogs(node)).await;
    let config = node.call(0, |worker| worker.config.clone()).await;
    let (Ok(Ok(backlogs)), Some(config)) = (backlogs, config) else { return };
    let elsewhere = backlogs.groups.iter().filter(|it| it.is_declared).map(|it| &*it.group);
    let declared = BTreeSet::from_iter(config.queues.iter().map(|it| &*it.group).chain(elsewhere));
    let mut queues = by_group(&backlogs, |group| if declared.contains(group) { group } else { "" });
    for group in declared.into_iter().chain([""]) {
        let queue = queues.remove(group).unwrap_or_default();
        for (name, help, value) in [
            ("queue_messages", "Messages that no member of a group has acknowledged.", queue.depth),
            ("queue_bytes", "Their size.", queue.bytes),
            ("queue_inflight_messages", "Those of them that members hold.", queue.inflight),
            ("queue_blocked_messages", "Those that no member can take.", queue.blocked),
            ("queue_connected_members", "Members with a connection.", queue.connected),
            ("queue_dead_letters", "Dead letters that can be sent back.", queue.dead_letters),
        ] {
            metrics.gauge(name, help, value).label("group", group);
        }
        let age = queue.oldest_age_seconds.unwrap_or(0.0);
        metrics
            .gauge("queue_oldest_message_age_seconds", "In a group's backlog.", age)
            .label("group", group);
        for (name, help, count) in [
            ("queue_redeliveries", "Messages that came back unacknowledged.", queue.redeliveries),
            ("queue_dead_lettered", "Dead letters made.", queue.dead_lettered),
        ] {
            metrics.counter(name, help, count).label("group", group);
        }
    }
    streams::metrics(&backlogs.streams, metrics);
    metrics.gauge("delayed_messages", "Messages that wait for their time.", backlogs.delayed);
}

/// Sums the backlogs whose groups have the same `label`.
fn by_group(backlogs: &Backlogs, label: impl Fn(&str) -> &str) -> BTreeMap<String, Queue> {
    let mut all = BTreeMap::<String, Queue>::new();
    for report in &backlogs.groups {
        all.entry(label(&report.group).into()).or_default().add(report);
    }
    for (group, list) in backlogs.dead_letters.iter().filter(|(_, list)| list.depth > 0) {
        all.entry(label(group).into()).or_default().dead_letters += list.depth;
    }
    all.iter_mut().for_each(|(group, queue)| queue.group.clone_from(group));
    all
}

impl Queue {
    fn add(&mut self, report: &GroupReport) {
        let Extent { depth, bytes, oldest_age, drops, .. } = &report.extent;
        self.filters.push(report.pattern.clone());
        self.declared |= report.is_declared;
        if report.members == 0 && !report.is_named {
            self.unused_filters.push(report.pattern.clone());
        }
        self.dispatch = Some(match report.dispatch {
            Dispatch::Spread => "spread",
            Dispatch::Sticky => "sticky",
            Dispatch::Single => "single",
        });
        self.durable |= report.stores;
        self.members += report.members;
        self.connected += report.connected;
        self.member_list.extend(report.listed.iter().map(|it| QueueMember {
            client_id: it.client_id.clone(),
            filter: report.pattern.clone(),
            connected: it.connected,
            inflight: it.inflight,
        }));
        (self.depth, self.bytes) = (self.depth + depth, self.bytes + bytes);
        self.inflight += report.inflight;
        self.blocked += report.blocked;
        let ages = self.oldest_age_seconds.into_iter().chain(oldest_age.map(|it| it.as_secs_f64()));
        self.oldest_age_seconds = ages.reduce(f64::max);
        self.redeliveries += report.redeliveries;
        self.dead_lettered += report.dead_lettered;
        self.dropped.add(&drops.into());
    }
}
