//! `/api/v1/scrub`: checks what every node stores, and says what has been found.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa_axum::routes;

use super::metrics::Metrics;
use super::openapi::Routes;
use crate::api::{NodeScrub, Scrubs};
use crate::node::Node;
use crate::rpc::{self, Rpc};
use crate::scrub::Scrub;

#[derive(Serialize, Deserialize)]
pub struct AskScrub {
    starts: bool,
}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_scrub, start_scrub))
}

/// What each node's last scrub has found
#[utoipa::path(get, path = "/scrub", tag = "status",
    responses((status = OK, description = "The scrubs", body = Scrubs)))]
async fn get_scrub(State(node): State<Arc<Node>>) -> Json<Scrubs> {
    Json(scrubs(&node).await)
}

/// Begin a scrub on every node
#[utoipa::path(post, path = "/scrub", tag = "status",
    responses((status = ACCEPTED, description = "All that answered have begun", body = Scrubs)))]
async fn start_scrub(State(node): State<Arc<Node>>) -> (StatusCode, Json<Scrubs>) {
    (StatusCode::ACCEPTED, Json(ask_all(&node, AskScrub { starts: true }).await))
}

pub fn metrics(node: &Node, metrics: &mut Metrics) {
    let scrub = Scrub::report(node);
    metrics.counter("scrub_passes", "Scrubs that have ended.", scrub.passes);
    metrics.counter("scrub_read_bytes", "Bytes that scrubs have checked.", scrub.read_bytes);
    let help = "Whether a scrub has found this node's data damaged.";
    metrics.gauge("scrub_damage", help, scrub.damage.is_some());
    metrics.gauge("scrub_failed", "Whether the last scrub was cut short.", scrub.failure.is_some());
    let help = "Shards that this node leads, and whose replicas differed in the last scrub.";
    metrics.gauge("scrub_differing_shards", help, u64::from(scrub.differing_shards));
    let help = "Whether this node had damaged data set aside when it started.";
    metrics.gauge("rebuilt", help, node.has_set_data_aside);
}

pub async fn scrubs(node: &Node) -> Scrubs {
    ask_all(node, AskScrub { starts: false }).await
}

async fn ask_all(node: &Node, call: AskScrub) -> Scrubs {
    let answers = rpc::ask_all(node, call).await;
    let unanswered = answers.unanswered();
    Scrubs { nodes: answers.given.into_iter().map(|(_, scrub)| scrub).collect(), unanswered }
}

impl Rpc for AskScrub {
    const NAME: &str = "scrub";
    type State = Node;
    type Answer = NodeScrub;

    async fn answer(self, node: &Node) -> NodeScrub {
        if self.starts {
            node.scrub.request();
        }
        Scrub::report(node)
    }
}
