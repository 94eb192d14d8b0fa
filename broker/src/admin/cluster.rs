//! `/api/v1/cluster`: the cluster as this node sees it, and orders to it.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use keelmq_cluster::{NodeStatus, Order, ShardStatus, Standing};
use serde_json::{Value, json};

use super::failure;
use crate::node::Node;

const ORDER_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn status(State(node): State<Arc<Node>>) -> Response {
    let Some(cluster) = &node.cluster else { return alone() };
    let Some(status) = cluster.handle.status().await else {
        return failure(StatusCode::SERVICE_UNAVAILABLE, "the node has stopped");
    };
    let shards = status.shards.iter().enumerate().map(|(index, it)| shard(index, it));
    let report = json!({
        "cluster": status.cluster.map(|id| id.to_string()),
        "node": node.name,
        "left": status.has_left,
        "problem": status.problem,
        "replicas": status.replicas,
        "tolerated_failures": status.tolerated_failures,
        "nodes": Vec::from_iter(status.nodes.iter().map(member)),
        "shards": Vec::from_iter(shards),
    });
    Json(report).into_response()
}

pub async fn drain(State(node): State<Arc<Node>>, Path(name): Path<String>) -> Response {
    order(&node, Order::Drain(name)).await
}

pub async fn remove(State(node): State<Arc<Node>>, Path(name): Path<String>) -> Response {
    order(&node, Order::Remove(name)).await
}

async fn order(node: &Node, order: Order) -> Response {
    let Some(cluster) = &node.cluster else { return alone() };
    match tokio::time::timeout(ORDER_TIMEOUT, cluster.handle.order(order.clone())).await {
        Ok(Ok(())) => {
            tracing::info!(?order, "the cluster has taken an order");
            (StatusCode::ACCEPTED, Json(json!({}))).into_response()
        }
        Ok(Err(why)) => failure(StatusCode::CONFLICT, &why),
        Err(_) => failure(StatusCode::SERVICE_UNAVAILABLE, "the cluster has not answered"),
    }
}

fn alone() -> Response {
    failure(
        StatusCode::NOT_FOUND,
        "this node is in no cluster: its config has no [cluster] section",
    )
}

fn member(node: &NodeStatus) -> Value {
    let state = match node.standing {
        Standing::Draining => "draining",
        Standing::Removed => "removed",
        Standing::Absent => "replaced",
        Standing::Active if node.is_serving => "serving",
        Standing::Active if node.is_up => "joining",
        Standing::Active => "down",
    };
    json!({
        "name": node.name,
        "address": node.address,
        "state": state,
        "up": node.is_up,
        "voter": node.is_voter,
        "connections": node.connections,
        "copies": node.copies,
        "leads": node.leads,
    })
}

fn shard(index: usize, shard: &ShardStatus) -> Value {
    let copies = shard
        .copies
        .iter()
        .map(|it| json!({ "node": it.node, "voter": it.is_voter, "lag": it.lag }));
    json!({
        "shard": index,
        "leader": shard.leader,
        "copies": Vec::from_iter(copies),
        "moving": shard.is_moving,
        "copied_bytes": shard.copied_bytes,
    })
}
