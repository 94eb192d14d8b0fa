//! `/api/v1/queues`: the groups of shared subscriptions, each with its backlog.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use keelmq_storage::admin::{BacklogsReport, Extent, GroupReport};
use keelmq_storage::policy::Dispatch;
use keelmq_storage::request::Request;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::error::{ApiError, await_store};
use super::metrics::Metrics;
use super::openapi::Routes;
use super::params::{Group, Page};
use super::scope::Scope;
use super::{drops, shards, streams};
use crate::api::{Emptied, Queue, QueueMember, QueuePage};
use crate::node::Node;

/// How long a scrape waits for the store. If it waited until Prometheus gave up, the node's own
/// metrics would be lost too.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(1);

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
    scope: Scope,
    Query(page): Query<Page>,
) -> Result<Json<QueuePage>, ApiError> {
    let (limit, after) = (page.limit()?, page.cursor::<String>()?);
    let mut all = in_scope(&shards::all_backlogs(&node).await?, &scope);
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
    scope: Scope,
    Group(group): Group,
) -> Result<Json<Queue>, ApiError> {
    let backlogs = shards::backlogs(&node, node.shard_of(&group)).await?;
    let found = by_group(&backlogs, |group| group).remove(&group);
    found.and_then(|it| localize(it, &scope)).map(Json).ok_or_else(no_group)
}

/// Delete a backlog that no member uses any more
///
/// It stops collecting, and what it holds counts as `session_ended` drops.
#[utoipa::path(delete, path = "/queues/{group}", tag = "queues",
    params(("group" = String, Path), Unused),
    responses((status = OK, description = "It is gone, on disk", body = Emptied)))]
async fn delete_queue(
    State(node): State<Arc<Node>>,
    Group(group): Group,
    scope: Scope,
    Query(Unused { filter }): Query<Unused>,
) -> Result<Json<Emptied>, ApiError> {
    let filter = scope.qualify(&filter);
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
    await_store(node.store.call(|reply| Request::DeleteBacklog(key, reply))).await?;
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
    Group(group): Group,
) -> Result<Json<Emptied>, ApiError> {
    let (shard, mut purged) = (node.shard_of(&group), None);
    for queue in shards::backlogs(&node, shard).await?.groups.iter().filter(|it| it.group == group)
    {
        *purged.get_or_insert(0) += shards::purge(&node, shard, &queue.extent).await?;
    }
    let purged = purged.ok_or_else(no_group)?;
    tracing::info!(group, purged, "purged a group's backlog for an operator");
    Ok(Json(Emptied { purged }))
}

pub fn no_group() -> ApiError {
    ApiError::not_found("no group of this name has members, a backlog or dead letters")
}

/// These cover the whole cluster. Clients choose the names of groups, so only the declared ones
/// have a label of their own.
pub async fn metrics(node: &Arc<Node>, metrics: &mut Metrics) {
    let backlogs = tokio::time::timeout(SCRAPE_TIMEOUT, shards::all_backlogs(node)).await;
    let (Ok(Ok(backlogs)), config) = (backlogs, node.config()) else { return };
    let elsewhere = backlogs.groups.iter().filter(|it| it.is_declared).map(|it| &*it.group);
    let own = Vec::from_iter(config.queues.iter().map(|it| it.qualified_group()));
    let declared = BTreeSet::from_iter(own.iter().map(String::as_str).chain(elsewhere));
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

/// The groups of a scope, by their local names.
fn in_scope(backlogs: &BacklogsReport, scope: &Scope) -> BTreeMap<String, Queue> {
    let own = by_group(backlogs, |group| group).into_values().filter_map(|it| localize(it, scope));
    own.map(|queue| (queue.group.clone(), queue)).collect()
}

/// `None` if the group is outside the scope.
fn localize(mut queue: Queue, scope: &Scope) -> Option<Queue> {
    queue.group = scope.localize_group(&queue.group)?.into();
    let of_members =
        queue.member_list.iter_mut().flat_map(|it| [&mut it.client_id, &mut it.filter]);
    for name in of_members.chain(&mut queue.filters).chain(&mut queue.unused_filters) {
        *name = scope.localize_own(name);
    }
    Some(queue)
}

/// Sums the backlogs whose groups have the same `label`.
fn by_group(backlogs: &BacklogsReport, label: impl Fn(&str) -> &str) -> BTreeMap<String, Queue> {
    let mut all = BTreeMap::<String, Queue>::new();
    for report in &backlogs.groups {
        add_backlog(all.entry(label(&report.group).into()).or_default(), report);
    }
    for (group, list) in backlogs.dead_letters.iter().filter(|(_, list)| list.depth > 0) {
        all.entry(label(group).into()).or_default().dead_letters += list.depth;
    }
    all.iter_mut().for_each(|(group, queue)| queue.group.clone_from(group));
    all
}

/// Adds the backlog of one filter to its group's sums.
fn add_backlog(queue: &mut Queue, report: &GroupReport) {
    let Extent { depth, bytes, oldest_age, drops, .. } = &report.extent;
    queue.filters.push(report.pattern.clone());
    queue.declared |= report.is_declared;
    if report.members == 0 && !report.is_named {
        queue.unused_filters.push(report.pattern.clone());
    }
    let dispatch = match report.dispatch {
        Dispatch::Spread => "spread",
        Dispatch::Sticky => "sticky",
        Dispatch::Single => "single",
    };
    queue.dispatch = Some(dispatch.into());
    queue.durable |= report.stores;
    queue.members += report.members;
    queue.connected += report.connected;
    queue.member_list.extend(report.listed.iter().map(|it| QueueMember {
        client_id: it.client_id.clone(),
        filter: report.pattern.clone(),
        connected: it.connected,
        inflight: it.inflight,
    }));
    (queue.depth, queue.bytes) = (queue.depth + depth, queue.bytes + bytes);
    queue.inflight += report.inflight;
    queue.blocked += report.blocked;
    let ages = queue.oldest_age_seconds.into_iter().chain(oldest_age.map(|it| it.as_secs_f64()));
    queue.oldest_age_seconds = ages.reduce(f64::max);
    queue.redeliveries += report.redeliveries;
    queue.dead_lettered += report.dead_lettered;
    queue.dropped.add(&drops::by_cause(drops));
}
