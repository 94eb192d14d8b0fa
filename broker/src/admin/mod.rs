//! The HTTP listener: health checks and the dashboard, and behind a token the metrics and the API.
//!
//! Each resource has a file with its bodies, its handlers and a `routes` function. The OpenAPI
//! document is derived from those. A GET changes nothing, and is all that the read-only token may do.

mod about;
pub mod backlog;
mod backup;
mod bridge_letters;
pub mod bridges;
mod cluster;
pub mod connections;
mod dashboard;
mod dead_letters;
mod delayed;
mod error;
mod health;
mod large_queues;
mod message;
mod metrics;
mod openapi;
mod params;
mod publish;
mod queues;
pub mod reload;
mod retained;
mod server;
mod sessions;
mod shards;
pub mod stats;
mod status;
mod streams;
mod tail;
mod token;

use std::sync::Arc;

use axum::routing::get;
use axum::{Router, middleware};
use tokio::sync::watch;
use utoipa_axum::router::OpenApiRouter;

pub use self::error::ApiError;
pub use self::metrics::Metrics;
pub use self::server::{Access, serve};
pub use self::token::Tokens;
use crate::node::Node;

/// Their paths follow `/api/v1`.
pub type Routes = OpenApiRouter<Arc<Node>>;

fn resources() -> Routes {
    Routes::new()
        .merge(about::routes())
        .merge(backlog::routes())
        .merge(backup::routes())
        .merge(bridge_letters::routes())
        .merge(bridges::routes())
        .merge(cluster::routes())
        .merge(connections::routes())
        .merge(dead_letters::routes())
        .merge(delayed::routes())
        .merge(publish::routes())
        .merge(queues::routes())
        .merge(reload::routes())
        .merge(retained::routes())
        .merge(sessions::routes())
        .merge(stats::routes())
        .merge(status::routes())
        .merge(streams::routes())
        .merge(tail::routes())
}

/// What a scrape of this node shows.
async fn gather_metrics(node: &Arc<Node>) -> Metrics {
    let mut metrics = Metrics::default();
    stats::metrics(node, &mut metrics).await;
    status::metrics(node, &mut metrics).await;
    backlog::metrics(node, &mut metrics).await;
    bridges::metrics(node, &mut metrics).await;
    queues::metrics(node, &mut metrics).await;
    cluster::metrics(node, &mut metrics).await;
    metrics
}

fn router(node: Arc<Node>, tokens: watch::Receiver<Tokens>) -> Router {
    let guarded = Router::new()
        .nest("/api/v1", openapi::describe(resources()).fallback(error::no_route))
        .route("/metrics", get(metrics::scrape))
        .layer(middleware::from_fn_with_state(tokens, token::authorize));
    health::routes()
        .merge(dashboard::routes())
        .merge(guarded)
        .fallback(error::no_route)
        .layer(middleware::map_response(error::as_json))
        .with_state(node)
}
