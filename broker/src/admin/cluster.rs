//! `/api/v1/cluster`: the cluster as this node sees it, and draining or removing a member.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use keelmq_cluster::{DiskStatus, NodeStatus, Order, ShardStatus, Standing};
use utoipa_axum::routes;

use super::error::ApiError;
use super::metrics::Metrics;
use super::openapi::Routes;
use super::state::AdminState;
use crate::api::{Accepted, Cluster, Member, Replica, Shard};
use crate::node::Node;

const ORDER_TIMEOUT: Duration = Duration::from_secs(10);

const STATES: [&str; 6] = ["serving", "joining", "down", "replaced", "draining", "removed"];

type Decision = Result<(StatusCode, Json<Accepted>), ApiError>;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_cluster)).routes(routes!(drain)).routes(routes!(remove))
}

/// The nodes and shards. 404 on a node that is alone
#[utoipa::path(get, path = "/cluster", tag = "cluster",
    responses((status = OK, description = "The cluster", body = Cluster)))]
async fn get_cluster(State(node): State<Arc<Node>>) -> Result<Json<Cluster>, ApiError> {
    describe(&node).await.map(Json)
}

/// Move a running node's data and clients to the others, and let it leave
#[utoipa::path(post, path = "/cluster/nodes/{name}/drain", tag = "cluster",
    params(("name" = String, Path)),
    responses((status = ACCEPTED, description = "The drain has begun", body = Accepted)))]
async fn drain(State(node): State<Arc<Node>>, Path(name): Path<String>) -> Decision {
    submit(&node, Order::Drain(name)).await
}

/// Give up on a node that is down, and rebuild its replicas on the other nodes
#[utoipa::path(post, path = "/cluster/nodes/{name}/remove", tag = "cluster",
    params(("name" = String, Path)),
    responses((status = ACCEPTED, description = "The removal has begun", body = Accepted)))]
async fn remove(State(node): State<Arc<Node>>, Path(name): Path<String>) -> Decision {
    submit(&node, Order::Remove(name)).await
}

pub async fn metrics(AdminState { node, comparison, .. }: &AdminState, metrics: &mut Metrics) {
    for (part, differs) in comparison.parts() {
        let help = "Whether the nodes differ in a part of the config, or in a file.";
        metrics.gauge("cluster_config_differs", help, differs).label("part", part);
    }
    let Ok(Cluster { nodes, shards, tolerated_failures, .. }) = describe(node).await else {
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
        let replicas = shards.iter().flat_map(|it| &it.copies).filter(|it| it.node == member.name);
        let lag = replicas.filter_map(|it| it.lag).max().unwrap_or(0);
        let help = "The log entries that a member's slowest replica lacks.";
        metrics.gauge("cluster_replication_lag_entries", help, lag).label("member", &member.name);
        let (help, is_sick) = (
            "Whether a member's disk is slow, hangs or fails.",
            matches!(&*member.disk, "slow" | "failing"),
        );
        metrics.gauge("cluster_disk_sick", help, is_sick).label("member", &member.name);
    }
}

async fn submit(node: &Node, order: Order) -> Decision {
    let decision = tokio::time::timeout(ORDER_TIMEOUT, handle(node)?.order(order)).await;
    let decision = decision.map_err(|_| ApiError::unavailable("the cluster has not answered"))?;
    decision.map(|()| (StatusCode::ACCEPTED, Json(Accepted {}))).map_err(ApiError::conflict)
}

fn handle(node: &Node) -> Result<&keelmq_cluster::Cluster, ApiError> {
    let alone = "this node is in no cluster: its config has no [cluster] section";
    node.cluster.as_ref().ok_or_else(|| ApiError::not_found(alone))
}

async fn describe(node: &Node) -> Result<Cluster, ApiError> {
    let status = handle(node)?.status().await;
    let status = status.ok_or_else(|| ApiError::unavailable("the node has stopped"))?;
    Ok(Cluster {
        cluster: status.cluster.map(|id| id.to_string()),
        node: node.name.clone(),
        left: status.has_left,
        problem: status.problem,
        replicas: status.replicas,
        tolerated_failures: status.tolerated_failures,
        nodes: status.nodes.into_iter().map(member).collect(),
        shards: status.shards.into_iter().enumerate().map(shard).collect(),
    })
}

fn member(node: NodeStatus) -> Member {
    let state = match node.standing {
        Standing::Draining => "draining",
        Standing::Removed => "removed",
        Standing::Absent => "replaced",
        Standing::Active if node.is_serving => "serving",
        Standing::Active if node.is_up && node.disk != DiskStatus::Failing => "joining",
        Standing::Active => "down",
    };
    let disk = match node.disk {
        DiskStatus::Fine => "ok",
        DiskStatus::Slow => "slow",
        DiskStatus::LowOnSpace => "low",
        DiskStatus::Failing => "failing",
    };
    let NodeStatus { name, address, zone, connections, copies, leads, behind, .. } = node;
    let (up, voter) = (node.is_up, node.is_voter);
    let (state, disk) = (state.into(), disk.into());
    Member { name, address, zone, state, up, voter, connections, copies, leads, disk, behind }
}

fn shard((shard, status): (usize, ShardStatus)) -> Shard {
    let ShardStatus { leader, waits_for, copies, is_moving: moving, copied_bytes } = status;
    let copies = copies.into_iter();
    let copies = copies.map(|it| Replica { node: it.node, voter: it.is_voter, lag: it.lag });
    Shard { shard, leader, waits_for, copies: copies.collect(), moving, copied_bytes }
}
