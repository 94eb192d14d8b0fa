//! `/api/v1/cluster`: the cluster as this node sees it, and orders to it.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use keelmq_cluster::{NodeStatus, Order, ShardStatus, Standing};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{ApiError, Metrics, Routes};
use crate::node::Node;

const ORDER_TIMEOUT: Duration = Duration::from_secs(10);

const STATES: [&str; 6] = ["serving", "joining", "down", "replaced", "draining", "removed"];

#[derive(Serialize, ToSchema)]
struct Cluster {
    /// Its id, unless the node is looking for a cluster.
    cluster: Option<String>,
    /// The node that answers.
    node: String,
    /// Whether it has left the cluster.
    left: bool,
    /// Why it is not ready, if it is not.
    problem: Option<String>,
    replicas: u8,
    /// How many more nodes can fail, whichever they are, without stopping a shard.
    tolerated_failures: usize,
    nodes: Vec<Member>,
    shards: Vec<Shard>,
}

#[derive(Serialize, ToSchema)]
struct Member {
    name: String,
    address: String,
    /// `serving`, `joining`, `down`, `replaced`, `draining` or `removed`.
    state: &'static str,
    up: bool,
    /// In the council.
    voter: bool,
    connections: u64,
    /// How many shards it holds.
    copies: usize,
    leads: usize,
}

#[derive(Serialize, ToSchema)]
struct Shard {
    shard: usize,
    leader: Option<String>,
    copies: Vec<ShardCopy>,
    moving: bool,
    /// Of a copy that is under way.
    copied_bytes: u64,
}

#[derive(Serialize, ToSchema)]
struct ShardCopy {
    node: String,
    voter: bool,
    /// In log entries. None while it is being made, or if the shard has no leader.
    lag: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct Accepted {}

type Ordered = Result<(StatusCode, Json<Accepted>), ApiError>;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_cluster)).routes(routes!(drain)).routes(routes!(remove))
}

/// The nodes and shards. 404 on a node that is alone
#[utoipa::path(get, path = "/cluster", tag = "cluster",
    responses((status = OK, description = "The cluster", body = Cluster)))]
async fn get_cluster(State(node): State<Arc<Node>>) -> Result<Json<Cluster>, ApiError> {
    Cluster::of(&node).await.map(Json)
}

/// Move a running node's data and clients to the others, and let it leave
#[utoipa::path(post, path = "/cluster/nodes/{name}/drain", tag = "cluster",
    params(("name" = String, Path)),
    responses((status = ACCEPTED, description = "The drain has begun", body = Accepted)))]
async fn drain(State(node): State<Arc<Node>>, Path(name): Path<String>) -> Ordered {
    order(&node, Order::Drain(name)).await
}

/// Give up on a node that is down, and make its copies anew
#[utoipa::path(post, path = "/cluster/nodes/{name}/remove", tag = "cluster",
    params(("name" = String, Path)),
    responses((status = ACCEPTED, description = "The removal has begun", body = Accepted)))]
async fn remove(State(node): State<Arc<Node>>, Path(name): Path<String>) -> Ordered {
    order(&node, Order::Remove(name)).await
}

pub async fn metrics(node: &Node, metrics: &mut Metrics) {
    if let Some(membership) = &node.cluster {
        let differences = membership.differences.borrow();
        for part in membership.digests.borrow().keys() {
            let differs = differences.iter().any(|it| it.part == *part);
            let help = "Whether the nodes differ in a part of the config, or in a file.";
            metrics.gauge("cluster_config_differs", help, differs).label("part", part);
        }
    }
    let Ok(Cluster { nodes, shards, tolerated_failures, .. }) = Cluster::of(node).await else {
        return;
    };
    for state in STATES {
        let count = nodes.iter().filter(|it| it.state == state).count() as u64;
        metrics.gauge("cluster_nodes", "The members in each state.", count).label("state", state);
    }
    let help = "How many more nodes can fail without stopping a shard.";
    metrics.gauge("cluster_tolerated_failures", help, tolerated_failures as u64);
    let count = |is: fn(&&Shard) -> bool| shards.iter().filter(is).count() as u64;
    let leaderless = count(|it| it.leader.is_none());
    metrics.gauge("cluster_leaderless_shards", "Shards without a leader.", leaderless);
    metrics.gauge("cluster_moving_shards", "Shards that are being moved.", count(|it| it.moving));
    for member in &nodes {
        let copies = shards.iter().flat_map(|it| &it.copies).filter(|it| it.node == member.name);
        let lag = copies.filter_map(|it| it.lag).max().unwrap_or(0);
        let help = "The log entries that a member's furthest-behind copy lacks.";
        metrics.gauge("cluster_replication_lag_entries", help, lag).label("member", &member.name);
    }
}

async fn order(node: &Node, order: Order) -> Ordered {
    let decision = tokio::time::timeout(ORDER_TIMEOUT, handle(node)?.order(order)).await;
    let decision = decision.map_err(|_| ApiError::unavailable("the cluster has not answered"))?;
    decision.map(|()| (StatusCode::ACCEPTED, Json(Accepted {}))).map_err(ApiError::conflict)
}

fn handle(node: &Node) -> Result<&keelmq_cluster::Cluster, ApiError> {
    let alone = "this node is in no cluster: its config has no [cluster] section";
    node.cluster.as_ref().map(|it| &it.handle).ok_or_else(|| ApiError::not_found(alone))
}

impl Cluster {
    async fn of(node: &Node) -> Result<Self, ApiError> {
        let status = handle(node)?.status().await;
        let status = status.ok_or_else(|| ApiError::unavailable("the node has stopped"))?;
        Ok(Self {
            cluster: status.cluster.map(|id| id.to_string()),
            node: node.name.clone(),
            left: status.has_left,
            problem: status.problem,
            replicas: status.replicas,
            tolerated_failures: status.tolerated_failures,
            nodes: status.nodes.into_iter().map(Member::of).collect(),
            shards: status.shards.into_iter().enumerate().map(Shard::of).collect(),
        })
    }
}

impl Member {
    fn of(node: NodeStatus) -> Self {
        let state = match node.standing {
            Standing::Draining => "draining",
            Standing::Removed => "removed",
            Standing::Absent => "replaced",
            Standing::Active if node.is_serving => "serving",
            Standing::Active if node.is_up => "joining",
            Standing::Active => "down",
        };
        let NodeStatus { name, address, connections, copies, leads, .. } = node;
        let (up, voter) = (node.is_up, node.is_voter);
        Self { name, address, state, up, voter, connections, copies, leads }
    }
}

impl Shard {
    fn of((shard, status): (usize, ShardStatus)) -> Self {
        let ShardStatus { leader, copies, is_moving: moving, copied_bytes } = status;
        let copies = copies.into_iter();
        let copies = copies.map(|it| ShardCopy { node: it.node, voter: it.is_voter, lag: it.lag });
        Self { shard, leader, copies: copies.collect(), moving, copied_bytes }
    }
}
